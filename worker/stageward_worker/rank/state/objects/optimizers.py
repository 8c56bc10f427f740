"""The state of an optimizer and its scheduler, also where they wrap others or keep it their own way.

Their `state_dict` is not used. It misses whatever a class keeps in plain attributes, and `load_state_dict` replaces the
dictionaries that a wrapper shares with the optimizer within it.

Of several optimizers side by side, each is saved as if it were the only one. So a checkpoint does not depend on their
places in the list, which may differ from rank to rank.
"""

import copy
import pickle
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from stageward_worker.private_torch import OPTIMIZER_NOTES, tree_leaves, tree_map_only
from stageward_worker.rank.state.objects.changes import Change
from stageward_worker.rank.state.objects.outside import Outside, roots_of
from stageward_worker.rank.state.objects.packing import NOT_PICKLED, Packed, UnknownObject
from stageward_worker.rank.state.objects.paths import Path
from stageward_worker.rank.state.objects.saved import Saved, SearchLimits, ids_of
from stageward_worker.rank.state.objects.trackers import MayLose, Tracker
from stageward_worker.workloads.optimizers import SeveralOptimizers, SeveralSchedulers, members_of, parameters_of

_LIMITS = SearchLimits(copied_bytes=1 << 20)
_NO_COPIES = SearchLimits(copied_bytes=0)
_REQUIRES_GRAD = "#requires_grad"
"""The key in `ParameterState.group` for a parameter that has been frozen or thawed since it was built."""
_LISTED = "optimizer "
"""How the name of a root starts that is one of several optimizers. Checkpoints hold it."""


class ParameterState(NamedTuple):
    """What an optimizer knows about one parameter.

    The keys of an optimizer that lies within another start with its depth, as in `1:exp_avg`.
    """

    state: dict[Any, Any]
    group: dict[str, Any]
    """What the optimizer itself has changed in the parameter's group."""


class Unportable(Exception):
    """The state of this name cannot be carried over to a rank with other parameters."""


def save_optimizer(optimizer: Optimizer, scheduler: object | None, source: object) -> Saved:
    """Find what an optimizer and its scheduler refer to, short of the workload object. No tensor is copied."""
    return Saved({"optimizer": optimizer, "scheduler": scheduler}, {id(source)}, _NO_COPIES)


