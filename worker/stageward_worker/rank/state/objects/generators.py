"""Reads and writes the state of torch's, Python's and NumPy's random generators, as bytes."""

import pickle
import random
from typing import Any

import numpy
import torch

GENERATORS = (torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState)
GLOBAL_GENERATOR_IDS = {id(torch.default_generator), id(vars(random)["_inst"]), id(vars(numpy.random.mtrand)["_rand"])}
"""The global generators are seeded anew for each piece of work, so they have no state to save."""


def generator_state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, numpy.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    return pickle.dumps(generator.get_state(False))


def set_generator_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    elif isinstance(generator, random.Random):
        generator.setstate(pickle.loads(state))
    else:
        generator.set_state(pickle.loads(state))
