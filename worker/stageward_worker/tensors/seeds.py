"""Random numbers that depend on the job's seed and on what is computed, never on where or when."""

import hashlib
import random
import struct
from collections.abc import Callable

import numpy
import torch
from torch import nn

from stageward_worker.private_torch import forward_hooks, has_forward_hooks

_NEVER_DRAW = {nn.Sequential, nn.Identity, nn.Flatten, nn.Linear, nn.Conv1d, nn.Conv2d, nn.Embedding, nn.LayerNorm}
_NEVER_DRAW |= {nn.RMSNorm, nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid}


class Seeds:
    """Reseeds the global generators from a hash of the job's seed, a purpose, and numbers such as the step."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed = seed
        self.generators = [torch.default_generator]
        if device.type == "cuda":
            self.generators.append(torch.cuda.default_generators[device.index])

    def torch_for(self, purpose: str, *numbers: int) -> int:
        """Seed torch's generators for the CPU and for this rank's GPU, and return the seed."""
        key = struct.pack(f"<{len(numbers) + 1}Q", self._seed, *numbers) + purpose.encode()
        seed = int.from_bytes(hashlib.blake2b(key, digest_size=8).digest())
        for generator in self.generators:
            generator.manual_seed(seed)
        return seed

    def all_for(self, purpose: str, *numbers: int) -> None:
        """Seed Python's and NumPy's generators as well as torch's. That costs several times as much."""
        seed = self.torch_for(purpose, *numbers)
        random.seed(seed)
        numpy.random.seed(seed % 2**32)

    def for_layer(self, layer: nn.Module) -> Callable[..., object]:
        """Return the cheapest way to seed all that the layer may draw from. Torch's code uses only torch's."""
        if not forward_hooks.holds:
            return self.all_for
        for module in layer.modules():
            is_changed = has_forward_hooks(module) or "forward" in vars(module)
            if is_changed or not type(module).__module__.startswith("torch.nn.modules."):
                return self.all_for
        return (lambda *_: None) if set(map(type, layer.modules())) <= _NEVER_DRAW else self.torch_for
