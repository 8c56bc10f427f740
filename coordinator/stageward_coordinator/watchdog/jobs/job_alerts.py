"""Raises and resolves the alerts about one job."""

import zlib
from collections.abc import Awaitable, Callable, Iterable, Set

from stageward_coordinator.records import Alert, AlertKind, Incident, JobRecord, Quarantine
from stageward_coordinator.watchdog.alerts.registry import Alerts
from stageward_coordinator.watchdog.diagnosis.job_view import JobView
from stageward_coordinator.watchdog.diagnosis.rank_view import RankView
from stageward_coordinator.watchdog.jobs.stacks import StackEvidence
from stageward_proto import control_pb2 as pb

_STORAGE_ALERTS: dict["pb.StorageProblem.Kind", tuple[AlertKind, str]] = {
    pb.StorageProblem.CHECKPOINT: (
        "checkpoint_failed",
        "No earlier checkpoint was touched. Training goes on, and it is tried again.",
    ),
    pb.StorageProblem.OUTPUT: ("output_failed", "Nothing is lost yet, and it is tried again."),
    pb.StorageProblem.SNAPSHOT: ("snapshot_failed", "Training goes on, and it is tried again."),
    pb.StorageProblem.COPY: ("copy_failed", "Until they can, the loss of this rank's node would cost more steps."),
    pb.StorageProblem.MEMORY: ("low_memory", "Training goes on. Give the job more memory, or checkpoint more often."),
    pb.StorageProblem.DAMAGE: ("checkpoint_damaged", ""),
}
"""The alert for each problem with storage, and the advice that ends it."""
_OUTLAST_THE_JOB = ("node_quarantined", "checkpoint_damaged")
_FAILED_WRITES = ("checkpoint_failed", "output_failed")
_NOT_TRIED_AGAIN = "The job has ended since, so it is not tried again."


