"""The one list of what a rank's training state consists of.

A replay, a snapshot, a checkpoint and an export each `capture` the parts that `KEPT_FOR` gives them, and `restore` them
again. New state is added here, and nowhere else.
"""

from collections.abc import Mapping
from enum import Enum, Flag, auto
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from stageward_proto import control_pb2 as pb
from stageward_worker.rank.parallel.sharding import Sharding
from stageward_worker.workloads.contract import layer_of


class Use(Flag):
    """What state is captured for."""

    REPLAY = auto()
    """To run a step again. Only what a forward can change is needed, as nothing else changes before the commit."""
    SNAPSHOT = auto()
    """To go on in a new process that holds the same stages."""
    CHECKPOINT = auto()
    """To go on with any number of ranks. So nothing in it may depend on how the model is spread."""
    EXPORT = auto()
    """To use the trained model."""


class Part(Enum):
    """The parts of the state, in the order in which they are restored."""

    BUFFERS = auto()
    """All of them, including those that `state_dict` leaves out."""
    WEIGHTS = auto()
    """Each layer's `state_dict`: its parameters, and with them its persistent buffers and its extra state."""
    EXTRA_STATE = auto()
    """What `get_extra_state` returns, for the one use that does not get it with the weights."""
    SCHEDULER = auto()
    OPTIMIZER = auto()
    POSITION = auto()
    """The last commit. Its step is also the random state and the place in the data: every generator is seeded from
    the step, and the workload is asked for data by the step."""


KEPT_FOR = {
    Part.BUFFERS: Use.REPLAY | Use.SNAPSHOT | Use.CHECKPOINT,
    Part.WEIGHTS: Use.SNAPSHOT | Use.CHECKPOINT | Use.EXPORT,
    Part.EXTRA_STATE: Use.REPLAY,
    Part.SCHEDULER: Use.SNAPSHOT | Use.CHECKPOINT,
    Part.OPTIMIZER: Use.SNAPSHOT | Use.CHECKPOINT,
    Part.POSITION: Use.SNAPSHOT | Use.CHECKPOINT,
}
OF_LAYERS = Part.BUFFERS, Part.WEIGHTS, Part.EXTRA_STATE
"""The parts whose values are named `<layer index>.<name in that layer>`."""

Values = dict[str, Any]
Captured = dict[Part, Values]


class WeightsMismatch(RuntimeError):
    """The weights to restore are those of another model."""


class ParameterState(NamedTuple):
    """What an optimizer knows about one parameter. This is how a checkpoint holds `Part.OPTIMIZER`, by name."""

    state: Values
    group: Values
    """What the optimizer itself has changed in the parameter's group."""


class TrainingState:
    """Reads and writes everything that training changes on one rank."""

    def __init__(
        self,
        layers: Mapping[int, nn.Module],
        sharding: Sharding,
        optimizer: torch.optim.Optimizer | None,
        scheduler: LRScheduler | None,
        device: torch.device,
    ) -> None:
        self.layers, self.sharding = layers, sharding
        self.committed = pb.Commit()
        """The last step that reached the weights."""
        modules = {
            f"{index}.{path}." if path else f"{index}.": module
            for index, layer in layers.items()
            for path, module in layer.named_modules(remove_duplicate=False)
        }
        self._parts: dict[Part, _Accessor] = {
            Part.BUFFERS: _Buffers(modules, device),
            Part.WEIGHTS: _Weights(layers),
            Part.EXTRA_STATE: _ExtraState(modules),
            Part.SCHEDULER: _Scheduler(scheduler, self) if scheduler else _Nothing(),
            Part.OPTIMIZER: _Optimizer(optimizer, sharding, scheduled=bool(scheduler)) if optimizer else _Nothing(),
            Part.POSITION: _Position(self),
        }

    def capture(self, use: Use) -> Captured:
        """Return the live values, not copies. They are good until training goes on."""
        return {part: self._parts[part].read(use) for part in _PARTS_FOR[use]}

    def restore(self, captured: Captured, use: Use) -> None:
        """`captured` has to hold every part that is kept for this use."""
        for part in _PARTS_FOR[use]:
            self._parts[part].write(captured[part], use)


_PARTS_FOR = {use: [part for part in Part if use in KEPT_FOR[part]] for use in Use}


def has_extra_state(module: nn.Module) -> bool:
    return type(module).set_extra_state is not nn.Module.set_extra_state


class _Accessor(Protocol):
    """Reads and writes one part."""

    def read(self, use: Use) -> Values: ...

    def write(self, values: Values, use: Use) -> None: ...


class _Nothing:
    """Stands for the optimizer of a rank that trains no parameter, or for a scheduler that the workload lacks."""

    def read(self, use: Use) -> Values:
        return {}

    def write(self, values: Values, use: Use) -> None:
        pass


