"""Snapshots as bytes, which both agents and ranks handle: the memory that holds them, and their way between nodes.

It imports no torch, and nothing else of the worker. `rank/state/snapshots.py` says what is in a snapshot.
"""
