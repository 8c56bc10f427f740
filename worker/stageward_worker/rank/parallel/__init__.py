"""Tensor and data parallelism: which part of each parameter a rank holds, and the collectives that this takes.

It may import `comm` and `monitoring`.
"""
