"""Streams, events, transfers and collectives. `base` says what a back end has to offer.

`cuda` does it with `nccl` and `counters`, and `cpu` with threads, `sockets` and `gloo`. They may import the rest of
`comm` only for the host group and for cancellation.
"""
