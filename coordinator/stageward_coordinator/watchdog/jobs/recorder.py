"""Keeps a job's record and alerts true to what happens to it."""

import logging
import time
import zlib
from collections.abc import Awaitable, Callable, Iterable, Sequence, Set

from stageward.topology import name_ranks
from stageward_coordinator.records import Alert, AlertKind, Incident, JobRecord, JobState, Quarantine, WaitingFor, now
from stageward_coordinator.watchdog.alerts.registry import Alerts
from stageward_coordinator.watchdog.deadlines import STOP_S
from stageward_coordinator.watchdog.diagnosis.explanations import doing, who
from stageward_coordinator.watchdog.diagnosis.job_view import JobView
from stageward_coordinator.watchdog.diagnosis.rank_view import RankView
from stageward_coordinator.watchdog.diagnosis.verdicts import skipped_steps
from stageward_coordinator.watchdog.jobs.commands import End
from stageward_coordinator.watchdog.jobs.first_steps import FirstSteps
from stageward_coordinator.watchdog.jobs.lost_steps import account_for
from stageward_coordinator.watchdog.jobs.placement import Placement
from stageward_coordinator.watchdog.jobs.stored import StoredJob
from stageward_proto import control_pb2 as pb
from stageward_proto.metrics import metrics_line, script_metrics_line
from stageward_proto.phases import Phase

log = logging.getLogger(__name__)

_MOST_WARNINGS = 50
_INCIDENTS_WITH_EVIDENCE = 100
_SAVE_EVERY_S = 5.0
_STORAGE_PROBLEMS: dict["pb.StorageProblem.Kind", tuple[AlertKind, str]] = {
    pb.StorageProblem.CHECKPOINT: (
        "checkpoint_failed",
        "Earlier checkpoints are intact. Training goes on, and it is tried again.",
    ),
    pb.StorageProblem.OUTPUT: ("output_failed", "Nothing is lost yet, and it is tried again."),
    pb.StorageProblem.SNAPSHOT: ("snapshot_failed", "Training goes on, and it is tried again."),
    pb.StorageProblem.COPY: ("copy_failed", "Until they can, the loss of this rank's node would cost more steps."),
    pb.StorageProblem.DAMAGE: ("checkpoint_damaged", ""),
}
_WAITS_FOR_CHECKPOINT = "It waits for its last checkpoint to be written."
_OUTLAST_THE_JOB = ("node_quarantined", "checkpoint_damaged")


