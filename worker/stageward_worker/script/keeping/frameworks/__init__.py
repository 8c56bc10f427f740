"""Keeps the state of other people's training loops and loaders, with their own saving and loading.

These modules alone patch those libraries and use their private parts. They are known to work with Transformers 5,
Lightning 2.6 and torchdata 0.11.
"""
