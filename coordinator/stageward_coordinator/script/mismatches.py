"""Finds ranks that have entered the same collective or transfer with different ideas of what it is."""

from collections.abc import Iterator

from stageward.topology import name_ranks
from stageward_coordinator.records import Incident
from stageward_coordinator.script.explanations import in_step, incident_about, line_of
from stageward_coordinator.script.journals import event_of
from stageward_coordinator.script.new_groups import misnamed_groups
from stageward_coordinator.script.purposes import at_lines, title_of
from stageward_coordinator.script.view import ScriptView, awaited, has_failed
from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.diagnosis.rank_view import RankView
from stageward_proto import control_pb2 as pb
from stageward_proto.comm_ops import UNRECORDED, called_name

_SAME_SIZE = ("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter")

_MOST_VARIANTS_TOLD = 4

_Entered = list[tuple[RankView, pb.CommOp]]
"""Ranks that have entered one collective, each with its own idea of the op."""


def mismatches(job: ScriptView) -> Iterator[Incident]:
    """Check each op that some rank waits for or has failed in, and the earlier collectives that have not ended."""
    yield from misnamed_groups(job)
    judged: set[tuple[str, int]] = set()
    for view in (*filter(has_failed, job.ranks), *job.waiters):
        groups = {op.group for op in awaited(view)}
        for op in view.report.script.ops:
            if op.kind != pb.CommOp.COLLECTIVE:
                if op.waited:
                    yield from _in_transfer(job, view, op)
                continue
            is_open = op.waited or op.state != pb.CommOp.DONE
            if op.group in groups and is_open and (op.group, op.number) not in judged:
                judged.add((op.group, op.number))
                yield from _in_collective(job, view, op)


def _in_collective(job: ScriptView, view: RankView, op: pb.CommOp) -> Iterator[Incident]:
    if not (op.number and job.knows_group(view, op)):  # Number 0 makes the group.
        return
    members = job.partners(view, op)
    entered = _entered(members, op)
    variants = _variants(entered)
    if len(variants) < 2:
        return
    stalled_s = _stalled_s(view)
    commonest = variants[0]
    is_undecided = len(entered) < len(members) and 2 * len(commonest) <= len(members)
    if is_undecided and stalled_s < deadlines.SCRIPT_CAUSE_S:
        return
    has_majority = len(commonest) > len(variants[1])
    if has_majority:
        odd = sorted(variants[1:], key=len)
        to_tell = [*odd, commonest]
    else:
        odd = variants
        to_tell = variants
    calls = "; ".join(_describe(variant) for variant in to_tell[:_MOST_VARIANTS_TOLD])
    title = view.report.script.groups[op.group].title
    text = f"Collective mismatch{in_step(view)}: as collective #{op.number} of {title}, {calls}."
    views = [member for variant in odd for member, _ in variant]
    yield incident_about("collective_mismatch", views, text, stalled_s, blames=has_majority)


def _entered(members: list[RankView], op: pb.CommOp) -> _Entered:
    """Return the members that have an op of the same number, and that can tell what it is."""
    entered = []
    for member in members:
        if not member.current:
            continue
        for other in member.report.script.ops:
            is_same = (other.kind, other.group, other.number) == (op.kind, op.group, op.number)
            if is_same and other.name not in ("coalesced", UNRECORDED):
                entered.append((member, other))
    return entered


def _variants(entered: _Entered) -> list[_Entered]:
    """Group the ranks by the first thing that their ops differ in: name, size or root. The largest group is first."""
    ops = [op for _, op in entered]
    if len({op.name for op in ops}) > 1:
        keys: list[object] = [op.name for op in ops]
    elif len({op.bytes for op in ops if op.bytes}) > 1 and ops[0].name in _SAME_SIZE:
        entered = [(view, op) for view, op in entered if op.bytes]  # The size of one that connects may not be known.
        keys = [op.bytes for _, op in entered]
    else:
        entered = [(view, op) for view, op in entered if op.HasField("peer")]
        keys = [op.peer for _, op in entered]
    variants: dict[object, _Entered] = {}
    for key, entry in zip(keys, entered, strict=True):
        variants.setdefault(key, []).append(entry)
    return sorted(variants.values(), key=len, reverse=True)


def _describe(variant: _Entered) -> str:
    view, op = variant[0]
    words = [name_ranks([member.rank for member, _ in variant]), "called", called_name(op)]
    if op.shape:
        words.append(f"of {op.shape}")
    title = title_of(event_of(op.origin))
    if title:
        words.append(f"for {title}")
    if op.HasField("peer"):
        words.append(f"with rank {op.peer} as its root")
    if op.origin.places:
        words.append(at_lines(event_of(op.origin)).lstrip())
    elif op.waited:  # On a GPU, that line is only where the host has come to need the result.
        words.append(f"at or before {line_of(view)}" if op.on_gpu else f"at {line_of(view)}")
    return " ".join(filter(None, words))


def _in_transfer(job: ScriptView, view: RankView, op: pb.CommOp) -> Iterator[Incident]:
    """Find a message that is larger than its buffer. Two ranks make no majority, so the receiver is blamed.

    Receives from any rank and very large tags blur the numbers, so both ends have to be held up, or one to have failed.
    """
    if not (op.HasField("peer") and job.knows_group(view, op)):
        return
    peer = job.ranks[op.peer]
    if not peer.current:
        return
    for far in peer.report.script.ops:
        if far.kind in (op.kind, pb.CommOp.COLLECTIVE) or not far.HasField("peer"):
            continue
        ends = {op.kind: (view, op), far.kind: (peer, far)}
        sender, send = ends[pb.CommOp.SEND]
        receiver, receive = ends[pb.CommOp.RECEIVE]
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
