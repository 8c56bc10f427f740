"""Streams, events, transfers and collectives. `base` says what a back end has to offer.

`cuda` is built on `nccl` and `counters`, and `cpu` on threads, `sockets` and `gloo`. From the rest of `comm` they
import only the host group, cancellation and polling.
"""