class _Buffers:
    """The modules' buffers.

    They are replaced and not copied into, since training may have changed their shape, or set one from None.
    """

    def __init__(self, modules: Mapping[str, nn.Module], device: torch.device) -> None:
        self._modules, self._device = modules, device

    def read(self, use: Use) -> Values:
        return {prefix + name: b for prefix, module in self._modules.items() for name, b in module._buffers.items()}

    def write(self, values: Values, use: Use) -> None:
        """Names that are not those of buffers are passed over."""
        for name, value in values.items():
            path, _, leaf = name.rpartition(".")
            if (module := self._modules.get(f"{path}.")) is not None and leaf in module._buffers:
                is_ready = value is None or use is Use.REPLAY  # A replay's values are copies already, on their device.
                module._buffers[leaf] = value if is_ready else value.to(self._device, copy=True)


class _Weights:
    """Goes through `state_dict` and `load_state_dict`, so that a layer's own way of saving itself is honoured."""

    def __init__(self, layers: Mapping[int, nn.Module]) -> None:
        self._layers = layers

    def read(self, use: Use) -> Values:
        return {
            f"{index}.{name}": value
            for index, layer in self._layers.items()
            for name, value in layer.state_dict().items()
        }

    def write(self, values: Values, use: Use) -> None:
        by_layer: dict[int, Values] = {index: {} for index in self._layers}
        for name, value in values.items():
            by_layer[layer_of(name)][name.partition(".")[2]] = value
        try:
            for index, state in by_layer.items():
                self._layers[index].load_state_dict(state)
        except RuntimeError as error:
            raise WeightsMismatch(str(error)) from error


class _ExtraState:
    """The state of those modules that define `set_extra_state`."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = {f"{prefix}_extra_state": m for prefix, m in modules.items() if has_extra_state(m)}

    def read(self, use: Use) -> Values:
        return {name: module.get_extra_state() for name, module in self._modules.items()}

    def write(self, values: Values, use: Use) -> None:
        for name, value in values.items():
            self._modules[name].set_extra_state(value)


class _Scheduler:
    """The learning-rate scheduler.

    Its own state is tied to this rank's parameter groups, so a checkpoint has only how often it has stepped.
    """

    def __init__(self, scheduler: LRScheduler, state: TrainingState) -> None:
        self._scheduler, self._state = scheduler, state

    def read(self, use: Use) -> Values:
        return {"steps": self._state.committed.step} if use is Use.CHECKPOINT else self._scheduler.state_dict()

    def write(self, values: Values, use: Use) -> None:
        if use is not Use.CHECKPOINT:
            self._scheduler.load_state_dict(values)
            return
        for _ in range(values["steps"] - self._state.committed.step):
            self._scheduler.step()


class _Optimizer:
    """The optimizer's state.

    Its `state_dict` numbers the parameters of this rank. So a checkpoint gets a `ParameterState` for each name instead.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, sharding: Sharding, *, scheduled: bool) -> None:
        self._optimizer, self._scheduled = optimizer, scheduled
        self._name_of = {id(shard.parameter): name for name, shard in sharding.shards.items()}
        self._initial_groups = [dict(group) for group in optimizer.param_groups]

    def read(self, use: Use) -> Values:
        if use is not Use.CHECKPOINT:
            return self._optimizer.state_dict()
        by_name = {}
        for group, initial in zip(self._optimizer.param_groups, self._initial_groups, strict=True):
            changed = {key: value for key, value in group.items() if key != "params" and _differs(value, initial, key)}
            if self._scheduled:  # The learning rate is then the scheduler's to restore.
                changed.pop("lr", None)
            for parameter in group["params"]:
                state = self._optimizer.state.get(parameter, {})
                by_name[self._name_of[id(parameter)]] = ParameterState(state, changed)
        return by_name

    def write(self, values: Values, use: Use) -> None:
        optimizer = self._optimizer
        saved = self._numbered(values) if use is Use.CHECKPOINT else values
        optimizer.load_state_dict(saved)
        # Torch has cast all state to its parameter's dtype, which would round master weights and moments.
        for number, parameter in enumerate(p for group in optimizer.param_groups for p in group["params"]):
            for key, value in saved["state"].get(number, {}).items():
                if isinstance(value, torch.Tensor) and value.dtype != (cast := optimizer.state[parameter][key]).dtype:
                    optimizer.state[parameter][key] = value.to(cast.device)

    def _numbered(self, by_name: Mapping[str, ParameterState]) -> Values:
        """Turn a checkpoint's states by name into a `state_dict` for this rank's optimizer."""
        saved = self._optimizer.state_dict()
        for group, numbered in zip(self._optimizer.param_groups, saved["param_groups"], strict=True):
            for parameter, number in zip(group["params"], numbered["params"], strict=True):
                if known := by_name.get(self._name_of[id(parameter)]):
                    numbered.update(known.group)
                    saved["state"] |= {number: known.state} if known.state else {}
        return saved


def _differs(value: Any, initial: Values, key: str) -> bool:
    return key not in initial or isinstance(value, torch.Tensor) or bool(value != initial[key])


class _Position:
    """The last commit. It is kept as bytes, which any pickler can take."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state

    def read(self, use: Use) -> Values:
        return {"commit": self._state.committed.SerializeToString()}

    def write(self, values: Values, use: Use) -> None:
        self._state.committed = pb.Commit.FromString(values["commit"])
