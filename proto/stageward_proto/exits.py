"""Exit codes by which a rank tells the coordinator why it has left."""

import os

GPU_UNUSABLE = os.EX_TEMPFAIL
"""An abort has left the rank's CUDA context unusable. That is no new fault: the recovery under way replaces it."""
UNKNOWN_EXIT = 256
"""Stands for the code of an inner rank that has failed, which only its launcher has seen. No process can give it."""
