"""The state of the random generators of Python, NumPy and torch."""

import importlib
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from stageward_worker.script.keeping import gpus

RandomState = dict[str, Any]


def capture(own: Sequence[torch.Generator] = ()) -> RandomState:
    """Return the state of the global generators, and of some of the script's `own`."""
    state: RandomState = {"python": random.getstate(), "cpu": torch.get_rng_state()}
    state["own"] = [generator.get_state() for generator in own]
    if "numpy.random" in sys.modules:
        state["numpy"] = sys.modules["numpy.random"].get_state()
    if torch.cuda.is_initialized():
        state["cuda"] = {device: torch.cuda.get_rng_state(device) for device in gpus.in_use()}
    return state


def restore(state: RandomState, own: Sequence[torch.Generator] = ()) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["cpu"])
    for generator, its_state in zip(own, state["own"], strict=False):
        generator.set_state(its_state)
    if "numpy" in state:
        importlib.import_module("numpy.random").set_state(state["numpy"])
    if "cuda" in state:
        # The rank may have another GPU than before, so the generators are paired in the order of their devices.
        for device, its_state in zip(gpus.in_use(), state["cuda"].values(), strict=False):
            torch.cuda.set_rng_state(its_state, device)


@contextmanager
def left_unchanged() -> Iterator[None]:
    """Undo whatever the block draws."""
    before = capture()
    try:
        yield
    finally:
        restore(before)
