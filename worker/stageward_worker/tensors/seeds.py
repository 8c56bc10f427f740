"""Random numbers that depend on the job's seed and on what is computed, never on where or when."""

import hashlib
import random
import struct
from collections.abc import Callable

import numpy
import torch
from torch import nn

from stageward_worker.private_torch import forward_hooks, has_forward_hooks

_NEVER_DRAW = {
    nn.Sequential,
    nn.Identity,
    nn.Flatten,
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Embedding,
    nn.LayerNorm,
    nn.RMSNorm,
    nn.ReLU,
    nn.GELU,
    nn.SiLU,
    nn.Tanh,
    nn.Sigmoid,
}
"""Common modules that use no random numbers."""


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
        if not forward_hooks.holds:  # This torch does not show a module's hooks, which may draw from anything.
            return self.all_for
        modules = list(layer.modules())
        if not all(map(_runs_only_torch_code, modules)):
            return self.all_for
        if all(type(module) in _NEVER_DRAW for module in modules):
            return _seed_nothing
        return self.torch_for


def _runs_only_torch_code(module: nn.Module) -> bool:
    is_patched = has_forward_hooks(module) or "forward" in vars(module)
    return not is_patched and type(module).__module__.startswith("torch.nn.modules.")


def _seed_nothing(purpose: str, *numbers: int) -> None:
    pass
