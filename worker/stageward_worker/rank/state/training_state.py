"""The one list of what a rank's training state consists of.

A replay, a snapshot, a checkpoint and an export each `capture` the parts that `KEPT_FOR` gives them, and `restore` them
again. New state is added here, and nowhere else.
"""

from collections.abc import Iterator, Mapping, Set
from enum import Enum, Flag, auto
from typing import Any, Protocol

import torch
from torch import nn

from stageward_proto import control_pb2 as pb
from stageward_worker.private_torch import own_buffers
from stageward_worker.rank.parallel.sharding import Sharding
from stageward_worker.rank.state.objects import LateState, OptimizerState, Tracker, UnknownObject
from stageward_worker.rank.state.schedule import RateSchedule
from stageward_worker.workloads.contract import CheckedWorkload, layer_of


class Use(Flag):
    """What state is captured for."""

    REPLAY = auto()
    """To run a step again. Only what a forward can change is needed, as nothing else changes before the commit."""
    SNAPSHOT = auto()
    """To go on in a new process that holds the same stages."""
    CHECKPOINT = auto()
    """To go on with any number of ranks. So nothing in it may depend on how the model is divided."""
    EXPORT = auto()
    """To use the trained model."""


class Part(Enum):
    """The parts of the state, in the order in which they are restored."""

    ATTRIBUTES = auto()
    """What a layer changes in plain Python objects, its own or outside ones."""
    BUFFERS = auto()
    """All of them, including those that `state_dict` leaves out."""
    WEIGHTS = auto()
    """Each layer's `state_dict`: its parameters, and with them its persistent buffers and its extra state."""
    EXTRA_STATE = auto()
    """What `get_extra_state` returns, for the one use that does not get it with the weights."""
    DATA = auto()
    """The place in the data, for a workload that does not go by the step alone. It decides how many steps are left of
    a job in epochs, which a scheduler may ask."""
    SCHEDULER = auto()
    """How often it has stepped, and its own state in case that does not tell. A snapshot has it with the optimizer."""
    OPTIMIZER = auto()
    POSITION = auto()
    """The last commit. Its step is also the random state, as every global generator is seeded from the step."""


KEPT_FOR = {
    Part.BUFFERS: Use.REPLAY | Use.SNAPSHOT | Use.CHECKPOINT,
    Part.WEIGHTS: Use.SNAPSHOT | Use.CHECKPOINT | Use.EXPORT,
    Part.EXTRA_STATE: Use.REPLAY,
    Part.ATTRIBUTES: Use.REPLAY | Use.SNAPSHOT | Use.CHECKPOINT,
    Part.SCHEDULER: Use.CHECKPOINT,
    Part.OPTIMIZER: Use.SNAPSHOT | Use.CHECKPOINT,
    Part.DATA: Use.SNAPSHOT | Use.CHECKPOINT,
    Part.POSITION: Use.SNAPSHOT | Use.CHECKPOINT,
}
OF_LAYERS = Part.BUFFERS, Part.WEIGHTS, Part.EXTRA_STATE, Part.ATTRIBUTES
"""The parts whose values are named `<layer index>.<name in that layer>`."""
ATTRIBUTES = "#attributes"
"""The name within its layer of a layer's `Part.ATTRIBUTES`."""
LATE = f"#late{ATTRIBUTES}"
"""The same for its rank's late state. The rank's first layer has that, and the others have the name of its entry."""

Values = dict[str, Any]
Captured = dict[Part, Values]


class WeightsMismatch(RuntimeError):
    """The weights to restore are those of another model."""