class OptimizerState:
    """Reads and writes an optimizer's state: whole, for the same parameters, or by parameter, for any layout."""

    def __init__(
        self,
        optimizer: Optimizer,
        scheduler: object | None,
        parameters: Mapping[str, nn.Parameter],
        device: torch.device,
        *,
        source: object,
        outside: Iterable[Outside],
        may_lose: MayLose,
        skip: Iterable[object] = (),
    ) -> None:
        """`source` is the workload object, and `outside` is the outside state that an update changes.

        The objects to `skip` are tracked elsewhere.
        """
        self._parameters = parameters
        self._unscheduled = _unscheduled(parameters, scheduler)
        self._kinds_in_list = {type(member).__name__ for member in members_of(optimizer)}
        parameter_roots = {_root_name(name): parameter for name, parameter in parameters.items()}
        roots = {**parameter_roots, **optimizer_roots(optimizer), **roots_of(outside, source)}
        skipped_ids = ids_of([source, *skip, *parameters.values()])
        scheduler_ids = ids_of(members_of(scheduler))

        reached = Saved(roots, skipped_ids | scheduler_ids, _NO_COPIES).objects()
        self._optimizers = [value for value in reached if isinstance(value, Optimizer)]
        """The workload's optimizers, and then those that they wrap."""
        self._names = {id(parameter): name for name, parameter in parameter_roots.items()}
        self._names |= _name_parallel_lists(reached, members_of(optimizer), self._optimizers, self._names)
        self.tracker = Tracker({**roots, "scheduler": scheduler}, skipped_ids, _LIMITS, device, may_lose, self._names)
        """Tracks the whole state."""

        self._initial_groups = {id(group): _copy_settings(group) for group in _groups_of(self._optimizers)}
        self._initially_frozen = self._frozen()
        not_in_rest = skipped_ids | scheduler_ids | set(self._initial_groups) | ids_of(self._parameter_states())
        self._rest = Tracker(roots, not_in_rest, _LIMITS, device, may_lose, self._names)
        """Tracks all but what `by_parameter` has."""

    def whole(self) -> tuple[list[Packed], set[str]]:
        """Return all changes since the optimizer was built, and the names of the frozen parameters."""
        changes = self.tracker.changes(compare=False, every_tensor=True)
        return self.tracker.pack(changes), self._frozen()

    def restore_whole(self, whole: tuple[list[Packed], set[str]]) -> None:
        packed, frozen = whole
        self.tracker.reset()
        self.tracker.apply(packed)
        self._freeze(frozen)

    @contextmanager
    def undoing_changes(self) -> Iterator[None]:
        """Undo what the scheduler changes within this."""
        saved = self.tracker.save()
        frozen = self._frozen()
        yield
        saved.put_back(compare=True)
        self._freeze(frozen)

    def by_parameter(self) -> dict[str, ParameterState]:
        by_name = {name: ParameterState({}, {}) for name in self._parameters}
        for name, prefix, optimizer, group in self._memberships():
            state = _state_of(optimizer).get(self._parameters[name], {})
            for key, value in state.items():
                by_name[name].state[f"{prefix}{key}"] = value
            initial = self._initial_groups.get(id(group), {})
            for key, value in group.items():
                if self._is_setting(key, name) and (key not in initial or _differs(value, initial[key])):
                    by_name[name].group[f"{prefix}{key}"] = value
        for name in self._frozen() ^ self._initially_frozen:
            by_name[name].group[_REQUIRES_GRAD] = self._parameters[name].requires_grad
        return by_name

    def kinds(self) -> dict[str, list[str]]:
        """Return, for each parameter, the names of the classes of the optimizers that update it."""
        kinds: dict[str, list[str]] = {}
        for name, _, optimizer, _ in self._memberships():
            kinds.setdefault(name, []).append(type(optimizer).__name__)
        return kinds

    def rest(self) -> list[Packed]:
        """Return what belongs to no parameter's state or group, such as a wrapper's count of steps."""
        state_ids = {id(_state_of(optimizer)) for optimizer in self._optimizers}

        def is_rest(change: Change) -> bool:
            if id(change.owner) in state_ids:
                return id(change.key) not in self._names
            return change.key not in OPTIMIZER_NOTES

        return self._rest.pack(filter(is_rest, self._rest.changes(every_tensor=True)))

    def restore(self, by_name: Mapping[str, ParameterState], rest: list[Packed]) -> None:
        self._rest.reset()
        self._rest.apply(rest)
        for name, prefix, optimizer, group in self._memberships():
            parameter = self._parameters[name]
            saved = by_name[name]
            parameter.requires_grad_(saved.group.get(_REQUIRES_GRAD, parameter.requires_grad))
            self._restore_group(group, _at_depth(saved.group, prefix), name)
            _restore_state(optimizer, group, _at_depth(saved.state, prefix), parameter)

    def adapt(self, rests: Sequence[tuple[Mapping[str, bool], list[Packed]]]) -> list[Packed]:
        """Make this rank's `rest` from those of ranks with other parameters, or raise `Unportable`.

        With each comes, for its parameters, whether this rank has the same piece of it. What is kept under a
        parameter's name follows that parameter. Anything else has to be a single number, the same on all ranks.
        """
        adapted: dict[tuple[Path, bytes], Packed] = {}
        for has_same_piece, rest in rests:
            for packed in filter(self._has_optimizer_of, rest):
                mentioned = [name for name in has_same_piece if _mentions(packed, name)]
                if mentioned and not any(name in self._parameters for name in mentioned):
                    continue
                change = self._unpack_rest(packed)
                key = change.path, pickle.dumps(self._names.get(id(change.key), change.key))
                if change.new is not NOT_PICKLED:
                    disagrees = key in adapted and _differs(self._rest.unpack(adapted[key]).new, change.new)
                    is_portable = all(has_same_piece[name] for name in mentioned) if mentioned else _is_number(change)
                    if disagrees or not is_portable:
                        raise Unportable(str(change))
                adapted[key] = packed
        return list(adapted.values())

    def _has_optimizer_of(self, packed: Packed) -> bool:
        """Whether a change may concern this rank. One to a listed optimizer of a class that it lacks does not."""
        path, _, _ = packed
        if not path[0].startswith(_LISTED):
            return True
        kind, _, _ = path[0].removeprefix(_LISTED).partition(" ")
        return kind in self._kinds_in_list

    def _unpack_rest(self, packed: Packed) -> Change:
        try:
            return self._rest.unpack(packed)
        except UnknownObject:
            path, _, _ = packed
            raise Unportable(".".join(path)) from None

    def _restore_group(self, group: dict[str, Any], changed: dict[str, Any], name: str) -> None:
        parameter = self._parameters[name]
        saved = self._initial_groups.get(id(group), {}) | changed
        settings = {key: value for key, value in saved.items() if self._is_setting(key, name)}
        for key, value in settings.items():
            if key not in group or _differs(value, group[key]):
                current = group.get(key)
                device = current.device if isinstance(current, torch.Tensor) else parameter.device
                group[key] = _on_device(copy.deepcopy(value), device)

    def _freeze(self, names: Container[str]) -> None:
        for name, parameter in self._parameters.items():
            parameter.requires_grad_(name not in names)

    def _frozen(self) -> set[str]:
        """Return the parameters that the optimizer or the scheduler has frozen."""
        return {name for name, parameter in self._parameters.items() if not parameter.requires_grad}

    def _parameter_states(self) -> Iterator[object]:
        """Yield what each optimizer's `state` holds for each parameter."""
        for optimizer in self._optimizers:
            state = _state_of(optimizer)
            if state:
                yield from map(state.get, self._parameters.values())

    def _memberships(self) -> Iterator[tuple[str, str, Optimizer, dict[str, Any]]]:
        """Yield each parameter's name with the prefix of its keys, the optimizer and the group, for each optimizer."""
        depths = dict.fromkeys(self._parameters, 0)
        for optimizer in self._optimizers:
            for group in _groups_of([optimizer]):
                root_names = dict.fromkeys(self._names[id(parameter)] for parameter in group["params"])
                for root_name in root_names:
                    name = root_name.removeprefix("<").removesuffix(">")
                    prefix = f"{depths[name]}:" if depths[name] else ""
                    yield name, prefix, optimizer, group
                    depths[name] += 1

    def _is_setting(self, key: str, name: str) -> bool:
        """Whether a group's key is saved with this parameter. A scheduled learning rate is the scheduler's to set."""
        if key == "lr":
            return name in self._unscheduled
        return key not in ("params", "param_names", _REQUIRES_GRAD)


