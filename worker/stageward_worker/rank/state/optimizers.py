"""The state of an optimizer and its scheduler, also where they wrap others or keep it their own way.

Their `state_dict` is not used. It misses whatever a class keeps in plain attributes, and `load_state_dict` replaces the
dictionaries that a wrapper shares with the optimizer within it.
"""

import copy
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from stageward_worker.private_torch import OPTIMIZER_NOTES, tree_leaves, tree_map_only
from stageward_worker.rank.state.objects import Change, Path, Saved
from stageward_worker.rank.state.trackers import NOT_PICKLED, MayLose, Packed, Tracker, UnknownObject

_COPIED_BYTES = 1 << 20
_REQUIRES_GRAD = "#requires_grad"


class ParameterState(NamedTuple):
    """What an optimizer knows about one parameter.

    The keys of an optimizer that lies within another start with its depth, as in `1:exp_avg`.
    """

    state: dict[Any, Any]
    group: dict[str, Any]
    """What the optimizer itself has changed in the parameter's group."""


class Unportable(Exception):
    """The state at this path cannot be carried over to a rank with other parameters."""


class OptimizerState:
    """Reads and writes it in two forms: whole, for the same parameters, or by parameter, for any layout."""

    def __init__(
        self,
        optimizer: Optimizer,
        scheduler: object | None,
        parameters: Mapping[str, nn.Parameter],
        device: torch.device,
        leave: set[int],
        outside: Mapping[str, object],
        may_lose: MayLose = lambda attribute: False,
    ) -> None:
        """`leave` has the ids of objects not to look into. `outside` are the surroundings that an update changes."""
        self._parameters, self._scheduled = parameters, scheduler is not None
        own = {f"<{name}>": parameter for name, parameter in parameters.items()}
        roots, leave = {**own, "optimizer": optimizer, **outside}, leave | set(map(id, own.values()))
        reached = Saved(roots, leave | {id(scheduler)}, copied_bytes=0).objects.values()
        self._optimizers = [each for each in reached if isinstance(each, Optimizer)]
        self._names = {id(parameter): name for name, parameter in own.items()}
        self._names |= _lists_by_parameter(reached, self._optimizers, self._names)
        self.tracker = Tracker({**roots, "scheduler": scheduler}, device, leave, _COPIED_BYTES, self._names, may_lose)
        """Tracks the whole state."""

        groups = [group for each in self._optimizers for group in getattr(each, "param_groups", ())]
        self._initial = {
            id(group): {k: copy.deepcopy(v) for k, v in group.items() if k != "params"} for group in groups
        }
        states = [state.get(p) for each in self._optimizers if (state := _state_of(each)) for p in parameters.values()]
        leave = leave | {id(scheduler), *self._initial, *map(id, states)}
        self._rest = Tracker(roots, device, leave, _COPIED_BYTES, self._names, may_lose)
        """All but what `by_parameter` has."""
        self._frozen_at_first = self._frozen()

    def whole(self) -> tuple[list[Packed], set[str]]:
        return self.tracker.pack(self.tracker.birth.changes(compare=False, every_tensor=True)), self._frozen()

    def restore_whole(self, whole: tuple[list[Packed], set[str]]) -> None:
        packed, frozen = whole
        self.tracker.restore(packed)
        for name, parameter in self._parameters.items():
            parameter.requires_grad_(name not in frozen)

    def by_parameter(self) -> dict[str, ParameterState]:
        by_name = {name: ParameterState({}, {}) for name in self._parameters}
        for name, prefix, optimizer, group in self._holders():
            initial = self._initial.get(id(group), {})
            for key, value in _state_of(optimizer).get(self._parameters[name], {}).items():
                by_name[name].state[f"{prefix}{key}"] = value
            for key, value in group.items():
                if self._is_setting(key) and (key not in initial or _differs(value, initial[key])):
                    by_name[name].group[f"{prefix}{key}"] = value
        for name in self._frozen() ^ self._frozen_at_first:
            by_name[name].group[_REQUIRES_GRAD] = self._parameters[name].requires_grad
        return by_name

    def kinds(self) -> dict[str, list[str]]:
        """Return, for each parameter, the names of the classes of the optimizers that update it."""
        kinds: dict[str, list[str]] = {}
        for name, _, optimizer, _ in self._holders():
            kinds.setdefault(name, []).append(type(optimizer).__name__)
        return kinds

    def rest(self) -> list[Packed]:
        """Return what belongs to no parameter's state or group, such as a wrapper's count of steps."""
        states = {id(_state_of(optimizer)) for optimizer in self._optimizers}
        return self._rest.pack(
            change
            for change in self._rest.birth.changes(every_tensor=True)
            if not (id(change.key) in self._names if id(change.owner) in states else change.key in OPTIMIZER_NOTES)
        )

    def restore(self, by_name: Mapping[str, ParameterState], rest: list[Packed]) -> None:
        self._rest.restore(rest)
        for name, prefix, optimizer, group in self._holders():
            parameter, known = self._parameters[name], by_name[name]
            parameter.requires_grad_(known.group.get(_REQUIRES_GRAD, parameter.requires_grad))
            settings = self._initial.get(id(group), {}) | _at_depth(known.group, prefix)
            for key in filter(self._is_setting, settings):
                if key not in group or _differs(settings[key], group[key]):
                    group[key] = _moved(copy.deepcopy(settings[key]), parameter, like=group.get(key))
            if state := _at_depth(known.state, prefix):
                if not (group.get("fused") or group.get("capturable")) and "step" in state:
                    _state_of(optimizer).setdefault(parameter, {})["step"] = state.pop("step")  # It stays on the host.
                held = _state_of(optimizer).setdefault(parameter, {})
                held.update({key: _moved(value, parameter) for key, value in state.items()})

    def adapt(self, rests: Sequence[tuple[Mapping[str, bool], list[Packed]]]) -> list[Packed]:
        """Make this rank's `rest` from those of ranks with other parameters, or raise `Unportable`.

        With each comes, for its parameters, whether this rank has the same piece of it. What is kept under a
        parameter's name follows that parameter. Anything else has to be a single number, the same on all ranks.
        """
        adapted: dict[tuple[Path, bytes], Packed] = {}
        for same_piece, rest in rests:
            for packed in rest:
                path, pickled, _ = packed
                text = repr(path).encode() + pickled
                about = [name for name in same_piece if f"<{name}>".encode() in text]
                if about and not any(name in self._parameters for name in about):
                    continue
                try:
                    change = self._rest.unpack(packed)
                except UnknownObject:
                    raise Unportable(".".join(path)) from None
                key = path, pickle.dumps(self._names.get(id(change.key), change.key))
                if change.new is NOT_PICKLED:
                    adapted[key] = packed
                    continue
                agrees = key not in adapted or not _differs(self._rest.unpack(adapted[key]).new, change.new)
                if not (agrees and (all(same_piece[name] for name in about) if about else _is_number(change))):
                    raise Unportable(str(change))
                adapted[key] = packed
        return list(adapted.values())

    def _frozen(self) -> set[str]:
        """Return the parameters that the optimizer or the scheduler has frozen."""
        return {name for name, parameter in self._parameters.items() if not parameter.requires_grad}

    def _holders(self) -> Iterator[tuple[str, str, Optimizer, dict[str, Any]]]:
        """Yield each parameter's name with each optimizer that updates it, the prefix of its keys, and its group."""
        depths = dict.fromkeys(self._parameters, 0)
        for optimizer in self._optimizers:
            for group in getattr(optimizer, "param_groups", ()):
                for name in dict.fromkeys(self._names[id(parameter)][1:-1] for parameter in group["params"]):
                    yield name, f"{depths[name]}:" if depths[name] else "", optimizer, group
                    depths[name] += 1

    def _is_setting(self, key: str) -> bool:
        """Whether a group's key is saved with its parameters. A scheduled learning rate is the scheduler's to set."""
        return key not in ("params", "param_names", _REQUIRES_GRAD) and not (self._scheduled and key == "lr")