class TrainingState:
    """Reads and writes everything that training changes on one rank."""

    def __init__(
        self,
        layers: Mapping[int, nn.Module],
        sharding: Sharding,
        trackers: Mapping[int, Tracker],
        late: LateState | None,
        optimizer: OptimizerState | None,
        schedule: RateSchedule | None,
        workload: CheckedWorkload,
        device: torch.device,
    ) -> None:
        self.layers = layers
        self.sharding = sharding
        self.optimizer = optimizer
        self.schedule = schedule
        self._scheduler = _Scheduler(schedule, self) if schedule else None
        self.late = late
        self.workload = workload
        self.committed = pb.Commit()
        """The last step that reached the weights."""
        modules = _modules_by_prefix(layers)
        frozen = {name for name, parameter in sharding.parameters.items() if not parameter.requires_grad}
        self._parts: dict[Part, _Accessor] = {
            Part.BUFFERS: _Buffers(modules, device),
            Part.WEIGHTS: _Weights(layers, frozen if workload.trains_adapter else set()),
            Part.EXTRA_STATE: _ExtraState(modules),
            Part.ATTRIBUTES: _Attributes(trackers, late),
            Part.SCHEDULER: self._scheduler or _Nothing(),
            Part.OPTIMIZER: _Optimizer(optimizer) if optimizer else _Nothing(),
            Part.DATA: _Data(workload, self),
            Part.POSITION: _Position(self),
        }

    def capture(self, use: Use) -> Captured:
        """Return the live values, not copies. They are good until training goes on."""
        return {part: self.read(part, use) for part in _PARTS_FOR[use]}

    def read(self, part: Part, use: Use) -> Values:
        return self._parts[part].read(use)

    def restore(self, captured: Captured, use: Use) -> None:
        """Write the values back. `captured` has to hold every part that is kept for this use."""
        if use is Use.CHECKPOINT and self._scheduler:
            self._parts[Part.DATA].write(captured[Part.DATA], use)
            self._scheduler.try_beforehand(captured[Part.SCHEDULER])
        for part in _PARTS_FOR[use]:
            self._parts[part].write(captured[part], use)


_PARTS_FOR = {use: [part for part in Part if use in KEPT_FOR[part]] for use in Use}


def has_extra_state(module: nn.Module) -> bool:
    return type(module).set_extra_state is not nn.Module.set_extra_state


def _modules_by_prefix(layers: Mapping[int, nn.Module]) -> dict[str, nn.Module]:
    """Return all modules, each under the prefix of the names of its parameters, such as "3.attention."."""
    modules = {}
    for index, layer in layers.items():
        for path, module in layer.named_modules(prefix=str(index), remove_duplicate=False):
            modules[f"{path}."] = module
    return modules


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
        self._modules = modules
        self._device = device

    def read(self, use: Use) -> Values:
        values = {}
        for prefix, module in self._modules.items():
            for name, buffer in own_buffers(module).items():
                values[prefix + name] = buffer
        return values

    def write(self, values: Values, use: Use) -> None:
        """Names that are not those of buffers are passed over."""
        for full_name, value in values.items():
            path, _, name = full_name.rpartition(".")
            module = self._modules.get(f"{path}.")
            if module is None or name not in own_buffers(module):
                continue
            is_ready = value is None or use is Use.REPLAY  # A replay's values are copies already, on their device.
            own_buffers(module)[name] = value if is_ready else value.to(self._device, copy=True)


class _Weights:
    """Goes through `state_dict` and `load_state_dict`, so that a layer's own way of saving itself is honoured."""

    def __init__(self, layers: Mapping[int, nn.Module], fixed: Set[str]) -> None:
        """`fixed` names the parameters that need no saving, as they stay what they are built with."""
        self._layers = layers
        self._fixed = fixed

    def read(self, use: Use) -> Values:
        return {name: value for name, value in self._all() if name not in self._fixed}

    def write(self, values: Values, use: Use) -> None:
        by_layer: dict[int, Values] = {index: {} for index in self._layers}
        if self._fixed:
            values = {name: value for name, value in self._all() if name in self._fixed} | values
        for name, value in values.items():
            _, _, name_in_layer = name.partition(".")
            by_layer[layer_of(name)][name_in_layer] = value
        try:
            for index, state in by_layer.items():
                self._layers[index].load_state_dict(state)
        except RuntimeError as error:
            raise WeightsMismatch(str(error)) from error

    def _all(self) -> Iterator[tuple[str, Any]]:
        for index, layer in self._layers.items():
            for name, value in layer.state_dict().items():
                yield f"{index}.{name}", value


