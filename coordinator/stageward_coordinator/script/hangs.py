"""The rules for a script whose ranks are all alive, and some of which wait."""

from collections.abc import Iterator

from stageward.cycles import first_cycle
from stageward.topology import name_ranks
from stageward_coordinator import deadlines
from stageward_coordinator.diagnosis.explanations import who
from stageward_coordinator.diagnosis.rank_view import RankView
from stageward_coordinator.records import Incident
from stageward_coordinator.script.endings import rank_left
from stageward_coordinator.script.explanations import in_full, in_step, incident_about, line_of, work_of
from stageward_coordinator.script.view import ScriptView, at_work_s, awaited, has_ended, is_gone, needs_all
from stageward_proto import control_pb2 as pb


def hopeless_waits(job: ScriptView) -> Iterator[Incident]:
    """Waits that are proved never to end, because they lead to a rank that has left or round a cycle."""
    stuck = _stuck_ranks(job)
    for view in stuck.values():
        for op in awaited(view):
            gone = [each for each in job.absentees(view, op) if is_gone(each, op)]
            if gone and view.quiet_s > deadlines.SCRIPT_WAIT_S:
                yield rank_left(gone, view, op, view.report.script.waiting_s)

    def obstacle(view: RankView) -> RankView | None:
        return next((each for each in job.absentees(view, awaited(view)[0]) if each.rank in stuck), None)

    if cycle := first_cycle(stuck.values(), obstacle):
        kinds = {awaited(view)[0].kind for view in cycle}
        habits = {pb.CommOp.SEND: "each send before they receive", pb.CommOp.RECEIVE: "each receive before they send"}
        cause = habits.get(kinds.pop(), "") if len(kinds) == 1 else ""
        ranks = sorted(view.rank for view in cycle)
        order = f", in the cycle {' -> '.join(str(view.rank) for view in [*cycle, cycle[0]])}" * (2 < len(cycle) <= 8)
        text = f"Deadlock{in_step(cycle[0])}: {name_ranks(ranks)} {cause or 'wait for each other'}{order}."
        stalled_s = min(view.report.script.waiting_s for view in cycle)
        incident = incident_about("deadlock", cycle, text, stalled_s, blames=False)
        incident.waits = [job.wait(a, awaited(a)[0], b) for a, b in zip(cycle, [*cycle[1:], cycle[0]], strict=True)]
        yield incident


def _stuck_ranks(job: ScriptView) -> dict[int, RankView]:
    """Begin with all that wait, and drop each that a rank outside them could still release."""
    stuck = {view.rank: view for view in job.waiters if awaited(view) and not view.report.script.may_act}

    def is_hopeless(view: RankView, op: pb.CommOp) -> bool:
        absent = job.absentees(view, op)
        never_come = (each.rank in stuck or is_gone(each, op) for each in absent)
        return bool(absent) and (any(never_come) if needs_all(op) else all(never_come))

    while free := [rank for rank, view in stuck.items() if not all(is_hopeless(view, op) for op in awaited(view))]:
        for rank in free:
            del stuck[rank]
    return stuck


def latecomers(job: ScriptView) -> list[tuple[float, RankView]]:
    """The ranks that are at their own work while others wait for them, each with how long both have lasted.

    Those that are known not to have come are first. Of one that is silent, that may only be a guess.
    """
    longest: dict[tuple[object, ...], tuple[RankView, pb.CommOp]] = {}
    for view in sorted(job.waiters, key=lambda view: view.report.script.waiting_s):
        for op in awaited(view):
            longest[op.group, op.number, op.kind and view.rank] = view, op
    waited_s = {
        late: view.report.script.waiting_s
        for view, op in sorted(longest.values(), key=lambda wait: wait[0].report.script.waiting_s)
        for late in job.absentees(view, op)
    }
    found = [(min(seconds, at_work_s(late)), late) for late, seconds in waited_s.items() if at_work_s(late)]
    return sorted(found, key=lambda each: (not each[1].report.script.detailed, -round(each[0]), each[1].rank))