class JobAlerts:
    """Keeps one job's alerts true to what happens to it. Most methods are named for the news that they are given."""

    def __init__(self, record: JobRecord, alerts: Alerts) -> None:
        self._record = record
        self._alerts = alerts

    def no_spare(self, attempt: int) -> None:
        if not any(alert.kind == "waiting_for_spare" for alert in self._firing()):
            self._fire(self._alert(f"spare-{attempt}", "waiting_for_spare", self._record.reason))

    def quarantine(self, node: str, quarantine: Quarantine) -> None:
        summary = f"Node {node} is quarantined, until {quarantine.until}. {quarantine.reason}"
        subject = f"quarantine-{len(self._record.incidents)}-{node}"
        self._fire(self._alert(subject, "node_quarantined", summary, node=node))

    def incident(self, incident: Incident, index: int) -> None:
        alert = self._alert(f"incident-{index}", incident.kind, incident.summary, incident.rank, incident.node)
        alert.incident = index
        if incident.action == "fail":
            alert.severity = "critical"
        self._fire(alert)
        if incident.kind == "loss_spike" or incident.resumed_at:  # It is over by the time that it is known.
            self._alerts.resolve(alert)

    def resumption(self) -> None:
        for alert in self._firing():
            if alert.incident is not None and alert.kind != "straggler":
                self._alerts.resolve(alert)

    def end(self) -> None:
        """Raise an alert for a bad ending, and resolve the warnings that ended with the job."""
        record = self._record
        if record.state == "stopped" and record.save_failed:
            self._fire_critical("unsaved", "checkpoint_failed", record.reason)
        has_failed_of_incident = bool(record.incidents) and record.incidents[-1].action == "fail"
        if record.state == "failed" and not has_failed_of_incident:
            self._fire_critical("failed", "job_failed", record.reason.partition("\n")[0])
        if record.stopped_unasked:
            self._fire_critical("stopped", "job_stopped", f"{record.reason} {_how_to_go_on(record)}")
        self.settle_warnings()

    def settle_warnings(self) -> None:
        """Resolve those of a job that has ended. One about a write that was never made good stays for a person."""
        record = self._record
        for alert in self._firing():
            if alert.severity == "critical" or alert.outlasts_job or alert.kind in _OUTLAST_THE_JOB:
                continue
            if alert.kind not in _FAILED_WRITES or record.state == "succeeded":
                self._alerts.resolve(alert)
                continue
            advice = dict(_STORAGE_ALERTS.values())[alert.kind]
            alert.summary = alert.summary.removesuffix(advice) + _NOT_TRIED_AGAIN
            alert.outlasts_job = True
            self._alerts.save(alert)
            is_told_by_another = alert.kind == "checkpoint_failed" and record.state == "stopped" and record.save_failed
            if is_told_by_another or alert.acknowledged_at:
                self._alerts.resolve(alert)

    def storage_problems(self, job: JobView) -> None:
        """Keep one alert firing for each kind of problem that any rank reports, and one for each damaged checkpoint."""
        first_reports: dict[pb.StorageProblem.Kind, tuple[RankView, str]] = {}
        for view in job.unusual:
            for problem in view.report.storage_problems:
                first_reports.setdefault(problem.kind, (view, problem.text))
        firing = {alert.kind for alert in self._firing()}
        for problem_kind, (kind, advice) in _STORAGE_ALERTS.items():
            is_lasting = kind in _OUTLAST_THE_JOB
            if problem_kind not in first_reports:
                if kind in firing and not is_lasting and job.has_resumed:
                    self.resolve(kind)
            elif kind not in firing or is_lasting:
                view, text = first_reports[problem_kind]
                subject = f"{zlib.crc32(text.encode()):08x}" if is_lasting else self._record.alerts
                summary = f"{text.splitlines()[0].removesuffix('.')}. {advice}".strip()
                self._fire(self._alert(f"{kind}-{subject}", kind, summary, view.rank, view.node))

    async def slow_work(
        self, attempt: int, slow: Iterable[Incident], read_stack: Callable[[int], Awaitable[StackEvidence]]
    ) -> None:
        """Raise an alert, with a stack, for each new piece of slow work. Resolve those of the other ranks."""
        slow_ranks = set()
        for work in slow:
            slow_ranks.add(work.rank)
            alert = self._alert(_slow_subject(attempt, work), "slow_compute", work.summary, work.rank, work.node)
            if alert.id in self._alerts.all:
                self._alerts.all[alert.id].summary = work.summary  # Its time has grown, which is not worth a write.
            elif work.rank is not None:
                stacks = StackEvidence(work.stack, work.stacks) if work.stack else await read_stack(work.rank)
                alert.stack = stacks.text
                alert.stacks = stacks.groups
                self._fire(alert)
        self.resolve("slow_compute", except_ranks=slow_ranks)

    def resolve(self, kind: AlertKind, except_ranks: Set[int | None] = frozenset()) -> None:
        for alert in self._firing():
            if alert.kind == kind and alert.rank not in except_ranks:
                self._alerts.resolve(alert)

    def _firing(self) -> list[Alert]:
        return self._alerts.firing(self._record.id)

    def _fire(self, alert: Alert) -> None:
        if alert.id not in self._alerts.all:
            self._record.alerts += 1
        self._alerts.fire(alert)

    def _fire_critical(self, subject: str, kind: AlertKind, summary: str) -> None:
        alert = self._alert(subject, kind, summary)
        alert.severity = "critical"
        self._fire(alert)

    def _alert(
        self, subject: str, kind: AlertKind, summary: str, rank: int | None = None, node: str | None = None
    ) -> Alert:
        """Make an alert. The `subject` goes into its id, so each subject fires only once."""
        return Alert(
            id=f"{self._record.id}-{subject}",
            job=self._record.id,
            job_name=self._record.name,
            kind=kind,
            severity="warning",
            summary=summary,
            rank=rank,
            node=node,
        )


def _how_to_go_on(record: JobRecord) -> str:
    if record.checkpoints:
        return f"To go on, submit it again with 'resume: true' and 'output: {record.output}'."
    return "To go on, submit it again."


def _slow_subject(attempt: int, work: Incident) -> str:
    # One step may be slow in several ways and places, and all that precedes the first counts as step 0.
    subject = f"slow-{attempt}-{work.step}-{work.rank}"
    if work.kind != "stuck_compute":
        subject += f"-{work.kind}"
    if work.kind == "unexplained_stall":
        subject += f"-{zlib.crc32(work.stack.encode()):08x}"
    for place in work.places:
        subject += f"-line-{place.line}"
    return subject
