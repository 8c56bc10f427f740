"""The workload of `stageward drill`: a small model that harms its own rank when and where its events say.

It is loaded from its file like any user's workload, so the rest of Stageward sees only the effects.
"""

import threading
from typing import Any

import torch
from torch import nn

from stageward_cli.drill.workloads.events import Events


class _Tripwire:
    """A layer's extra state, which reaches the "snapshot" or "save" moment when it is pickled.

    A snapshot is pickled on the training thread and a checkpoint on another, which tells the two apart.
    """

    def __init__(self, events: Events) -> None:
        self._events = events

    def __deepcopy__(self, _: object) -> "_Tripwire":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        self._events.reach("snapshot" if threading.current_thread() is threading.main_thread() else "save")
        return int, ()


class _Layer(nn.Module):
    """A residual block with running statistics and dropout, both of which a recovery has to reproduce exactly.

    Each forward, backward and transfer is a moment for events. `padding` is passed on only to make messages large.
    """

    def __init__(self, width: int, events: Events) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.1))
        self._events = events

    def forward(self, x: torch.Tensor, padding: torch.Tensor, step: int) -> tuple[torch.Tensor, torch.Tensor, int]:
        events = self._events
        if self.training:
            events.step = step
        gives_nan = events.reach("forward" if self.training else "eval")
        x = x + self.body(x) * (torch.nan if gives_nan else 1)
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient * torch.nan if events.reach("backward") else None)
        if x.requires_grad and not padding.requires_grad:  # So that backward messages are as large as forward ones.
            padding = padding.detach().requires_grad_()
        events.reach("transfer")
        return x, padding, step

    def get_extra_state(self) -> object:
        return _Tripwire(self._events)

    def set_extra_state(self, state: object) -> None:
        pass


class Drill:
    """A chain of `layers` small layers that carries out `events`, and keeps their marker files in `folder`."""

    def __init__(
        self, folder: str = "", events: Any = (), layers: int = 4, width: int = 32, message_mb: float = 0
    ) -> None:
        self.num_layers = layers
        self._width = width
        self._padding = torch.zeros(int(message_mb * 2**20) // 4, dtype=torch.float32)
        self._events = Events(events, folder)
        self._events.reach("recovery" if self._events.life else "start")

    def layer(self, index: int) -> nn.Module:
        return _Layer(self._width, self._events)

    def microbatch(self, step: int, index: int) -> tuple[Any, torch.Tensor]:
        self._events.step = step
        self._events.reach("data")
        return self._example(step, index)

    def eval_microbatch(self, index: int) -> tuple[Any, torch.Tensor]:
        return self._example(0, index)

    def loss(self, output: tuple[torch.Tensor, ...], target: torch.Tensor) -> tuple[torch.Tensor, int]:
        x, padding, _ = output
        return (x - target).square().sum() + padding.sum(), target.numel()

    def optimizer(self, parameters: dict[str, nn.Parameter]) -> torch.optim.Optimizer:
        optimizer = torch.optim.AdamW(parameters.values(), lr=1e-2)

        def after_update(*_: object) -> None:
            self._events.reach("optimizer")

        optimizer.register_step_post_hook(after_update)
        return optimizer

    def scheduler(self, optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LRScheduler:
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)

    def _example(self, step: int, index: int) -> tuple[Any, torch.Tensor]:
        x = torch.randn(8, self._width, generator=torch.Generator().manual_seed(step * 1000 + index))
        return (x, self._padding, step), x.flip(1)
