"""What Stageward does when a private part of torch is missing, or does not work as it used to."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from stageward.errors import BadInput

_KNOWN_VERSIONS = "2.11 to 2.16"

Trial = Callable[[], bool]
"""Uses a part of torch on a tiny example, and returns whether it did what Stageward expects."""


@dataclass
class Reliance:
    """Some private parts of torch that serve one purpose, and what came of trying them."""

    parts: str
    """Their names in torch."""
    consequence: str
    """What Stageward cannot do without them, as the end of a sentence."""
    trial: Trial
    fault: str | None = None
    """How the trial has failed. It is None if that has passed, or has not been made."""
    is_tried: bool = False

    @property
    def holds(self) -> bool:
        return self.fault is None

    def try_out(self) -> None:
        """Make the trial, unless it has been made before."""
        if self.is_tried:
            return
        try:
            self.fault = None if self.trial() else "it works differently"
        except Exception as error:
            self.fault = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
        self.is_tried = True

    def require(self) -> None:
        """Make the trial, and refuse to go on if it fails."""
        self.try_out()
        if not self.holds:
            raise BadInput(f"{self.complaint()} Install a torch from {_KNOWN_VERSIONS}, or a newer Stageward.")

    def complaint(self) -> str:
        return f"Stageward cannot use {self.parts} in torch {torch.__version__} ({self.fault}). So {self.consequence}."
