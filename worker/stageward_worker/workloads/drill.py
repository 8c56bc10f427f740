"""The workload of `stageward drill`: a small model that harms its own rank when and where its script says.

It is loaded from its file like any user's workload, so the rest of Stageward sees only the effects.
"""

import ctypes
import json
import os
import resource
import signal
import threading
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn


class Script:
    """The faults that a drill has scheduled for this rank, as a list of events.

    Each event has `at` (a moment, such as "forward") and `do` (an action), and optionally `rank`, `step`, `seconds`,
    `delay_s`, `times` and `life`, which is how many recoveries must have come before the process began. With `times: 0`
    an event recurs from its step on. Otherwise each occurrence leaves a marker file, which records when it happened and
    keeps the count when the rank is replaced. Event N's `pause` lasts until a file `go-N` is beside the markers.
    """

    def __init__(self, events: list[dict[str, Any]], folder: str) -> None:
        self._rank = int(os.environ.get("RANK", 0))
        self.life = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
        self._events = [
            (number, event)
            for number, event in enumerate(events)
            if event.get("rank", self._rank) == self._rank and event.get("life", 0) <= self.life
        ]
        self._folder = Path(folder)
        self.step = 0

    def reach(self, moment: str) -> bool:
        """Carry out the events that are due at this moment. Return whether the caller is to produce NaNs."""
        spoil = False
        for number, event in self._events:
            if event["at"] == moment and self._is_due(number, event):
                spoil |= event["do"] == "nan"
                if moment == "transfer":  # The stage's output leaves a moment after its forward.
                    threading.Timer(event.get("delay_s", 0.01), _act, (event,)).start()
                elif event["do"] == "pause":
                    while not (self._folder / f"go-{number}").exists():
                        time.sleep(0.01)
                else:
                    _act(event)
        return spoil

    def _is_due(self, number: int, event: dict[str, Any]) -> bool:
        if self.step < event.get("step", 0):
            return False
        if event.get("times") == 0:
            return True
        for turn in range(event.get("times", 1)):
            if not (marker := self._folder / f"event-{number}-{turn}.json").exists():
                marker.write_text(json.dumps({"time": time.time(), "step": self.step, "pid": os.getpid()}))
                return True
        return False


def _act(event: dict[str, Any]) -> None:
    match event["do"]:
        case "sleep":
            time.sleep(event["seconds"])
        case "hang":
            threading.Event().wait()
        case "hold_gil":
            ctypes.PyDLL(None).usleep(int(event["seconds"] * 1e6))
        case "hog_gil":
            threading.Thread(target=_hog_gil, args=(event["seconds"],), daemon=True).start()
        case "fill_disk":
            _limit_files(0)
            threading.Timer(event["seconds"], _limit_files, (None,)).start()
        case "raise":
            raise RuntimeError("The drill raised this on purpose.")
        case "raise_os_error":
            raise OSError("The drill raised this on purpose.")
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)


def _hog_gil(seconds: float) -> None:
    """Hold the GIL for half a second at a time, until `seconds` have passed."""
    for _ in range(int(2 * seconds)):
        _act({"do": "hold_gil", "seconds": 0.5})
        time.sleep(0.001)


def _limit_files(size: int | None) -> None:
    """Have the system refuse this process's writes beyond `size`, to any file and so to snapshots too."""
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most if size is None else size, most))


class _Tripwire:
    """A layer's extra state, which reaches the script's "snapshot" or "save" moment when it is pickled.

    A snapshot is pickled on the training thread and a checkpoint on another, which tells the two apart.
    """

    def __init__(self, script: Script) -> None:
        self._script = script

    def __deepcopy__(self, _: object) -> "_Tripwire":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        self._script.reach("snapshot" if threading.current_thread() is threading.main_thread() else "save")
        return int, ()


class _Layer(nn.Module):
    """A residual block with running statistics and dropout, both of which a recovery has to reproduce exactly.

    It tells the script of each forward, backward and transfer. `ballast` is passed on only to make messages large.
    """

    def __init__(self, width: int, script: Script) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.1))
        self._script = script

    def forward(self, x: torch.Tensor, ballast: torch.Tensor, step: int) -> tuple[torch.Tensor, torch.Tensor, int]:
        script = self._script
        script.step = step if self.training else script.step
        spoil = script.reach("forward" if self.training else "eval")
        x = x + self.body(x) * (torch.nan if spoil else 1)
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient * torch.nan if script.reach("backward") else None)
        if x.requires_grad and not ballast.requires_grad:  # So that backward messages are as large as forward ones.
            ballast = ballast.detach().requires_grad_()
        script.reach("transfer")
        return x, ballast, step

    def get_extra_state(self) -> object:
        return _Tripwire(self._script)

    def set_extra_state(self, state: object) -> None:
        pass


class Drill:
    """A chain of `layers` small layers that carries out `events`, and keeps their marker files in `folder`."""

    def __init__(
        self, folder: str = "", events: Any = (), layers: int = 4, width: int = 32, message_mb: float = 0
    ) -> None:
        self.num_layers, self._width = layers, width
        self._ballast = torch.zeros(int(message_mb * 2**20) // 4, dtype=torch.float32)
        self._script = Script(events, folder)
        self._script.reach("recovery" if self._script.life else "start")

    def layer(self, index: int) -> nn.Module:
        return _Layer(self._width, self._script)

    def microbatch(self, step: int, index: int) -> tuple[Any, torch.Tensor]:
        self._script.step = step
        self._script.reach("data")
        return self._example(step, index)

    def eval_microbatch(self, index: int) -> tuple[Any, torch.Tensor]:
        return self._example(0, index)

    def loss(self, output: tuple[torch.Tensor, ...], target: torch.Tensor) -> tuple[torch.Tensor, int]:
        x, ballast, _ = output
        return (x - target).square().sum() + ballast.sum(), target.numel()

    def optimizer(self, parameters: dict[str, nn.Parameter]) -> torch.optim.Optimizer:
        optimizer = torch.optim.AdamW(parameters.values(), lr=1e-2)

        def after_update(*_: object) -> None:
            self._script.reach("optimizer")

        optimizer.register_step_post_hook(after_update)
        return optimizer

    def scheduler(self, optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LRScheduler:
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)

    def _example(self, step: int, index: int) -> tuple[Any, torch.Tensor]:
        x = torch.randn(8, self._width, generator=torch.Generator().manual_seed(step * 1000 + index))
        return (x, self._ballast, step), x.flip(1)