class _ExtraState:
    """The state of those modules that define `set_extra_state`."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = {f"{path}_extra_state": module for path, module in modules.items() if has_extra_state(module)}

    def read(self, use: Use) -> Values:
        return {name: module.get_extra_state() for name, module in self._modules.items()}

    def write(self, values: Values, use: Use) -> None:
        for name, value in values.items():
            self._modules[name].set_extra_state(value)


class _Attributes:
    """Each layer's Python objects. A layer in which nothing has changed since it was built needs no value."""

    def __init__(self, trackers: Mapping[int, Tracker], late: LateState | None) -> None:
        self._trackers = {f"{index}.{ATTRIBUTES}": tracker for index, tracker in trackers.items()}
        self._late = late
        self._late_names = [f"{index}.{LATE}" for index in trackers]

    def read(self, use: Use) -> Values:
        if use is Use.REPLAY:
            return {name: tracker.save() for name, tracker in self._trackers.items()}
        compare = use is Use.CHECKPOINT  # A snapshot must not wait for the GPU.
        late = self._late.pack(compare=compare) if self._late else None
        first, *others = self._late_names
        values: Values = {first: late} | dict.fromkeys(others, first) if late else {}
        for name, tracker in self._trackers.items():
            packed = tracker.pack(tracker.changes(compare=compare))
            if packed:
                values[name] = packed
        return values

    def write(self, values: Values, use: Use) -> None:
        if use is Use.REPLAY:
            for name in self._trackers:
                values[name].put_back()
            return
        # Layers may share an object, so all of them go back before any takes its changes.
        for tracker in self._trackers.values():
            tracker.reset()
        if self._late:
            own = [name for name in self._late_names if name in values]
            holders = dict.fromkeys(values[name] if isinstance(values[name], str) else name for name in own)
            self._late.restore([values[name] for name in holders])
        for name, tracker in self._trackers.items():
            try:
                tracker.apply(values.get(name, ()))
            except UnknownObject as error:
                raise WeightsMismatch(f"Layer {layer_of(name)} has no {error}.") from None


class _Scheduler:
    """The learning-rate scheduler. `of_ranks` has what all ranks have saved of it, which older checkpoints lack."""

    def __init__(self, schedule: RateSchedule, state: TrainingState) -> None:
        self._schedule = schedule
        self._state = state
        self._beforehand: object = None

    def read(self, use: Use) -> Values:
        own = self._schedule.state
        return {"steps": self._state.committed.step, "of_ranks": [own.read()] if own else []}

    def try_beforehand(self, values: Values) -> None:
        if values["of_ranks"] and self._schedule.state:
            self._beforehand = self._schedule.trial(self._steps_until(values))

    def write(self, values: Values, use: Use) -> None:
        schedule = self._schedule
        steps = self._steps_until(values)
        has_choice = values["of_ranks"] and steps
        if has_choice and schedule.state and schedule.trial_after_data(values["steps"], steps) != self._beforehand:
            schedule.state.write(values["of_ranks"])
        else:
            schedule.advance(steps)

    def _steps_until(self, values: Values) -> int:
        return int(values["steps"] - self._state.committed.step)


class _Optimizer:
    """The optimizer's state: whole for a snapshot, and by parameter for a checkpoint."""

    def __init__(self, state: OptimizerState) -> None:
        self._state = state

    def read(self, use: Use) -> Values:
        if use is Use.SNAPSHOT:
            return {"whole": self._state.whole()}
        return {"by_parameter": self._state.by_parameter(), "rest": self._state.rest()}

    def write(self, values: Values, use: Use) -> None:
        if use is Use.SNAPSHOT:
            self._state.restore_whole(values["whole"])
        else:
            self._state.restore(values["by_parameter"], values["rest"])


class _Data:
    """The workload's place in its data after the last commit, as JSON."""

    def __init__(self, workload: CheckedWorkload, state: TrainingState) -> None:
        self._workload = workload
        self._state = state

    def read(self, use: Use) -> Values:
        return self._workload.data_position(self._state.committed.step)

    def write(self, values: Values, use: Use) -> None:
        if values:
            self._workload.seek_data(values)


class _Position:
    """The last commit. It is kept as bytes, which any pickler can take."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state

    def read(self, use: Use) -> Values:
        return {"commit": self._state.committed.SerializeToString()}

    def write(self, values: Values, use: Use) -> None:
        self._state.committed = pb.Commit.FromString(values["commit"])
