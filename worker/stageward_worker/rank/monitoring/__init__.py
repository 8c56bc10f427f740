"""What a rank reports about itself: its progress on each stream, where a step's time went, and warnings.

Training only sets fields in `progress`, and the `reporter` sends them from a thread of its own. This package imports no
other package of a rank, and never calls a device.
"""
