"""The diagnosis of a script: its rules, from the surest evidence to the weakest, and what is told of the rest.

A script is ended on proof, at the time-out of its own process group, or at a limit that its user has set.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from stageward.spec.script_job import ScriptTimeouts
from stageward_coordinator.records import Incident, IncidentKind, ScriptPlace
from stageward_coordinator.script.endings import causes_of_follow_on_errors, first_causes
from stageward_coordinator.script.explanations import add_stacks, in_step, incident_about, with_whereabouts
from stageward_coordinator.script.hangs import hopeless_waits
from stageward_coordinator.script.mismatches import mismatches
from stageward_coordinator.script.suspicions import RULES, Suspicion
from stageward_coordinator.script.time_outs import overdue_waits, vanished_nodes
from stageward_coordinator.script.view import AgentsView, ScriptView, has_failed
from stageward_coordinator.watchdog.diagnosis.rank_view import RankView
from stageward_coordinator.watchdog.diagnosis.stalls import unexplained_stall
from stageward_coordinator.watchdog.diagnosis.verdicts import Diagnosis, faults_of_nodes
from stageward_proto import control_pb2 as pb

_ALERT_TITLES: dict[IncidentKind, str] = {
    "node_lost": "Silent node",
    "rank_frozen": "Suspended rank",
    "stuck_compute": "Slow work",
    "stuck_transfer": "Slow transfer",
    "unexplained_stall": "Standstill",
}
_WATCH_ONLY = "Nothing is done, because of --watch-only (script.watch_only)."


class WatchOnlyView(ScriptView):
    """A script that is never ended for a hang. No limit holds, and a hang that is proved is only recorded."""

    watch_only = True

    def __init__(self, ranks: Sequence[RankView], given: ScriptTimeouts) -> None:
        super().__init__(ranks, ScriptTimeouts())

    def noted_incidents(self) -> Iterator[Incident]:
        if self.is_told_to_stop or any(map(has_failed, self.ranks)):
            return
        for incident in islice(_proved_hangs(self), 1):
            with_whereabouts(self, incident, incident.waits)
            involved = list(incident.ranks)
            for wait in incident.waits:
                involved += [wait.rank, wait.on_rank]
            incident.node_of_rank = {rank: self.ranks[rank].node for rank in involved}
            incident.outcome = _WATCH_ONLY
            yield incident


def diagnose_script(job: ScriptView) -> Diagnosis | None:
    if job.ranks[0].order[1] != pb.Order.TRAIN:
        return _between_attempts(job)
    verdicts = chain(faults_of_nodes(job), vanished_nodes(job)) if job.is_told_to_stop else _verdicts(job)
    diagnosis = next(verdicts, None)
    if diagnosis:
        with_whereabouts(job, diagnosis.incident, diagnosis.incident.waits)
    return diagnosis


def slow_script(job: ScriptView) -> Iterator[Incident]:
    """Yield the alerts of the first rule that has any. The later rules would only tell of their effects."""
    if job.is_told_to_stop or job.ranks[0].order[1] != pb.Order.TRAIN or any(job.noted_incidents()):
        return
    for rule in RULES:
        due = [suspicion for suspicion in rule(job) if suspicion.is_due]
        if due:
            yield from (_alert(job, suspicion) for suspicion in due)
            return


def _between_attempts(job: ScriptView) -> Diagnosis | None:
    agents = AgentsView(job)
    diagnosis = next(faults_of_nodes(agents), None)
    if diagnosis:
        return diagnosis
    stall = unexplained_stall(agents)
    return Diagnosis(stall) if stall else None


def _verdicts(job: ScriptView) -> Iterator[Diagnosis]:
    has_crashed = any(map(has_failed, job.ranks))
    yield from first_causes(job)
    if has_crashed or not job.watch_only:
        yield from map(Diagnosis, mismatches(job))
    yield from faults_of_nodes(job)
    yield from vanished_nodes(job)
    yield from causes_of_follow_on_errors(job)
    if has_crashed or job.watch_only:
        return
    if job.hears_all_nodes:
        yield from map(Diagnosis, hopeless_waits(job))
        for rule in RULES:
            yield from (_past_limit(job, suspicion) for suspicion in rule(job) if suspicion.is_overdue)
    yield from overdue_waits(job)


def _proved_hangs(job: ScriptView) -> Iterator[Incident]:
    yield from mismatches(job)
    if job.hears_all_nodes:
        yield from hopeless_waits(job)


def _past_limit(job: ScriptView, suspicion: Suspicion) -> Diagnosis:
    kind = suspicion.kind
    views = suspicion.views
    limit = job.longest_limit(suspicion.keys)
    title = kind.replace("_", " ").capitalize()
    text = f"{title}{in_step(views[0])}: {suspicion.text}, past {limit.source} ({limit.seconds:.4g} s)."
    incident = incident_about(kind, views, text, suspicion.seconds, blames=kind != "unexplained_stall")
    return Diagnosis(incident, ends=suspicion.ends)


def _alert(job: ScriptView, suspicion: Suspicion) -> Incident:
    first = suspicion.views[0]
    text = f"{_ALERT_TITLES[suspicion.kind]}{in_step(first)}: {suspicion.text}. {_what_follows(job, suspicion)}"
    incident = incident_about(suspicion.kind, [first], text, suspicion.seconds)
    if suspicion.kind == "stuck_compute" and job.waiters:
        # Where the others wait tells one slow piece of work from the next.
        waiter = job.waiters[0]
        place = waiter.report.script.place
        incident.places = [ScriptPlace(file=place.file, line=place.line, ranks=[waiter.rank])]
    add_stacks(job, incident, dict.fromkeys([first, *job.ranks]))
    if not first.node_is_heard:  # Or else its agent would be asked for one.
        incident.stack = incident.stack or "No stack: the node is silent."
    return incident


def _what_follows(job: ScriptView, suspicion: Suspicion) -> str:
    if job.watch_only:
        return _WATCH_ONLY
    limit = job.longest_limit(suspicion.keys)
    if limit.seconds < math.inf:
        return f"It counts as stuck at {limit.seconds:.4g} s ({limit.source})."
    unset = (key for key in suspicion.keys if getattr(job.timeouts, key) == math.inf)
    flags = " ".join(f"--set timeouts.{key}=SECONDS" for key in unset)
    timeouts_s = [view.report.script.timeout_s for view in job.waiters if view.report.script.timeout_s]
    until = f" before the time-out of its process group ({min(timeouts_s):g} s)" if timeouts_s else ""
    return f"The script is not ended for that{until}. To set a limit, give {flags}."
