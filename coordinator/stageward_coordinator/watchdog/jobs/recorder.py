"""Keeps a job's record true to what happens to it."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence

from stageward.topology import name_ranks
from stageward_coordinator.records import Incident, JobState, WaitingFor, now
from stageward_coordinator.watchdog.alerts.registry import Alerts
from stageward_coordinator.watchdog.diagnosis.job_view import JobView
from stageward_coordinator.watchdog.diagnosis.verdicts import skipped_steps
from stageward_coordinator.watchdog.jobs.commands import End, LastSave
from stageward_coordinator.watchdog.jobs.job_alerts import JobAlerts
from stageward_coordinator.watchdog.jobs.kind import ChangesSize
from stageward_coordinator.watchdog.jobs.lost_steps import LostSteps, ResumptionNote, account_for
from stageward_coordinator.watchdog.jobs.placement import Placement
from stageward_coordinator.watchdog.jobs.stored import StoredJob
from stageward_proto import control_pb2 as pb
from stageward_proto.phases import Phase

log = logging.getLogger(__name__)

WAITS_FOR_CHECKPOINT = "It waits for its last checkpoint to be written."

_MOST_WARNINGS = 50
_INCIDENTS_WITH_EVIDENCE = 100
_SAVE_EVERY_S = 5.0
_RECENT_STEPS = 5
"""The record shows the speed of the median of this many steps."""


class Recorder:
    """Writes what users see of one job. Each public method is named for the news that it records."""

    def __init__(self, stored: StoredJob, alerts: Alerts) -> None:
        self._stored = stored
        self._record = stored.record
        self.alerts = JobAlerts(stored.record, alerts)
        self._saved_at = time.monotonic()
        self._is_resizing = False
        self._unhealed = [old for old in stored.record.incidents if old.resumed_at and not old.healed_at]
        """The incidents after which the job runs again, and has yet to get past where it failed."""

    def status(self, state: JobState, reason: str = "", waiting_for: WaitingFor | None = None) -> None:
        record = self._record
        if (state, reason, waiting_for) == (record.state, record.reason, record.waiting_for):
            return
        if state != record.state:
            log.info("Job %s is %s.", record.id, state, extra={"job": record.id})
        record.state = state
        record.reason = reason
        record.waiting_for = waiting_for
        if state == "running":
            record.started_at = record.started_at or now()
        else:
            record.time_left_s = None
        self._stored.save()

    def waiting(self, what: WaitingFor, reason: str) -> None:
        self.status(self._record.state, reason, what)

    def placement(self, placement: Placement) -> None:
        self._record.ranks = len(placement.ranks)
        if placement.unplaced():
            return
        self._record.nodes = placement.node_names()
        self.alerts.resolve("waiting_for_spare")
        sharing_gpus = placement.sharing_gpus()
        if sharing_gpus:
            self.warning(
                f"Shared GPUs: {name_ranks(sharing_gpus)} each have another rank on their GPU, so they take turns on "
                "it. NCCL allows that only under NCCL_HOSTID, which turns off NVLink and shared memory for all their "
                "links, also to other GPUs. For speed, run no more ranks on a node than it has GPUs."
            )

    def end(self, ending: End, own_account: Callable[[LastSave], LostSteps] | None = None) -> None:
        """`own_account` says what is lost, for a job whose state is not in checkpoints of ours."""
        record = self._record
        record.ended_at = now()
        record.refused = ending.refused
        record.tokenised = None
        record.downloaded = None
        record.stopping = ""
        record.stopped_unasked = record.stopped_unasked and ending.state == "stopped"
        if ending.state == "succeeded":
            self._heal(self._unhealed)
        reason = f"It has stopped unasked. {ending.reason}" if record.stopped_unasked else ending.reason
        if ending.saving:
            record.step = max(record.step, ending.saving.finished_step, ending.saving.held_step)
            began_after = self._stored.supervision.began_after or 0
            lost = own_account(ending.saving) if own_account else account_for(record, ending.saving, began_after)
            record.steps_lost = lost.steps
            record.save_failed = lost.save_failed
            separator = "\n" if ending.state == "failed" else " "
            reason = f"{reason}{separator}{lost.text}".strip()
        self.status(ending.state, f"{reason}\n{ending.evidence}".strip())
        self._stored.save_history()
        self.alerts.end()

    def stopping(self, waits_for: str) -> None:
        self._record.stopping = waits_for

    def stop_request(self, *, is_unasked: bool) -> None:
        self._record.stopped_unasked = is_unasked

    def steps(self, results: Iterable[pb.StepResult]) -> None:
        """Record the job's progress and speed, after these steps have been added to its history."""
        record = self._record
        for result in results:
            if result.HasField("eval_loss"):
                record.eval_loss = result.eval_loss
        recent = self._stored.history.steps[-_RECENT_STEPS:]
        latest = recent[-1]
        record.step = latest["step"]
        record.loss = latest["loss"]
        record.learning_rate = latest.get("learning_rate")
        median = sorted(recent, key=lambda line: line["seconds"])[(len(recent) - 1) // 2]
        record.step_s = median["seconds"]
        record.tokens_per_s = median["tokens_per_s"]

    def incident(self, incident: Incident, *, joins: bool = False) -> None:
        """Add an incident. One that `joins` a recovery is told of in that recovery's incident of the same kind."""
        record = self._record
        log.warning("Job %s: %s", record.id, incident.explanation, extra={"job": record.id})
        alike = [earlier for earlier in self._being_recovered() if earlier.kind == incident.kind]
        if joins and alike:
            alike[-1].ranks = [*alike[-1].ranks, *incident.ranks]
            alike[-1].outcome += f" Meanwhile: {incident.summary} {incident.outcome}"
            return
        index = len(record.incidents)
        record.incidents.append(incident)
        record.incident_count = len(record.incidents)
        if index >= _INCIDENTS_WITH_EVIDENCE:  # A month can bring thousands, and the record is stored whole.
            _drop_evidence(record.incidents[index - _INCIDENTS_WITH_EVIDENCE])
        self._stored.save()
        self.alerts.incident(incident, index)

    def lost_gpus(self, ranks: Sequence[int]) -> None:
        pending = self._being_recovered()
        if pending:
            pending[-1].outcome += f" Replaced {name_ranks(ranks)} too, whose CUDA context did not survive the abort."

    def resizing(self) -> None:
        """Note that running ranks make way for others. No incident tells what that restart costs."""
        self._is_resizing = True

    def resumption(self, step: int, resumption: ResumptionNote, size: ChangesSize | None) -> None:
        """Record that training has gone on after `step`, which ends every incident that was being recovered from."""
        record = self._record
        supervision = self._stored.supervision
        if supervision.warm_up_s is None and record.started_at:
            supervision.warm_up_s = (now() - record.started_at).total_seconds()
        size_change = self._note_size(step, size) if size else ""
        pending = self._being_recovered()
        for incident in pending:
            incident.resumed_at = now()
        self._unhealed += pending
        if pending:
            pending[0].steps_lost = resumption.steps_lost
            pending[0].redone_s = (resumption.steps_lost or 0) * (record.step_s or 0)
            pending[-1].outcome += f" {resumption.text} {size_change}".rstrip()
        elif self._is_resizing and resumption.steps_lost != 0:
            self.warning(f"{size_change} {resumption.text}".lstrip())
        elif size_change:
            self.warning(size_change)
        self._is_resizing = False
        record.step_is_since_restart = resumption.steps_lost is None
        record.step = max(record.step, step)
        self.alerts.resumption()
        self.status("running")
        self._stored.save()

    def reports(self, job: JobView) -> None:
        """Record what ranks report under any order: warnings, problems with storage, and how much there is to do."""
        record = self._record
        first = job.ranks[0]
        record.tokenised = _share_done(job, Phase.TOKENISING)
        record.downloaded = _share_done(job, Phase.DOWNLOADING)
        record.steps = first.report.last_step or record.steps
        if first.report.HasField("checkpoints"):
            record.checkpoints = list(first.report.checkpoints.steps)
        if self._stored.supervision.began_after is None and first.has_resumed:
            self._stored.supervision.began_after = first.report.resumed_step
        for view in job.unusual:
            for warning in view.report.warnings:
                self.warning(warning)
            if view.state.new_fork_server:
                self.warning(f"The fork server of node {view.node} had stopped answering, and was replaced.")
        for advance in job.advances:
            for warning in advance.warnings:
                self.warning(warning)
        for warning in job.warnings():
            self.warning(warning)
        self.alerts.storage_problems(job)

    def straggler(self, incident: Incident) -> None:
        """Add the incident of a straggler that stays where it is, unless the job has had the same one before."""
        key = incident.kind, incident.rank, incident.node, incident.cause, incident.action
        if not any((old.kind, old.rank, old.node, old.cause, old.action) == key for old in self._record.incidents):
            incident.log_tail = self._stored.history.tail(incident.rank or 0)
            self.incident(incident)

    def move(self, news: str) -> None:
        """Add to the incident of the straggler that is being moved."""
        moves = [old for old in self._record.incidents if (old.kind, old.action) == ("straggler", "restart")]
        moves[-1].outcome += f" {news}"

    def training(self, job: JobView) -> None:
        """Record what training ranks report besides their steps: healed incidents, and those that need no remedy."""
        for incident in (*skipped_steps(job), *job.noted_incidents()):
            key = incident.kind, incident.step, incident.action
            if not any((old.kind, old.step, old.action) == key for old in self._record.incidents):
                self.incident(incident)
        self._heal([incident for incident in self._unhealed if _has_got_past(job, incident)])
        if time.monotonic() - self._saved_at > _SAVE_EVERY_S:
            self._saved_at = time.monotonic()
            self._stored.save()
            self._stored.save_history()

    def warning(self, text: str) -> None:
        warnings = self._record.warnings
        if text not in warnings and len(warnings) < _MOST_WARNINGS:
            warnings.append(text)

    def _heal(self, incidents: Iterable[Incident]) -> None:
        for incident in incidents:
            incident.healed_at = now()
            self._stored.save()
        self._unhealed = [incident for incident in self._unhealed if not incident.healed_at]

    def _note_size(self, step: int, size: ChangesSize) -> str:
        """Record the size at which the job goes on after `step`. Return a sentence if that is a change."""
        shrunk_to = size.describe_size()
        self._record.shrunk_to = shrunk_to
        if shrunk_to == self._stored.supervision.shrunk_to:
            return ""
        self._stored.supervision.shrunk_to = shrunk_to
        return size.describe_change(step)

    def _being_recovered(self) -> list[Incident]:
        return [
            incident
            for incident in self._record.incidents
            if incident.action in ("reroute", "restart") and incident.resumed_at is None
        ]


def _has_got_past(job: JobView, incident: Incident) -> bool:
    """Whether all ranks are in a later step than the incident's. Some of a script's ranks may have no steps."""
    failed_step = incident.noticed_step or incident.step
    if job.ranks[0].report.step <= failed_step or not job.has_resumed:
        return False
    return not any(0 < view.report.step <= failed_step for view in job.ranks)


def _drop_evidence(incident: Incident) -> None:
    incident.stack = ""
    incident.stacks = []
    incident.log_tail = []
    incident.waits = []
    incident.streams = []


def _share_done(job: JobView, phase: Phase) -> float | None:
    """Return how far the slowest of the ranks in this phase has got, if any is in it."""
    return min((view.report.share_done for view in job.unusual if view.report.phase == phase), default=None)
