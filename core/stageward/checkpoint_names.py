"""Where the checkpoints lie in a job's output folder."""

import os
from pathlib import Path

CHECKPOINTS = "checkpoints"


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """Return the folders that are named as checkpoints, by their steps and oldest first. They need not be sound."""
    if not folder.is_dir():
        return {}
    by_step = {}
    for name in os.listdir(folder):
        digits = name.removeprefix("step-")
        if digits.isdecimal() and name == checkpoint_name(int(digits)):
            by_step[int(digits)] = folder / name
    return dict(sorted(by_step.items()))
