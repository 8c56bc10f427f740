"""Puts a verdict about a script into words: the user's own lines, the ranks' stacks, and what to try."""

import os
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import TypeVar

from stageward.topology import name_ranks
from stageward_coordinator.records import Incident, IncidentKind, ScriptPlace, Wait
from stageward_coordinator.script.causes import HANGS, RootCause, root_cause
from stageward_coordinator.script.journals import event_of, read_journal
from stageward_coordinator.script.purposes import cure_for, title_of
from stageward_coordinator.script.view import ScriptView, awaited, has_ended, is_held_up_by_its_gpu
from stageward_coordinator.stack_records import StackGroup
from stageward_coordinator.watchdog.diagnosis.rank_view import RankView
from stageward_proto import control_pb2 as pb
from stageward_proto.comm_ops import UNRECORDED, describe_op
from stageward_proto.phases import Phase
from stageward_proto.stacks import script_stack_text, stack_of_failure

Key = TypeVar("Key")

_MOST_WAITS = 64
_MOST_LINES = 12
_MOST_STACKS = 16
_ADVICE: dict[IncidentKind, str] = {
    "deadlock": "Make these ranks issue their collectives and transfers in one order.",
    "collective_mismatch": "All members of a group have to call the same collectives, in the same order and with the "
    "same sizes. Look for a branch, a loop or a shape that depends on the rank or on its data.",
    "rank_left": "Look for a loop that ends sooner on that rank, as when it has fewer batches, or for an early exit. "
    "With DDP and uneven data, use model.join().",
    "stuck_compute": "See in its stack what it does there. If that is right and only slow, allow it more time.",
    "stuck_transfer": "The ranks agree, so look at the network between them. If it is only slow, allow more time.",
    "unexplained_stall": "See in the stacks what the ranks are waiting for.",
    "workload_error": "Mend that exception. Other ranks' errors about closed connections only follow from it.",
    "rank_died": "Read its last lines of output.",
    "rank_frozen": "Look for a debugger, or for whatever has sent it SIGSTOP.",
    "node_lost": "Look at that machine and its network.",
}
_CYCLE_OF_SENDS = "Let some of these ranks receive first, or use batch_isend_irecv."
_CYCLE_OF_RECEIVES = "Let some of these ranks send first, or use batch_isend_irecv."
_SLOW_KERNEL = (
    "Its GPU has not finished the work that was queued before the op, so a kernel hangs or is slow there. Look at "
    "nvidia-smi and dmesg on that node. With CUDA_LAUNCH_BLOCKING=1, the stack shows the line that launches it."
)
_STUCK_LOADER = (
    "See in the worker's stack what it waits for. A lock that another thread held at the fork is never released: pass "
    "multiprocessing_context='spawn' to the DataLoader. Give a read from a file or a server a time-out. If it is only "
    "slow, allow it more time."
)
_PIPELINING = (
    "This is within a schedule of torch.distributed.pipelining. `stageward plan` reads such a schedule's CSV, and "
    "`stageward verify` proves a plan free of deadlocks. As a workload, the model could be rerouted without a restart."
)


def incident_about(
    kind: IncidentKind, views: Sequence[RankView], text: str, stalled_s: float, *, blames: bool = True
) -> Incident:
    """Make an incident. `views` are the ranks at fault, or unless it `blames` them, only the ones concerned."""
    first = views[0]
    ops = [describe_op(op) for view in views for op in awaited(view)]
    return Incident(
        kind=kind,
        rank=first.rank if blames else None,
        node=first.node if blames else None,
        ranks=[view.rank for view in views] if blames else [],
        ops=list(dict.fromkeys(ops))[:_MOST_WAITS],
        finding=text,
        step=first.report.step,
        phase=first.own_phase,
        stalled_s=stalled_s,
    )


def in_step(view: RankView) -> str:
    """Return " in step N", or nothing for a script that has no optimizer and so no steps."""
    return f" in step {view.report.step}" if view.report.step else ""


def line_of(view: RankView) -> str:
    place = view.report.script.place
    return f"{os.path.basename(place.file)}:{place.line}" if place.file else "an unknown line"