def _state_of(optimizer: Optimizer) -> dict[Any, Any]:
    return getattr(optimizer, "state", {})


def _lists_by_parameter(objects: Any, optimizers: list[Optimizer], names: Mapping[int, str]) -> dict[int, str]:
    """Name the tensors of each list that runs parallel to a group's parameters, or to all, after those parameters."""
    groups = [group["params"] for each in optimizers for group in getattr(each, "param_groups", ())]
    groups.append([p for group in optimizers[0].param_groups for p in group["params"]])
    found: dict[int, str] = {}
    for items in objects:
        if isinstance(items, list) and all(isinstance(item, torch.Tensor) and id(item) not in names for item in items):
            fitting = {tuple(map(id, g)) for g in groups if [p.shape for p in g] == [item.shape for item in items]}
            if len(fitting) == 1:
                found |= {id(item): names[parameter] for item, parameter in zip(items, fitting.pop(), strict=True)}
    return found


def _at_depth(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    if prefix:
        return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
    return {key: value for key, value in values.items() if not key.partition(":")[0].isdecimal()}


def _moved(value: Any, parameter: nn.Parameter, like: Any = None) -> Any:
    """Put a value's tensors on the device of `like`, if that is a tensor, and else on the parameter's."""
    device = like.device if isinstance(like, torch.Tensor) else parameter.device
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)


def _differs(one: Any, other: Any) -> bool:
    ones, others = tree_leaves(one), tree_leaves(other)
    return len(ones) != len(others) or any(
        not torch.equal(a.cpu(), b.cpu()) if torch.is_tensor(a) and torch.is_tensor(b) else bool(a != b)
        for a, b in zip(ones, others, strict=True)
    )


def _is_number(change: Change) -> bool:
    value = change.new
    is_single = isinstance(value, int | float | str | None) or (torch.is_tensor(value) and value.ndim == 0)
    return is_single and not any(step.isdecimal() for step in change.path)