def overdue_ranks(job: ScriptView) -> Iterator[Incident]:
    overdue = [(seconds, view) for seconds, view in latecomers(job) if seconds > job.work_limit(view).seconds]
    if overdue:
        (seconds, view), limit = overdue[0], job.work_limit(overdue[0][1])
        text = (
            f"Stuck compute{in_step(view)}: {who(view)} is {work_of(view)} at {line_of(view)}, and has kept others "
            f"waiting for {seconds:.1f} s, past {limit.source} ({limit.seconds:.4g} s)."
        )
        yield incident_about("stuck_compute", [view for _, view in overdue], text, seconds)
    for view in job.ranks:  # Such a rank is stuck even if nobody waits for it.
        if view.current and (seconds := view.report.script.blocked_s) > (limit := job.work_limit(view)).seconds:
            text = (
                f"Stuck compute{in_step(view)}: {who(view)} has been blocked in native code at {line_of(view)} for "
                f"{seconds:.1f} s, past {limit.source} ({limit.seconds:.4g} s)."
            )
            yield incident_about("stuck_compute", [view], text, seconds)


def stuck_transfers(job: ScriptView) -> Iterator[tuple[Incident, tuple[int, ...]]]:
    """Ops that all their ranks have entered. Each comes with those ranks, for the review of their links."""
    judged: set[tuple[str, int]] = set()
    for view in sorted(job.waiters, key=lambda view: not any(op.kind == pb.CommOp.RECEIVE for op in awaited(view))):
        ops = awaited(view)
        if not ops or view.report.script.waiting_s < job.timeouts.transfer_s or view.report.script.may_act:
            continue
        if (key := ((op := ops[0]).group, op.number)) in judged or any(job.absentees(view, each) for each in ops):
            continue
        judged.update([key] * (op.kind == pb.CommOp.COLLECTIVE))
        ends = job.partners(view, op)
        stalled_s = min(min(end.report.phase_s, end.steady_s) if end.fresh else 0 for end in ends)
        limit_s = job.timeouts.transfer_s + deadlines.size_allowance_s(op.bytes, view.report)
        if stalled_s > (job.timeouts.startup_s if op.connecting else limit_s + deadlines.PER_MEMBER_S * len(ends)):
            nodes = list(dict.fromkeys(end.node for end in ends))
            link = f"between nodes {', '.join(nodes[:-1][:7])} and {nodes[-1]}" if nodes[1:] else f"on node {nodes[0]}"
            text = (
                f"Stuck transfer{in_step(view)}: {name_ranks(sorted(end.rank for end in ends))} have entered "
                f"{in_full(view, op)}, and nothing has moved {link} for {stalled_s:.1f} s."
            )
            yield incident_about("stuck_transfer", [view], text, stalled_s), tuple(end.rank for end in ends)


def standstill_s(job: ScriptView) -> float:
    """For how long every rank has been waiting or has stood on one line, with nobody late. Nothing is proved by it."""
    living = [view for view in job.ranks if not has_ended(view)]
    if not (living and all(view.fresh and view.report.script.detailed for view in living)) or latecomers(job):
        return 0.0
    # With nobody waiting, this may be a script that has yet to train or has finished, and does something else.
    if not job.waiters and (len(living) < len(job.ranks) or not all(map(_is_training, living))):
        return 0.0
    return min(min(view.report.script.motionless_s, view.quiet_s) for view in living)


def _is_training(view: RankView) -> bool:
    return view.report.HasField("result") and not view.report.script.has_left


def unexplained_stalls(job: ScriptView) -> Iterator[Incident]:
    if (stalled_s := standstill_s(job)) and stalled_s > max(job.work_limit(view).seconds for view in job.ranks):
        text = f"Unexplained stall{in_step(job.ranks[0])}: {describe_standstill(job, stalled_s)}"
        yield incident_about("unexplained_stall", job.ranks, text, stalled_s, blames=False)


def describe_standstill(job: ScriptView, stalled_s: float) -> str:
    text = f"no rank has moved for {stalled_s:.0f} s."
    if free := [view.rank for view in job.waiters if view.report.script.may_act]:
        return f"{text} That proves no deadlock, as another thread or a time-out could yet release {name_ranks(free)}."
    return text
