"""Reads PyTorch's Flight Recorder, which sees the collectives that C++ code issues too, such as DDP's.

Each back end has a recorder of its own, and a reader here that yields the same facts. A recorder's status is cheap to
read. All its entries take some 80 ms.
"""
