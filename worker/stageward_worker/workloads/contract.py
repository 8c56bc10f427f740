"""A user's workload, behind the checks that turn its mistakes into messages."""

import numbers
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from stageward.errors import BadInput
from stageward.job import Job
from stageward.plans.costs import MAX_LAYERS

_REQUIRED = ("num_layers", "layer", "microbatch", "loss", "optimizer")


class CheckedWorkload:
    """Wraps the user's object, `source`, and raises `BadInput` where it breaks the contract of `docs/workloads.md`.

    Ranks reach a workload only through this class. A built-in workload may subclass it, to override the hooks that a
    user's class does not have: `probe_layer`, `self_check`, `data_position`, `seek_data`, `exported_name` and
    `export_extras`.
    """

    is_built_in = False
    """Whether the data, the building of layers and the optimizer are Stageward's own, and so need no rehearsal."""

    def __init__(self, source: Any, job: Job, make: Callable[[], Any] | None = None) -> None:
        """`make` builds another object like `source`."""
        self.source, self._job, self._make = source, job, make
        missing = [member for member in _REQUIRED if not hasattr(source, member)]
        if missing:
            raise BadInput(f"workload: {type(source).__name__} lacks {', '.join(missing)}. Add it to the class.")
        if job.eval and not hasattr(source, "eval_microbatch"):
            raise BadInput("eval: the workload has no eval_microbatch(index). Add it, or remove 'eval'.")
        if not isinstance(source.num_layers, numbers.Integral) or not 1 <= int(source.num_layers) <= MAX_LAYERS:
            raise BadInput(f"workload: num_layers should be from 1 to {MAX_LAYERS}, not {source.num_layers!r:.60}.")
        self.num_layers = int(source.num_layers)
        self.tied = self._read_tied(getattr(source, "tied", None) or ())
        """Maps each tied name to the first name of its list, which stands for the shared parameter."""
        self.tensor_parallel = _read_splits(source) if job.tensor_parallel.ranks > 1 else {}

    def layer(self, index: int) -> nn.Module:
        layer = self.source.layer(index)
        if not isinstance(layer, nn.Module):
            raise BadInput(f"workload: layer({index}) should return an nn.Module, not {type(layer).__name__}.")
        if any(map(nn.parameter.is_lazy, layer.parameters())):
            raise BadInput(f"workload: layer({index}) has a lazy module. Give it its sizes when you build it.")
        return layer

    def probe_layer(self, index: int) -> nn.Module:
        """Build a layer that costs what `layer(index)` does. Its values do not matter."""
        return self.layer(index)

    def built_again(self) -> "CheckedWorkload":
        """Return the workload as a new process would have it, if it can be built again."""
        return CheckedWorkload(self._make(), self._job) if self._make else self

    def self_check(self) -> list[str]:
        """Raise `BadInput` if the chain of layers is not the model that the user named. Return any warnings."""
        return []

    def data_position(self, step: int) -> dict[str, Any]:
        """Return, as JSON, what it takes besides the step to go on reading after it."""
        return {}

    def seek_data(self, position: dict[str, Any]) -> None:
        """Go on from a `data_position`, which may be that of a job with other steps or another number of replicas."""

    def exported_name(self, name: str) -> str | None:
        """Return a tensor's name in `model.safetensors`, or None to leave it out."""
        return name

    def export_extras(self, folder: Path) -> None:
        """Write the files, besides the weights, that it takes to load the model."""

    def microbatch(self, step: int, index: int) -> tuple[Any, Any]:
        return _pair(self.source.microbatch(step, index), "microbatch() should return (inputs, target)")

    def eval_microbatch(self, index: int) -> tuple[Any, Any]:
        return _pair(self.source.eval_microbatch(index), "eval_microbatch() should return (inputs, target)")

    def loss(self, output: Any, target: Any) -> tuple[torch.Tensor, Any]:
        form = "loss() should return (sum, count): the summed loss as one number in a tensor, and how many terms it has"
        total, count = _pair(self.source.loss(output, target), form)
        count_is_one = count.numel() == 1 if isinstance(count, torch.Tensor) else isinstance(count, numbers.Real)
        if not (isinstance(total, torch.Tensor) and total.numel() == 1 and count_is_one):
            raise BadInput(f"workload: {form}.")
        if isinstance(count, torch.Tensor) and count.requires_grad:
            raise BadInput(
                "workload: the count that loss() returns depends on the parameters, but it is known only when all "
                "gradients are complete. Return count.detach(), which treats it as a constant."
            )
        return total, count

    def optimizer(self, parameters: Mapping[str, nn.Parameter]) -> torch.optim.Optimizer:
        optimizer = self.source.optimizer(dict(parameters))
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise BadInput(f"workload: optimizer() should return an Optimizer, not {type(optimizer).__name__}.")
        if isinstance(optimizer, torch.optim.LBFGS):
            raise BadInput("workload: LBFGS evaluates the loss again itself, which a pipeline cannot. Use another.")
        known = set(map(id, parameters.values()))
        if foreign := [p for group in optimizer.param_groups for p in group["params"] if id(p) not in known]:
            named = (name for name, value in getattr(self.source, "__dict__", {}).items() if value is foreign[0])
            raise BadInput(
                "workload: optimizer() should update only the parameters that it is given, but it adds "
                f"{next(named, f'one of shape {list(foreign[0].shape)}')}. Make that a parameter of a layer. If the "
                "loss needs it, let the last layer return it with its output."
            )
        return optimizer

    def scheduler(self, optimizer: torch.optim.Optimizer) -> LRScheduler | None:
        scheduler = self.source.scheduler(optimizer) if hasattr(self.source, "scheduler") else None
        if isinstance(scheduler, ReduceLROnPlateau):
            raise BadInput("workload: scheduler() is stepped with no metric, so it cannot be ReduceLROnPlateau.")
        return scheduler

    def _read_tied(self, lists: Any) -> dict[str, str]:
        first_of: dict[str, str] = {}
        for names in lists:
            if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
                raise BadInput('workload: tied should be lists of names, such as [["0.weight", "7.weight"]].')
            for name in names:
                index = name.partition(".")[0]
                if not index.isdecimal() or int(index) >= self.num_layers:
                    raise BadInput(f"workload: the tied name '{name}' should start with the index of a layer.")
                if name in first_of:
                    raise BadInput(f"workload: '{name}' is tied twice. Put all its names in one list.")
                first_of[name] = names[0]
        return first_of


def _read_splits(source: Any) -> dict[str, str]:
    rules = getattr(source, "tensor_parallel", None)
    if not (isinstance(rules, Mapping) and rules and set(rules.values()) <= {"column", "row", "partial"}):
        raise BadInput(
            "tensor_parallel.ranks: the workload's 'tensor_parallel' has to map patterns to column, row or partial, "
            'such as {"*.up": "column", "*.down": "row"}. Add that, or use one tensor rank.'
        )
    return dict(rules)


def layer_of(name: str) -> int:
    """Return the index from a name of the form `<layer index>.<name in that layer>`."""
    return int(name.partition(".")[0])


def _pair(value: Any, form: str) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise BadInput(f"workload: {form}, not {type(value).__name__}.")
    return value[0], value[1]
