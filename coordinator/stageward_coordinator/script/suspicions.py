"""What looks like a hang of a script, and may be none: torchrun would finish it if it only lasts long.

Each is an alert after some seconds. It ends the script only at a limit that the user has set.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from stageward.topology import name_ranks
from stageward_coordinator.records import IncidentKind
from stageward_coordinator.script.explanations import doubts_about, in_full, line_of, work_of
from stageward_coordinator.script.view import ScriptView, at_work_s, awaited, has_ended
from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.diagnosis.explanations import who
from stageward_coordinator.watchdog.diagnosis.rank_view import RankView
from stageward_proto import control_pb2 as pb


class Suspicion(NamedTuple):
    """One thing that lasts, with the ranks that it is about."""

    kind: IncidentKind
    """The incident that it becomes at its limit."""
    views: Sequence[RankView]
    text: str
    """What has been seen, as a sentence without its full stop."""
    seconds: float
    keys: Sequence[str]
    """The keys of `timeouts` that limit it. The longest holds."""
    is_due: bool
    """Whether it has lasted long enough for an alert."""
    is_overdue: bool = False
    """Whether it is past its limit. The rules for any job decide that for silent nodes and suspended ranks."""
    ends: tuple[int, ...] = ()
    """The ranks of a transfer, for the review of their links."""


def silent_agents(job: ScriptView) -> Iterator[Suspicion]:
    silent = {view.node: view for view in reversed(job.unusual) if not view.node_is_heard}
    for view in silent.values():
        seconds = view.node_silent_s
        text = f"the agent of node {view.node} has been silent for {seconds:.0f} s, though its ranks may be running"
        is_due = seconds > min(job.timeouts.node_s / 2, deadlines.SLOW_SCRIPT_S)
        yield Suspicion("node_lost", [view], text, seconds, ["node_s"], is_due)


def suspended_ranks(job: ScriptView) -> Iterator[Suspicion]:
    for view in job.unusual:
        seconds = view.state.stopped_s
        if seconds:
            text = f"{who(view)} has been suspended at {line_of(view)} for {seconds:.1f} s"
            yield Suspicion("rank_frozen", [view], text, seconds, ["frozen_s"], seconds > deadlines.SUSPENDED_SCRIPT_S)


def late_ranks(job: ScriptView) -> Iterator[Suspicion]:
    """Ranks that others wait for, and that wait for nobody."""

    def suspicion(view: RankView, seconds: float) -> Suspicion:
        text = f"{who(view)} is {_work_and_line(view)}, and has kept others waiting for {seconds:.1f} s"
        # An alert is not repeated, so one that a short limit would bring early waits for the rank's stack.
        least_s = 0.0 if view.report.script.stack.threads else deadlines.SLOW_SCRIPT_S
        is_due = seconds > max(least_s, _patience_s(job, view))
        return Suspicion("stuck_compute", [view], text, seconds, job.work_keys(view), is_due)

    late = _latecomers(job)
    working_s = {view: min(waited_s, at_work_s(view)) for view, waited_s in late.items()}
    overdue = [view for view in late if working_s[view] > job.work_limit(view).seconds]
    if overdue:
        yield suspicion(overdue[0], working_s[overdue[0]])._replace(views=overdue, is_overdue=True)
    # A rank that gives no details may have come a moment ago.
    surely_late = [view for view in late if view.report.script.detailed]
    for view in surely_late or list(late)[:1]:
        yield suspicion(view, late[view])


def blocked_ranks(job: ScriptView) -> Iterator[Suspicion]:
    """Ranks that hold the GIL and use no processor time, whether or not anybody waits for them."""
    for view in job.ranks:
        seconds = view.report.script.blocked_s
        if view.current and seconds and not view.state.stopped_s:
            text = f"{who(view)} has been blocked in native code at {line_of(view)} for {seconds:.1f} s"
            is_due = seconds > _patience_s(job, view)
            is_overdue = seconds > job.work_limit(view).seconds
            yield Suspicion("stuck_compute", [view], text, seconds, job.work_keys(view), is_due, is_overdue)


def stuck_transfers(job: ScriptView) -> Iterator[Suspicion]:
    """Ops that all their ranks have entered."""
    judged: set[tuple[str, int]] = set()
    receivers_first = sorted(job.waiters, key=lambda view: not _is_receiving(view))
    for view in receivers_first:
        ops = awaited(view)
        if not ops or view.report.script.may_act:
            continue
        op = ops[0]
        if (op.group, op.number) in judged:
            continue
        if any(job.absentees(view, other) or not job.knows_group(view, other) for other in ops):
            continue
        if op.kind == pb.CommOp.COLLECTIVE:
            judged.add((op.group, op.number))
        # A rank learns late that an op on its GPU has finished, so one whose partner is at work again proves little.
        if not op.on_gpu or all(map(awaited, job.partners(view, op))):
            yield _stuck_transfer(job, view, op)


def standstills(job: ScriptView) -> Iterator[Suspicion]:
    """Every rank waits or stands on one line, and nobody is late."""
    living = [view for view in job.ranks if not has_ended(view)]
    if not (living and all(view.fresh and view.report.script.detailed for view in living)) or _latecomers(job):
        return
    seconds = min(min(view.report.script.motionless_s, view.quiet_s) for view in living)
    # With nobody waiting, this may be a script that has yet to train or has finished, and does something else.
    if not job.waiters and (len(living) < len(job.ranks) or not all(map(_is_training, living))):
        seconds = min(min(view.report.idle_s, view.quiet_s) for view in living)
    # Other threads and other sockets may be busy all the while, though the ranks wait for each other.
    is_cycle = any(job.absentees(view, op) for view in job.waiters for op in awaited(view))
    waited_s = seconds
    if is_cycle:
        waited_s = max(seconds, min(view.report.script.waiting_s for view in living))
    keys = list(dict.fromkeys(key for view in living for key in job.work_keys(view)))
    is_due = waited_s > max(_patience_s(job, view) for view in living)
    is_overdue = seconds > job.longest_limit(keys).seconds
    yield Suspicion(*_describe_standstill(job, living, waited_s), seconds, keys, is_due, is_overdue)


RULES: Sequence[Callable[[ScriptView], Iterator[Suspicion]]] = (
    silent_agents,
    suspended_ranks,
    late_ranks,
    blocked_ranks,
    stuck_transfers,
    standstills,
)
"""An earlier one explains more than a later one."""


def _latecomers(job: ScriptView) -> dict[RankView, float]:
    """The ranks that others wait for and that wait for nobody, each with how long it has been waited for.

    Those that are known not to have come are first. Of one that is silent, that may only be a guess.
    """
    longest: dict[tuple[object, ...], tuple[RankView, pb.CommOp]] = {}
    for view in sorted(job.waiters, key=lambda view: view.report.script.waiting_s):
        for op in awaited(view):
            # All members of a collective wait for the same ranks, so only its longest waiter is kept.
            owner = 0 if op.kind == pb.CommOp.COLLECTIVE else view.rank
            longest[op.group, op.number, owner] = view, op
    waited_s: dict[RankView, float] = {}
    for view, op in sorted(longest.values(), key=lambda wait: wait[0].report.script.waiting_s):
        for late in job.absentees(view, op):
            waits_itself = late.fresh and awaited(late)
            if not (has_ended(late) or waits_itself):
                waited_s[late] = view.report.script.waiting_s

    def order(view: RankView) -> tuple[bool, int, int]:
        return not view.report.script.detailed, -round(min(waited_s[view], at_work_s(view))), view.rank

    return {view: waited_s[view] for view in sorted(waited_s, key=order)}


def _describe_standstill(
    job: ScriptView, living: Sequence[RankView], seconds: float
) -> tuple[IncidentKind, Sequence[RankView], str]:
    """Return the kind of incident, the ranks that it is about, and the text."""
    text = f"no rank has moved for {seconds:.0f} s"
    loading = [view for view in living if view.report.HasField("loader_worker")]
    if loading:
        return "stuck_compute", loading, f"{who(loading[0])} is {_work_and_line(loading[0])}, and {text}"
    first = living[0]
    free = [view.rank for view in job.waiters if view.report.script.may_act or view.report.script.may_be_computing]
    if free:
        text += (
            f", which proves no deadlock, as {name_ranks(free)} may be at work, or be freed by a thread or a time-out"
        )
    elif len(living) < len(job.ranks) and not job.waiters:
        text = f"{who(first)} has done nothing at {line_of(first)} for {seconds:.0f} s, though other ranks have ended"
        return "stuck_compute", living, text
    elif not job.waiters:
        when = "" if any(view.report.HasField("result") for view in living) else ", before any optimizer step"
        text += f"{when}, and {who(first)} is at {line_of(first)}"
    return "unexplained_stall", living, text


def _work_and_line(view: RankView) -> str:
    """Say what a rank is doing and where, to follow "is"."""
    if view.report.HasField("loader_worker"):
        return f"waiting for its DataLoader's worker {view.report.loader_worker}, which is at {line_of(view)}"
    return f"{work_of(view)} at {line_of(view)}"


def _stuck_transfer(job: ScriptView, view: RankView, op: pb.CommOp) -> Suspicion:
    ends = job.partners(view, op)
    seconds = min(min(end.report.phase_s, end.steady_s) if end.fresh else 0 for end in ends)
    nodes = list(dict.fromkeys(end.node for end in ends))
    link = f"on node {nodes[0]}"
    if len(nodes) > 1:
        *others, last = nodes
        link = f"between nodes {', '.join(others[:7])} and {last}"
    ranks = tuple(end.rank for end in ends)
    text = f"{name_ranks(sorted(ranks))} have entered {in_full(view, op)}, and nothing has moved {link} for "
    text += f"{seconds:.1f} s"
    links_down = [pair for pair, state in job.links.items() if state and not state.up]
    if links_down:
        node, unreached = min(links_down)
        text += f", while node {node} cannot reach node {unreached}"
    text += doubts_about(ends)
    allowance_s = deadlines.size_allowance_s(op.bytes, view.report) + deadlines.PER_MEMBER_S * len(ends)
    key = "startup_s" if op.connecting else "transfer_s"
    limit_s = job.timeouts.startup_s if op.connecting else job.timeouts.transfer_s + allowance_s
    quiet_s = min(end.quiet_s for end in ends)
    is_due = min(seconds, quiet_s) > deadlines.SLOW_SCRIPT_S
    is_overdue = min(seconds, view.report.script.waiting_s) > limit_s
    return Suspicion("stuck_transfer", [view], text, seconds, [key], is_due, is_overdue, ranks)


def _is_receiving(view: RankView) -> bool:
    return any(op.kind == pb.CommOp.RECEIVE for op in awaited(view))


def _is_training(view: RankView) -> bool:
    return view.report.HasField("result") and not view.report.script.has_left


def _patience_s(job: ScriptView, view: RankView) -> float:
    """When an alert about a rank's work is due. A wait of less than two steps may be the script's usual one."""
    report = view.report
    is_timed = report.result.commit.step > report.resumed_step + 1  # The first step's time includes the start-up.
    usual_s = min(2 * report.result.seconds, deadlines.SLOWEST_SCRIPT_S) if is_timed else 0.0
    return min(job.work_limit(view).seconds / 2, max(deadlines.SLOW_SCRIPT_S, usual_s))
