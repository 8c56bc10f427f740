"""A rank's ops and groups in full, as a report has them at a standstill. They are costly to find out."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stageward_worker.script.watcher.calls import Calls
from stageward_worker.script.watcher.causes import cause_fields, origin_of
from stageward_worker.script.watcher.frames import Stack, describe_threads, in_torch
from stageward_worker.script.watcher.gpu_ops import GpuOps, gpu_ops
from stageward_worker.script.watcher.groups import DEFAULT_GROUP, Groups
from stageward_worker.script.watcher.ops import GPU, CommOp, OpState, gloo_ops, group_ops, worth_telling
from stageward_worker.script.watcher.recorders.backends import Recorders
from stageward_worker.script.watcher.recorders.flight import GLOO, RecordedOp

Report = dict[str, Any]

_MOST_LISTED = 8


class RankOps(NamedTuple):
    """The ops that a rank has recently issued."""

    of_groups: list[CommOp]
    on_gloo: list[CommOp]
    on_gpu: GpuOps

    @property
    def all(self) -> list[CommOp]:
        return [*self.of_groups, *self.on_gloo, *self.on_gpu.all]


def rank_ops(calls: Calls, recorders: Recorders, entries: Mapping[str, list[RecordedOp]]) -> RankOps:
    calls.groups.learn_members()
    on_gpu = GpuOps([], [], [])
    for name, group in calls.groups.on_gpu().items():
        reader = recorders.readers.get(group.gpu_backend)
        if reader:
            its_entries = [entry for entry in entries.get(group.gpu_backend, ()) if entry.group == name]
            its_ops = gpu_ops(calls, name, its_entries, has_one_communicator=reader.has_one_communicator)
            on_gpu.all.extend(its_ops.all)
            on_gpu.needed.extend(its_ops.needed)
            on_gpu.unsure.extend(its_ops.unsure)
    return RankOps(list(group_ops(calls.groups)), gloo_ops(calls, entries.get(GLOO, ())), on_gpu)


def details(calls: Calls, ops: RankOps, awaited: Sequence[CommOp], stacks: Sequence[Stack]) -> Report:
    """Return the fields of a `ScriptReport` that show whether this rank has come to an op that another waits in."""
    groups = calls.groups
    waited = {(op.sequence, op.number): op for op in awaited}
    others = [op for op in worth_telling(ops.all) if (op.sequence, op.number) not in waited]
    in_graphs = [CommOp(name, GPU, "") for name, group in groups.on_gpu().items() if group.is_in_graph]
    described = [*awaited, *in_graphs, *(op for op in others if op.state is not OpState.DONE)]
    waited_json = [_describe_op(calls, op, is_awaited=True) for op in waited.values()]
    others_json = [_describe_op(calls, op, is_awaited=False) for op in others]
    return {
        "detailed": True,
        "ops": waited_json + others_json,
        "groups": {op.group_key(groups): _describe_group(groups, op) for op in described},
        "stack": {"threads": describe_threads(*stacks)},
        "in_schedule": any(map(_is_in_schedule, stacks)),
        **cause_fields(calls, awaited, stacks),
    }


def _describe_op(calls: Calls, op: CommOp, *, is_awaited: bool) -> Report:
    message = op.as_json(calls.groups) | {"waited": is_awaited}
    origin = origin_of(calls, op, is_awaited=is_awaited)
    if origin:
        message["origin"] = origin.as_json(calls.groups.whole_key(op.group))
    return message


def _is_in_schedule(stack: Stack) -> bool:
    return any(in_torch(frame.file).startswith("distributed/pipelining/") for frame in stack)


def group_title(groups: Groups, name: str, members: Sequence[int] = ()) -> str:
    """Return what messages call a group. `members` are needed only for one that is still being made."""
    if name == DEFAULT_GROUP:
        return "the default group"
    group = groups.known.get(name)
    members = members or (group.members if group else ())
    if not members:
        return f"group {name[:8]}" if name else "a group without a name"
    label = group.description if group and group.description not in ("", "undefined") else name[:8]
    listed = ", ".join(map(str, members[:_MOST_LISTED]))
    if len(members) > _MOST_LISTED:
        listed += ", ..."
    return f"group {label} of ranks {listed}"


def _describe_group(groups: Groups, op: CommOp) -> Report:
    group = groups.known.get(op.group)
    members = op.members or (group.members if group else ())
    is_default = op.group == DEFAULT_GROUP
    is_in_graph = bool(group and group.is_in_graph and op.lane == GPU)
    return {
        "title": group_title(groups, op.group, op.members),
        "members": [] if is_default else list(members),
        "is_unknown": is_in_graph or not (members or is_default),
    }