def work_of(view: RankView) -> str:
    """Say what a rank is doing, to follow "is". A script may do anything, so plain work is not called training."""
    if view.report.HasField("loader_worker"):
        return f"waiting for its DataLoader's worker {view.report.loader_worker}"
    if is_held_up_by_its_gpu(view):
        return "waiting for its own GPU"
    return "busy" if view.own_phase is Phase.TRAINING else view.own_phase


def doubts_about(ends: Iterable[RankView]) -> str:
    """What to add about an op that all have entered and that does not end. Like a suspicion, it has no full stop."""
    ops = [op for end in ends for op in awaited(end)]
    if any(op.connecting for op in ops):
        variable = "NCCL_SOCKET_IFNAME" if ops[0].on_gpu else "NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME"
        return (
            f". They are still connecting: check that {variable} names an interface on which the nodes reach each "
            "other, and that no firewall is between them. NCCL_DEBUG=INFO shows the one that NCCL has chosen"
        )
    if any(op.name == UNRECORDED for op in ops):
        return (
            ". A full launch queue keeps this torch from telling their collectives, so they may disagree about it, or "
            "a kernel before it may hang instead"
        )
    if any(op.may_be_queued for op in ops):
        return ". This torch does not tell whether their GPUs have come to it, so a kernel before it may hang instead"
    return ""


def in_full(view: RankView, op: pb.CommOp) -> str:
    """Name an op with its size and its group."""
    groups = view.report.script.groups
    facts = [op.shape]
    if op.tag:
        facts.append(f"tag {op.tag}")
    if op.group in groups:
        facts.append(groups[op.group].title)
    facts.append(title_of(event_of(op.origin)))
    return f"{describe_op(op)} ({', '.join(filter(None, facts))})"


def with_whereabouts(job: ScriptView, incident: Incident, waits: Sequence[Wait] = ()) -> Incident:
    """Add what every rank was doing and where, beginning with the culprits, and say what to try.

    A mismatch that has a second line brings its own cure there.
    """
    cure = incident.finding.partition("\n")[2] if incident.kind == "collective_mismatch" else ""
    headlines = [incident.summary]
    cause = None if cure else root_cause(job, incident)
    if cause:
        cure = cause.cure
        headlines = _take_in(job, incident, cause)
    if not waits:
        waits = [wait for view in job.ranks for wait in job.waits(view)]
    incident.waits = list(waits[:_MOST_WAITS])
    culprits_first = dict.fromkeys([*incident.ranks, *(wait.rank for wait in waits), *range(len(job.ranks))])
    views = [job.ranks[rank] for rank in culprits_first if job.ranks[rank].current]

    rows = _grouped(views, lambda view: f"{line_of(view)}  {_activity(job, view)}")
    lines = [f"  {name_ranks(ranks)}  {text}" for text, ranks in rows.items()]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = ["  and others"]
    incident.finding = "\n".join([*headlines, *lines, *_advice(job, incident, views, cure)])

    places = _grouped(views, lambda view: (view.report.script.place.file, view.report.script.place.line))
    for (file, line), ranks in list(places.items())[:_MOST_WAITS]:
        if file:
            incident.places.append(ScriptPlace(file=file, line=line, ranks=ranks))
    if incident.kind != "rank_frozen" or views[0].report.script.stack.threads:  # Or else its agent is asked.
        add_stacks(job, incident, views)
    return incident


def _take_in(job: ScriptView, incident: Incident, cause: RootCause) -> list[str]:
    """Make the incident about its cause, and return its first lines. The hang itself then comes second."""
    journals = [view.report.script.journal for view in job.ranks if view.current and awaited(view)]
    is_error = incident.kind == "workload_error"
    noticed_step = read_journal(journals[0]).last_step if journals and journals[0] and not is_error else incident.step
    has_steps = any(view.current and view.report.step for view in job.ranks)
    may_blame = cause.is_sure_of_culprits or incident.kind in ("collective_mismatch", "rank_left")
    if cause.culprits and may_blame and not is_error:
        if incident.kind == "rank_left" and set(cause.culprits).isdisjoint(incident.ranks):
            incident.kind = "collective_mismatch"  # Those that have left were right to.
        incident.ranks = list(cause.culprits)
        incident.rank = cause.culprits[0]
        incident.node = job.ranks[incident.rank].node
    incident.module = cause.module or None
    incident.parameters = list(cause.parameters)
    title = incident.kind.replace("_", " ").capitalize()
    if has_steps or cause.is_sure_of_culprits:
        incident.noticed_step = max(noticed_step, cause.step)
        incident.parted_step = cause.step
        incident.step = cause.step
        title += f" in step {cause.step}"
    symptom = incident.summary.partition(": ")[2]
    if is_error:  # The rest of torch's message only guesses at the cause.
        symptom = symptom.partition(". ")[0].removesuffix(".") + "."
    if not cause.text:
        return [f"{title}: {symptom}"]
    when = f" only in step {noticed_step}" if noticed_step > cause.step else ""
    return [f"{title}: {cause.text}.", f"That showed{when}: {symptom}"]