def optimizer_roots(optimizer: Optimizer) -> dict[str, Optimizer]:
    """Name each of several optimizers after its class, as in `optimizer AdamW 1 of 2`.

    With the count in the name, a rank that has only some optimizers of a class cannot take one for another.
    """
    if not isinstance(optimizer, SeveralOptimizers):
        return {"optimizer": optimizer}
    by_kind: dict[str, list[Optimizer]] = {}
    for member in optimizer.members:
        by_kind.setdefault(type(member).__name__, []).append(member)
    roots = {}
    for kind, members in by_kind.items():
        for number, member in enumerate(members, start=1):
            roots[f"{_LISTED}{kind} {number} of {len(members)}"] = member
    return roots


def _unscheduled(parameters: Mapping[str, nn.Parameter], scheduler: object | None) -> set[str]:
    """Return the names of the parameters whose optimizer has no scheduler."""
    if scheduler is None:
        return set(parameters)
    if not isinstance(scheduler, SeveralSchedulers):
        return set()
    unscheduled_ids: set[int] = set()
    for optimizer in scheduler.unscheduled:
        unscheduled_ids |= ids_of(parameters_of(optimizer))
    return {name for name, parameter in parameters.items() if id(parameter) in unscheduled_ids}


def _root_name(parameter_name: str) -> str:
    return f"<{parameter_name}>"


def _mentions(packed: Packed, parameter_name: str) -> bool:
    """Whether a change's path, key or value refers to the parameter. It need not be one that this rank can unpack."""
    path, pickled, _ = packed
    return _root_name(parameter_name).encode() in repr(path).encode() + pickled


def _state_of(optimizer: Optimizer) -> dict[Any, Any]:
    return getattr(optimizer, "state", {})


def _groups_of(optimizers: Iterable[Optimizer]) -> Iterator[dict[str, Any]]:
    for optimizer in optimizers:
        yield from getattr(optimizer, "param_groups", ())


def _copy_settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}


def _restore_state(optimizer: Optimizer, group: dict[str, Any], saved: dict[str, Any], parameter: nn.Parameter) -> None:
    if not saved:
        return
    state = _state_of(optimizer).setdefault(parameter, {})
    keeps_step_on_host = not (group.get("fused") or group.get("capturable"))
    if keeps_step_on_host and "step" in saved:
        state["step"] = saved.pop("step")
    state.update({key: _on_device(value, parameter.device) for key, value in saved.items()})


def _name_parallel_lists(
    objects: Iterable[Any], outermost: Iterable[Optimizer], optimizers: list[Optimizer], names: Mapping[int, str]
) -> dict[int, str]:
    """Name the tensors of each list that runs parallel to a group's or an optimizer's parameters after those."""
    parameter_lists = [group["params"] for group in _groups_of(optimizers)]
    parameter_lists += [list(parameters_of(optimizer)) for optimizer in outermost]
    new_names: dict[int, str] = {}
    for items in objects:
        if not isinstance(items, list):
            continue
        if not all(isinstance(item, torch.Tensor) and id(item) not in names for item in items):
            continue
        fitting = {
            tuple(map(id, parameters)) for parameters in parameter_lists if _shapes(parameters) == _shapes(items)
        }
        if len(fitting) == 1:
            for item, parameter_id in zip(items, fitting.pop(), strict=True):
                new_names[id(item)] = names[parameter_id]
    return new_names


def _shapes(tensors: Iterable[torch.Tensor]) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors]


def _at_depth(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return the values of the optimizer whose keys have this prefix. Those of the outermost have none."""
    if prefix:
        return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
    return {key: value for key, value in values.items() if not key.partition(":")[0].isdecimal()}


def _on_device(value: Any, device: torch.device) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)


def _differs(one: Any, other: Any) -> bool:
    leaves = tree_leaves(one)
    other_leaves = tree_leaves(other)
    return len(leaves) != len(other_leaves) or any(map(_leaf_differs, leaves, other_leaves))


def _leaf_differs(one: Any, other: Any) -> bool:
    if torch.is_tensor(one) and torch.is_tensor(other):
        return not torch.equal(one.cpu(), other.cpu())
    return bool(one != other)


def _is_number(change: Change) -> bool:
    """Whether the new value is a single one, and lies in no list, whose indices would differ from rank to rank."""
    value = change.new
    is_single = isinstance(value, int | float | str | None) or (torch.is_tensor(value) and value.ndim == 0)
    return is_single and not any(step.isdecimal() for step in change.path)
