"""Streams, events and transfers, on CUDA and on the CPU."""