def _advice(job: ScriptView, incident: Incident, culprits_first: Sequence[RankView], cure: str) -> list[str]:
    kind = incident.kind
    advice = []
    if not cure and kind in HANGS and kind != "stuck_transfer":
        cure = cure_for(op.origin.purpose for view in culprits_first for op in awaited(view))
    if not cure and kind == "deadlock":
        cure = _cure_for_cycle(job.ranks[wait.rank] for wait in incident.waits)
    if cure:
        advice.append(cure)
    elif kind == "stuck_compute" and is_held_up_by_its_gpu(culprits_first[0]):
        advice.append(_SLOW_KERNEL)
    elif kind == "stuck_compute" and culprits_first[0].report.HasField("loader_worker"):
        advice.append(_STUCK_LOADER)
    elif kind in _ADVICE:
        advice.append(_ADVICE[kind])
    if kind in HANGS and kind != "rank_left" and any(view.report.script.in_schedule for view in culprits_first):
        advice.append(_PIPELINING)
    return advice


def _cure_for_cycle(members: Iterable[RankView]) -> str:
    """Return what cures a cycle in which all send, or all receive. For any other, return nothing."""
    kinds = {op.kind for view in members for op in awaited(view)}
    if kinds == {pb.CommOp.SEND}:
        return _CYCLE_OF_SENDS
    return _CYCLE_OF_RECEIVES if kinds == {pb.CommOp.RECEIVE} else ""


def add_stacks(job: ScriptView, incident: Incident, views: Iterable[RankView]) -> None:
    """Give an incident these ranks' stacks, with each that several ranks share given once."""
    ranks_by_text = _grouped(views, _stack_text)
    ranks_by_text.pop("", None)
    blocks = []
    incident.stacks = []
    for text, ranks in islice(ranks_by_text.items(), _MOST_STACKS):
        blocks.append(f"{name_ranks(ranks).capitalize()}:\n{text.rstrip()}")
        report = job.ranks[ranks[0]].report
        stack = stack_of_failure(report.failure) if _shows_exception(report) else report.script.stack
        incident.stacks.append(StackGroup.of(stack, ranks))
    incident.stack = "\n\n".join(blocks)


def _stack_text(view: RankView) -> str:
    report = view.report
    return report.failure.traceback if _shows_exception(report) else script_stack_text(report.script.stack)


def _shows_exception(report: pb.Report) -> bool:
    """An exception that says no more than that a peer is gone is left out, if the rank has a stack besides."""
    has_only_lost_a_peer = report.failure.summary == report.link_error
    return bool(report.failure.traceback) and not (has_only_lost_a_peer and report.script.stack.threads)


def _grouped(views: Iterable[RankView], key_of: Callable[[RankView], Key]) -> dict[Key, list[int]]:
    groups: dict[Key, list[int]] = {}
    for view in views:
        groups.setdefault(key_of(view), []).append(view.rank)
    return {key: sorted(ranks) for key, ranks in groups.items()}


def _activity(job: ScriptView, view: RankView) -> str:
    script = view.report.script
    ops = awaited(view)
    if view.done or (script.has_left and not (has_ended(view) or ops)):
        return "left"
    if has_ended(view):
        return f"failed in {in_full(view, ops[0])}" if ops else "failed"
    if not script.watched:
        return "not watched"
    if not (view.fresh and script.detailed):
        return "last seen there"
    if not ops:
        return work_of(view)
    op = ops[0]
    absent = [absentee.rank for absentee in job.absentees(view, op)]
    names_its_peer = op.kind != pb.CommOp.COLLECTIVE and op.HasField("peer")
    if names_its_peer or not absent:
        return f"waiting in {in_full(view, op)}"
    return f"waiting in {in_full(view, op)} for {name_ranks(absent)}"