class Recorder:
    """Writes what users see of one job. Each public method is named for the news that it records."""

    def __init__(self, stored: StoredJob, alerts: Alerts) -> None:
        self._stored, self._record, self._alerts = stored, stored.record, alerts
        self._saved_at, self._first_steps = time.monotonic(), FirstSteps()

    def status(self, state: JobState, reason: str = "", waiting_for: WaitingFor | None = None) -> None:
        record = self._record
        if (state, reason, waiting_for) == (record.state, record.reason, record.waiting_for):
            return
        if state != record.state:
            log.info("Job %s is %s.", record.id, state, extra={"job": record.id})
        record.state, record.reason, record.waiting_for = state, reason, waiting_for
        if state == "running":
            record.started_at = record.started_at or now()
        self._stored.save()

    def waiting(self, what: WaitingFor, reason: str) -> None:
        self.status(self._record.state, reason, what)

    def no_spare(self, attempt: int) -> None:
        if not any(alert.kind == "waiting_for_spare" for alert in self._alerts.firing(self._record.id)):
            self._fire(self._alert(f"spare-{attempt}", "waiting_for_spare", self._record.reason, None, None))

    def quarantine(self, node: str, quarantine: Quarantine) -> None:
        until = "it reaches the others again" if quarantine.unreachable else "it passes a check of its own"
        summary = f"Node {node} is quarantined, until {until} or someone clears it. {quarantine.reason}"
        self._fire(self._alert(f"quarantine-{len(self._record.incidents)}", "node_quarantined", summary, None, node))

    def placement(self, placement: Placement) -> None:
        if placement.unplaced():
            self._record.ranks = len(placement.ranks)
            return
        self._record.nodes = placement.node_names()
        self._resolve_others("waiting_for_spare", set())
        if sharing_gpus := placement.sharing_gpus():
            self.warning(
                f"Shared GPUs: {name_ranks(sharing_gpus)} each have another rank on their GPU, so they take turns on "
                "it. NCCL allows that only under NCCL_HOSTID, which turns off NVLink and shared memory for all their "
                "links, also to other GPUs. For speed, run no more ranks on a node than it has GPUs."
            )

    def end(self, ending: End) -> None:
        record, state, reason = self._record, ending.state, ending.reason
        record.ended_at = now()
        record.refused = ending.refused
        record.tokenised = None
        record.downloaded = None
        record.stopping = ""
        if ending.saving:
            record.step = max(record.step, ending.saving.finished_step, ending.saving.held_step)
            loss = account_for(record, ending.saving, self._stored.supervision.began_after or 0)
            record.steps_lost = loss.steps
            record.save_failed = loss.save_failed
            separator = "\n" if state == "failed" else " "
            reason = f"{reason}{separator}{loss.text}".strip()
        reason = f"{reason}\n{ending.evidence}".strip()
        self.status(state, reason)
        if state == "stopped" and record.save_failed:
            alert = self._alert("unsaved", "checkpoint_failed", reason, None, None)
            alert.severity = "critical"
            self._fire(alert)
        if state == "failed" and not any(incident.action == "fail" for incident in self._record.incidents[-1:]):
            alert = self._alert("failed", "job_failed", reason.partition("\n")[0], None, None)
            alert.severity = "critical"
            self._fire(alert)
        self._stored.save_history()
        for alert in self._alerts.firing(self._record.id):
            is_unsaved = alert.kind in ("checkpoint_failed", "output_failed") and state != "succeeded"
            if alert.severity == "warning" and not is_unsaved and alert.kind not in _OUTLAST_THE_JOB:
                self._alerts.resolve(alert)

    def stopping(self, job: JobView, *, is_saving: bool = False) -> None:
        self._record.stopping = _WAITS_FOR_CHECKPOINT if is_saving else _stop_waits_for(self._record, job)

    def steps(self, results: Iterable[pb.StepResult]) -> None:
        record, history = self._record, self._stored.history
        lines = []
        for result in results:
            if record.kind == "script":  # After a restart, its count may begin again.
                history.forget_from(result.commit.step)
            lines.append(script_metrics_line(result) if record.kind == "script" else metrics_line(result))
            history.add_step(lines[-1])
            record.eval_loss = result.eval_loss if result.HasField("eval_loss") else record.eval_loss
        recent = history.steps[-5:]
        typical = sorted(recent, key=lambda line: line["seconds"])[(len(recent) - 1) // 2]
        record.step, record.loss = recent[-1]["step"], recent[-1]["loss"]
        record.learning_rate = recent[-1].get("learning_rate")
        record.step_s, record.tokens_per_s = typical["seconds"], typical["tokens_per_s"]
        if record.plan:
            self._first_steps.add(record.plan, lines, is_last=record.step == record.steps)

    def incident(self, incident: Incident, *, joins: bool = False) -> None:
        record, index = self._record, len(self._record.incidents)
        log.warning("Job %s: %s", record.id, incident.explanation, extra={"job": record.id})
        if joins and (same := [earlier for earlier in self._being_recovered() if earlier.kind == incident.kind]):
            same[-1].ranks = [*same[-1].ranks, *incident.ranks]
            same[-1].outcome += f" Meanwhile: {incident.summary} {incident.outcome}"
            return
        record.incidents.append(incident)
        record.incident_count = len(record.incidents)
        if index >= _INCIDENTS_WITH_EVIDENCE:  # A month can bring thousands, and the record is stored whole.
            old = record.incidents[index - _INCIDENTS_WITH_EVIDENCE]
            old.stack, old.log_tail, old.waits, old.streams = "", [], [], []
        self._stored.save()
        alert = self._alert(f"incident-{index}", incident.kind, incident.summary, incident.rank, incident.node)
        alert.incident, alert.severity = index, "critical" if incident.action == "fail" else "warning"
        self._fire(alert)

    def lost_gpus(self, ranks: Sequence[int]) -> None:
        if pending := self._being_recovered():
            pending[-1].outcome += f" Replaced {name_ranks(ranks)} too, whose CUDA context did not survive the abort."

    def resumption(self, step: int, steps_lost: int, shrunk_to: str) -> None:
        record, supervision = self._record, self._stored.supervision
        if supervision.warm_up_s is None and record.started_at:
            supervision.warm_up_s = (now() - record.started_at).total_seconds()
        resized, record.shrunk_to = "", shrunk_to
        if shrunk_to != supervision.shrunk_to:
            supervision.shrunk_to, size = shrunk_to, shrunk_to or "all its ranks again"
            resized = (
                f"From step {step + 1} the job runs with {size}, on the same batches. Equal bits end there: it is now "
                "within the reference tolerance of an undisturbed job."
            )
        if pending := self._being_recovered():
            for incident in pending:
                incident.resumed_at = now()
            if record.kind == "script" and not step:
                pending[-1].outcome += " The script is running again, from its own checkpoint if it has one."
            else:
                pending[0].steps_lost, pending[0].redone_s = steps_lost, steps_lost * (record.step_s or 0)
                pending[-1].outcome += f" {_going_on(step, record.steps, steps_lost)} {resized}".rstrip()
        elif resized:
            self.warning(resized)
        record.step = max(record.step, step)
        for alert in self._alerts.firing(record.id):
            if alert.incident is not None and alert.kind != "straggler":
                self._alerts.resolve(alert)
        self.status("running")
        self._stored.save()

    def reports(self, job: JobView) -> None:
        """Record what ranks report under any order: warnings, troubles with storage, and how much there is to do."""
        self._record.tokenised = _share_done(job, Phase.TOKENISING)
        self._record.downloaded = _share_done(job, Phase.DOWNLOADING)
        self._record.steps = job.ranks[0].report.last_step or self._record.steps
        if job.ranks[0].report.HasField("checkpoints"):
            self._record.checkpoints = list(job.ranks[0].report.checkpoints.steps)
        if self._stored.supervision.began_after is None and job.ranks[0].has_resumed:
            self._stored.supervision.began_after = job.ranks[0].report.resumed_step
        troubled: dict[pb.StorageProblem.Kind, tuple[RankView, str]] = {}
        for view in job.unusual:
            for warning in view.report.warnings:
                self.warning(warning)
            if view.state.new_fork_server:
                self.warning(f"The fork server of node {view.node} had stopped answering, and was replaced.")
            for trouble in view.report.storage_problems:
                troubled.setdefault(trouble.kind, (view, trouble.text))
        firing = {alert.kind for alert in self._alerts.firing(self._record.id)}
        for trouble_kind, (kind, advice) in _STORAGE_PROBLEMS.items():
            if trouble_kind not in troubled:
                if kind in firing and kind not in _OUTLAST_THE_JOB and job.has_resumed:
                    self._resolve_others(kind, set())
            elif kind not in firing or kind in _OUTLAST_THE_JOB:
                view, text = troubled[trouble_kind]
                subject = f"{zlib.crc32(text.encode()):08x}" if kind in _OUTLAST_THE_JOB else self._record.alerts
                summary = f"{text.splitlines()[0].removesuffix('.')}. {advice}".strip()
                self._fire(self._alert(f"{kind}-{subject}", kind, summary, view.rank, view.node))

    def training(self, job: JobView, new_stragglers: Iterable[Incident], stragglers: Set[int]) -> None:
        """Record what training ranks report besides their steps: slowness, and incidents that need no remedy."""
        for incident in new_stragglers:
            if not any((old.kind, old.rank) == (incident.kind, incident.rank) for old in self._record.incidents):
                incident.log_tail = self._stored.history.tail(incident.rank or 0)
                self.incident(incident)
        self._resolve_others("straggler", stragglers)
        for incident in (*skipped_steps(job), *job.noted_incidents()):
            key = incident.kind, incident.step, incident.action
            if not any((old.kind, old.step, old.action) == key for old in self._record.incidents):
                self.incident(incident)
        if time.monotonic() - self._saved_at > _SAVE_EVERY_S:
            self._saved_at = time.monotonic()
            self._stored.save()
            self._stored.save_history()

    async def slow_work(
        self, attempt: int, slow: Iterable[Incident], read_stack: Callable[[int], Awaitable[str]]
    ) -> None:
        alerts = []
        for work in slow:
            subject = f"slow-{attempt}-{work.step}-{work.rank}"
            # One step may be slow in several ways, and all that precedes a script's first counts as step 0.
            if work.kind != "stuck_compute":
                subject += f"-{work.kind}"
            subject += "".join(f"-line-{place.line}" for place in work.places)
            alerts.append(self._alert(subject, "slow_compute", work.summary, work.rank, work.node))
            alerts[-1].stack = work.stack
        for alert in alerts:
            if alert.id not in self._alerts.all and alert.rank is not None:
                alert.stack = alert.stack or await read_stack(alert.rank)
                self._fire(alert)
        self._resolve_others("slow_compute", {alert.rank for alert in alerts})

    def warning(self, text: str) -> None:
        warnings = self._record.warnings
        if text not in warnings and len(warnings) < _MOST_WARNINGS:
            warnings.append(text)

    def _being_recovered(self) -> list[Incident]:
        return [i for i in self._record.incidents if i.action in ("reroute", "restart") and i.resumed_at is None]

    def _fire(self, alert: Alert) -> None:
        self._record.alerts += alert.id not in self._alerts.all
        self._alerts.fire(alert)

    def _resolve_others(self, kind: AlertKind, ranks: Set[int | None]) -> None:
        """Resolve the alerts of this kind, except for those about `ranks`."""
        for alert in self._alerts.firing(self._record.id):
            if alert.kind == kind and alert.rank not in ranks:
                self._alerts.resolve(alert)

    def _alert(self, subject: str, kind: AlertKind, summary: str, rank: int | None, node: str | None) -> Alert:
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


def _share_done(job: JobView, phase: Phase) -> float | None:
    return min((view.report.share_done for view in job.unusual if view.report.phase == phase), default=None)


def _stop_waits_for(record: JobRecord, job: JobView) -> str:
    if record.kind == "script":
        return "It waits for its ranks to exit on SIGTERM. They are killed after script.shutdown_s."
    if any(view.phase in (Phase.SAVING, Phase.EXPORTING) for view in job.ranks):
        return _WAITS_FOR_CHECKPOINT
    stalled = f"After {STOP_S:g} s it breaks off, and saves the last finished step."
    if record.state != "running" or not job.ranks:
        return f"It waits for its ranks to recover. {stalled}"
    slowest = max(job.ranks, key=lambda view: view.working_s or 0)
    return f"It waits for step {record.step + 1} to end, in which {who(slowest)} is {doing(job, slowest)}. {stalled}"


def _going_on(step: int, last_step: int, steps_lost: int) -> str:
    going_on = "Went on to save the model." if step == last_step else f"Went on from step {step + 1}."
    cost = {0: "No step was lost.", 1: "One finished step is done again."}
    return f"{going_on} {cost.get(steps_lost, f'{steps_lost} finished steps are done again.')}"
