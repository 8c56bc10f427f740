"""Finds ranks that have entered the same collective or transfer with different ideas of what it is."""

from collections.abc import Iterator

from stageward.topology import name_ranks
from stageward_coordinator.records import Incident
from stageward_coordinator.script.explanations import in_step, incident_about, line_of
from stageward_coordinator.script.view import ScriptView, awaited, has_failed
from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.diagnosis.rank_view import RankView
from stageward_proto import control_pb2 as pb
from stageward_proto.comm_ops import UNRECORDED

_SAME_SIZE = ("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter")

_Entered = list[tuple[RankView, pb.CommOp]]


def mismatches(job: ScriptView) -> Iterator[Incident]:
    """Only an op that some rank waits for or has failed in counts, together with earlier ones that have not ended."""
    judged: set[tuple[str, int]] = set()
    for view in (*filter(has_failed, job.ranks), *job.waiters):
        groups = {op.group for op in awaited(view)}
        for op in view.report.script.ops:
            if op.kind != pb.CommOp.COLLECTIVE:
                yield from _in_transfer(job, view, op) if op.waited else ()
            elif op.group in groups and (op.waited or op.state) and (op.group, op.number) not in judged:
                judged.add((op.group, op.number))
                yield from _in_collective(job, view, op)


def _in_collective(job: ScriptView, view: RankView, op: pb.CommOp) -> Iterator[Incident]:
    if not job.knows_group(view, op):
        return
    members = job.partners(view, op)
    entered = [
        (member, other)
        for member in members
        for other in member.report.script.ops
        if member.current and (other.kind, other.group, other.number) == (op.kind, op.group, op.number)
        if op.number and other.name not in ("coalesced", UNRECORDED)
    ]
    if len(camps := _camps(entered)) < 2:
        return
    stalled_s = _stalled_s(view)
    is_undecided = len(entered) < len(members) and 2 * len(camps[0]) <= len(members)
    if is_undecided and stalled_s < deadlines.SCRIPT_CAUSE_S:
        return
    has_majority = len(camps[0]) > len(camps[1])
    odd = sorted(camps[1:], key=len) if has_majority else camps
    told = "; ".join(_describe(camp) for camp in [*odd, *camps[:has_majority]][:4])
    title = view.report.script.groups[op.group].title
    text = f"Collective mismatch{in_step(view)}: as collective #{op.number} of {title}, {told}."
    views = [member for camp in odd for member, _ in camp]
    yield incident_about("collective_mismatch", views, text, stalled_s, blames=has_majority)


def _camps(entered: _Entered) -> list[_Entered]:
    """Split the ranks by the first thing that they differ in. The largest camp comes first."""
    ops = [op for _, op in entered]
    if len({op.name for op in ops}) > 1:
        keys: list[object] = [op.name for op in ops]
    elif len({op.bytes for op in ops if op.bytes}) > 1 and ops[0].name in _SAME_SIZE:
        entered = [(view, op) for view, op in entered if op.bytes]  # The size of one that connects may not be known.
        keys = [op.bytes for _, op in entered]
    else:
        entered = [(view, op) for view, op in entered if op.HasField("peer")]
        keys = [op.peer for _, op in entered]
    camps: dict[object, _Entered] = {}
    for key, entry in zip(keys, entered, strict=True):
        camps.setdefault(key, []).append(entry)
    return sorted(camps.values(), key=len, reverse=True)


def _describe(camp: _Entered) -> str:
    view, op = camp[0]
    details = [f"of {op.shape}" * bool(op.shape), f"with rank {op.peer} as its root" * op.HasField("peer")]
    if op.waited:  # On a GPU, that line is only where the host has come to need the result.
        details.append(f"at or before {line_of(view)}" if op.on_gpu else f"at {line_of(view)}")
    return " ".join(filter(None, [name_ranks([each.rank for each, _ in camp]), "called", op.name, *details]))


def _in_transfer(job: ScriptView, view: RankView, op: pb.CommOp) -> Iterator[Incident]:
    """A message that is larger than its buffer. Two ranks make no majority, so the receiver is blamed.

    Receives from any rank and very large tags blur the numbers, so both ends have to be held up, or one to have failed.
    """
    if not (op.HasField("peer") and job.knows_group(view, op)) or not (peer := job.ranks[op.peer]).current:
        return
    for far in peer.report.script.ops:
        if far.kind in (op.kind, pb.CommOp.COLLECTIVE) or not far.HasField("peer"):
            continue
        (sender, send), (receiver, receive) = sorted([(view, op), (peer, far)], key=lambda end: end[1].kind)
        is_same = (far.group, far.peer, far.tag, far.number) == (op.group, view.rank, op.tag, op.number)
        are_held_up = far.waited and not (view.report.script.may_act or peer.report.script.may_act)
        if is_same and send.bytes > receive.bytes and (are_held_up or has_failed(view)):
            text = (
                f"Collective mismatch{in_step(view)}: rank {sender.rank} sends {send.shape} to rank {receiver.rank}, "
                f"which receives it into {receive.shape}."
            )
            yield incident_about("collective_mismatch", [receiver], text, _stalled_s(view))


def _stalled_s(view: RankView) -> float:
    return view.report.script.ended_s if has_failed(view) else view.report.script.waiting_s
