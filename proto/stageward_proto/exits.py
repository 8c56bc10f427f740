"""Exit codes by which a rank tells the coordinator why it has left."""

import os

GPU_UNUSABLE = os.EX_TEMPFAIL
"""An abort has left the rank's CUDA context unusable. That is no new fault: the recovery under way replaces it."""
