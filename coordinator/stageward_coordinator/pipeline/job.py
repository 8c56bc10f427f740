"""The pipeline job, as the watchdog sees it."""

from collections.abc import Iterator, Sequence

from stageward.spec.job import RECOVERIES_IN_A_ROW
from stageward_coordinator.pipeline.doubts import PipelineDoubts
from stageward_coordinator.pipeline.first_steps import FirstSteps
from stageward_coordinator.pipeline.planning import PipelinePlanning
from stageward_coordinator.pipeline.remedies import PipelineRemedies
from stageward_coordinator.pipeline.resume import last_commit
from stageward_coordinator.pipeline.sizes import PipelineSizes
from stageward_coordinator.pipeline.state_keeping import PipelineState
from stageward_coordinator.pipeline.stragglers.search import PlanStragglers
from stageward_coordinator.pipeline.time_left import TimeLeft
from stageward_coordinator.pipeline.verdicts import diagnose_pipeline
from stageward_coordinator.pipeline.view import PipelineView
from stageward_coordinator.records import Incident
from stageward_coordinator.watchdog.deadlines import STOP_S
from stageward_coordinator.watchdog.diagnosis.explanations import doing, who
from stageward_coordinator.watchdog.diagnosis.rank_view import RankView
from stageward_coordinator.watchdog.diagnosis.verdicts import Diagnosis, slow_work
from stageward_coordinator.watchdog.jobs.events import Remedy, Surveyed, TrainingOutcome
from stageward_coordinator.watchdog.jobs.kind import Capabilities
from stageward_coordinator.watchdog.jobs.launch import Launch
from stageward_coordinator.watchdog.jobs.lost_steps import ResumptionNote, resumption_after
from stageward_coordinator.watchdog.jobs.recorder import WAITS_FOR_CHECKPOINT
from stageward_coordinator.watchdog.jobs.recoveries import RecoveryPolicy
from stageward_coordinator.watchdog.jobs.stored import StoredJob
from stageward_coordinator.watchdog.nodes.registry import Nodes
from stageward_proto import control_pb2 as pb
from stageward_proto.metrics import metrics_line
from stageward_proto.phases import Phase


def pipeline_recovery_policy(max_recoveries: int | None) -> RecoveryPolicy:
    """A recovery replaces only the culprits and replays the step exactly, so the same exception would come again."""
    limit_reached = f"The job has failed, having used all {max_recoveries} of its max_recoveries."
    return RecoveryPolicy(max_recoveries, RECOVERIES_IN_A_ROW, limit_reached)


class PipelineJob:
    """Implements `JobKind`. Its ranks first probe the workload, and then train by the plan that is made from that."""

    def __init__(self, stored: StoredJob, nodes: Nodes) -> None:
        self._stored = stored
        self._planning = PipelinePlanning(stored, nodes)
        self._sizes = PipelineSizes(self._planning)
        self._doubts = PipelineDoubts(stored, nodes)
        self._state = PipelineState(stored, self._planning, self._doubts, nodes)
        self._remedies = PipelineRemedies(stored.record.id, self._planning, self._state, nodes)
        self._first_steps = FirstSteps()
        evaluation = self._planning.full_job.eval
        self._time_left = TimeLeft(evaluation.every_steps if evaluation else None)
        self.capabilities = Capabilities(
            plan=self._planning, state=self._state, size=self._sizes, adjustments=self._remedies
        )
        self.recovery_policy = pipeline_recovery_policy(stored.spec.job.max_recoveries)

    @property
    def launch(self) -> Launch:
        return self._sizes.launch

    async def survey(self, done: pb.Order, job: PipelineView) -> Surveyed:
        await self._planning.take_results(done, job)
        rendezvous = job.ranks[0].report.rendezvous
        if not self._planning.plan:
            return Surveyed(rendezvous, needs_probe=True)
        outdated = self._planning.outdated_ranks(job)
        if outdated:
            return Surveyed(rendezvous, used_ranks=outdated)
        commit = last_commit([view.report.held for view in job.ranks])
        settings = self._planning.training_settings()
        settings.doubts.CopyFrom(self._doubts.for_ranks())
        return Surveyed(
            rendezvous,
            commit=commit,
            snapshot=self._state.usable_snapshot(job) if commit is None else None,
            used_ranks=tuple(view.rank for view in job.ranks if view.report.held.built),
            training_settings=settings,
        )

    def record_steps(self, results: Sequence[pb.StepResult]) -> None:
        record = self._stored.record
        history = self._stored.history
        lines = []
        for result in results:
            if self._doubts.make_room_for(result.commit):
                lines.append(metrics_line(result))
                history.add_step(lines[-1])
                self._time_left.add(result)
        record.time_left_s = self._time_left.seconds_until(record.steps)
        record.time_left_is_least = self._time_left.leaves_out_evaluations
        if record.plan and lines:
            self._first_steps.add(record.plan, lines, is_last=history.steps[-1]["step"] == record.steps)

    def outcome(self, job: PipelineView) -> TrainingOutcome:
        return TrainingOutcome(is_complete=job.ranks[0].report.held.committed.step == self._stored.record.steps)

    def view(self, ranks: Sequence[RankView]) -> PipelineView:
        plan = self._planning.plan
        if plan is None:
            return PipelineView(ranks, self._planning.job, None)
        return PipelineView(ranks, self._planning.job, plan.training, plan.evaluation)

    def diagnose(self, job: PipelineView) -> Diagnosis | None:
        return self._doubts.diagnose(job) or diagnose_pipeline(job)

    def slow_work(self, job: PipelineView) -> Iterator[Incident]:
        return slow_work(job)

    def find_stragglers(self) -> PlanStragglers:
        return PlanStragglers(self._planning)

    async def remedy_for(self, diagnosis: Diagnosis) -> Remedy | None:
        if diagnosis.failure and diagnosis.failure.HasField("corruption"):
            return self._doubts.remedy_for(diagnosis.incident)
        return await self._remedies.offer(diagnosis)

    def describe_resumption(self, step: int, steps_lost: int) -> ResumptionNote:
        return resumption_after(step, self._stored.record.steps, steps_lost)

    def describe_stop(self, job: PipelineView) -> str:
        record = self._stored.record
        if any(view.phase in (Phase.SAVING, Phase.EXPORTING) for view in job.ranks):
            return WAITS_FOR_CHECKPOINT
        if_stalled = f"After {STOP_S:g} s it breaks off, and saves the last finished step."
        if record.state != "running" or not job.ranks:
            return f"It waits for its ranks to recover. {if_stalled}"
        slowest = max(job.ranks, key=lambda view: view.working_s or 0)
        activity = f"{who(slowest)} is {doing(job, slowest)}"
        return f"It waits for step {record.step + 1} to end, in which {activity}. {if_stalled}"
