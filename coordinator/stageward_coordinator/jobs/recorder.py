"""Keeps a job's record and alerts true to what happens to it."""

import logging
import zlib
from collections.abc import Awaitable, Callable, Iterable, Sequence, Set

from stageward.topology import name_ranks
from stageward_coordinator.alerts.registry import Alerts
from stageward_coordinator.diagnosis.job_view import JobView
from stageward_coordinator.jobs.stored import StoredJob
from stageward_coordinator.records import Alert, Incident, JobState, now
from stageward_proto import control_pb2 as pb
from stageward_proto.conversions import metrics_line

log = logging.getLogger(__name__)

_LOG_TAIL_LINES = 30
_MOST_WARNINGS = 50


class Recorder:
    def __init__(self, stored: StoredJob, alerts: Alerts) -> None:
        self._stored, self._record, self._alerts = stored, stored.record, alerts

    def state(self, state: JobState, reason: str = "") -> None:
        record = self._record
        if (state, reason) == (record.state, record.reason):
            return
        if state != record.state:
            log.info("Job %s is %s.", record.id, state, extra={"job": record.id})
        record.state, record.reason = state, reason
        if state == "running":
            record.started_at = record.started_at or now()
        if record.ended:
            record.ended_at = now()
            self._stored.save_history()
            for alert in self._alerts.firing(record.id):
                if alert.severity == "warning" and (alert.kind != "checkpoint_failed" or state == "succeeded"):
                    self._alerts.resolve(alert)
        self._stored.save()

    def steps(self, results: Iterable[pb.StepResult]) -> None:
        record, history = self._record, self._stored.history
        for result in results:
            history.add_step(metrics_line(result))
        recent = history.steps[-5:]
        typical = sorted(recent, key=lambda line: line["seconds"])[(len(recent) - 1) // 2]
        record.step, record.loss = recent[-1]["step"], recent[-1]["loss"]
        record.step_s, record.tokens_per_s = typical["seconds"], typical["tokens_per_s"]

    def incident(self, incident: Incident) -> Alert:
        record = self._record
        record.incidents.append(incident)
        if incident.rank is not None:
            incident.log_tail = self._stored.history.tail(incident.rank, _LOG_TAIL_LINES)
        log.warning("Job %s: %s", record.id, incident.explanation, extra={"job": record.id})
        self._stored.save()
        index = len(record.incidents) - 1
        alert = self._alert(f"incident-{index}", incident)
        alert.incident = index
        alert.severity = "critical" if incident.action == "fail" else "warning"
        self._fire(alert)
        return alert

    def resumed(self, step: int, highest_step: int) -> None:
        """Training goes on after `step`, which ends every incident that was being recovered from."""
        record = self._record
        pending = self._being_recovered()
        for incident in pending:
            incident.resumed_at = now()
        if pending:
            lost = pending[0].steps_lost = max(0, highest_step - step)
            outcome = {0: "No step was lost.", 1: "One finished step is done again."}
            going_on = f"Went on from step {step + 1}." if step < record.steps else "Went on to save the model."
            pending[-1].explanation += f" {going_on} {outcome.get(lost, f'{lost} finished steps are done again.')}"
        record.step = max(record.step, step)
        for alert in self._alerts.firing(record.id):
            if alert.incident is not None and alert.kind != "straggler":
                self._alerts.resolve(alert)
        self.state("running")
        self._stored.save()

    async def slow_work(
        self, attempt: int, slow: Iterable[Incident], read_stack: Callable[[int], Awaitable[str]]
    ) -> None:
        alerts = [self._alert(f"slow-{attempt}-{work.step}-{work.rank}", work) for work in slow]
        for alert in alerts:
            if alert.id not in self._alerts.all and alert.rank is not None:
                alert.kind, alert.stack = "slow_compute", await read_stack(alert.rank)
                self._fire(alert)
        self._resolve_others("slow_compute", {alert.rank for alert in alerts})

    def stragglers(self, ranks: set[int]) -> None:
        self._resolve_others("straggler", ranks)

    def findings(self, scene: JobView) -> None:
        """Warnings about the workload, and checkpoints that could not be written."""
        for warning in (warning for view in scene.ranks for warning in view.report.warnings):
            self._warn(warning)
        failing = [view for view in scene.ranks if view.report.save_error]
        if failing and not any(alert.kind == "checkpoint_failed" for alert in self._alerts.firing(self._record.id)):
            view = failing[0]
            text = f"{view.report.save_error}. Earlier checkpoints are intact, and training goes on."
            subject = f"save-{zlib.crc32(text.encode()):08x}"
            alert = self._alert(
                subject, Incident(kind="stuck_compute", rank=view.rank, node=view.node, explanation=text)
            )
            self._fire(alert.model_copy(update={"kind": "checkpoint_failed"}))
        elif not failing:
            self._resolve_others("checkpoint_failed", set())

    def sharing_gpus(self, ranks: Sequence[int]) -> None:
        if ranks:
            self._warn(
                f"Shared GPUs: {name_ranks(ranks)} each have another rank on their GPU, so they take turns on it. NCCL "
                "allows that only under NCCL_HOSTID, which turns off NVLink and shared memory for all their links, "
                "also to other GPUs. For speed, run no more ranks on a node than it has GPUs."
            )

    def forecast_failed(self, step: int, rank: int, cause: str) -> None:
        self._warn(
            f"A message's shape changed in step {step}, and rank {rank} could not simply run that step again: {cause}. "
            "The job went back to its last snapshot, and from there on tells each receiver its shapes."
        )

    def spoilt_gpus(self, ranks: Sequence[int]) -> None:
        """These are replaced in the recovery that is under way."""
        if pending := self._being_recovered():
            pending[
                -1
            ].explanation += f" Replaced {name_ranks(ranks)} too, whose CUDA context did not survive the abort."

    def _being_recovered(self) -> list[Incident]:
        return [i for i in self._record.incidents if i.action in ("reroute", "restart") and i.resumed_at is None]

    def _warn(self, warning: str) -> None:
        warnings = self._record.warnings
        if warning not in warnings and len(warnings) < _MOST_WARNINGS:
            warnings.append(warning)

    def _fire(self, alert: Alert) -> None:
        self._record.alerts += alert.id not in self._alerts.all
        self._alerts.fire(alert)

    def _resolve_others(self, kind: str, ranks: Set[int | None]) -> None:
        for alert in self._alerts.firing(self._record.id):
            if alert.kind == kind and alert.rank not in ranks:
                self._alerts.resolve(alert)

    def _alert(self, subject: str, about: Incident) -> Alert:
        return Alert(
            id=f"{self._record.id}-{subject}",
            job=self._record.id,
            job_name=self._record.name,
            kind=about.kind,
            severity="warning",
            summary=about.explanation.partition("\n")[0],
            rank=about.rank,
            node=about.node,
        )
