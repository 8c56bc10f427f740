"""Random numbers that depend on the job's seed and on what is computed, never on where or when."""

import hashlib
import random
import struct

import numpy
import torch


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
