"""Turns oneDNN off in every Python that has this folder on its path. Torch has no variable for that."""

import torch

torch.backends.mkldnn.enabled = False
