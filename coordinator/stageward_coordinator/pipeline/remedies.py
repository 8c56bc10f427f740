"""What can be done about a pipeline job's faults, besides replacing the culprit."""

import asyncio
from dataclasses import dataclass

from stageward.plans.lowering import lower_again
from stageward.plans.plan import Plan
from stageward.plans.schedule import CyclicOrder
from stageward.spec.checks import Check
from stageward.streams import DEFAULT_STREAM
from stageward_coordinator.pipeline.full_gpus import AdoptSmallerPlan, RetryUnchanged, remedy_for_full_gpu
from stageward_coordinator.pipeline.planning import PipelinePlanning
from stageward_coordinator.pipeline.plans import PreparedPlan
from stageward_coordinator.pipeline.reroutes import choose_reroute, describe_reordering, stream_changes
from stageward_coordinator.pipeline.state_keeping import PipelineState
from stageward_coordinator.records import Incident
from stageward_coordinator.watchdog.diagnosis.verdicts import Diagnosis
from stageward_coordinator.watchdog.jobs.events import Remedy
from stageward_coordinator.watchdog.nodes.registry import Nodes
from stageward_proto import control_pb2 as pb


@dataclass(frozen=True)
class _AdoptPlan:
    """Go on with this rerouted plan."""

    plan: PreparedPlan


@dataclass(frozen=True)
class _AnnounceShapes:
    """Stop trusting that the shapes of messages repeat."""


@dataclass(frozen=True)
class _AvoidSources:
    """Prefer other copies to these parts of a snapshot, each given as a rank and an agent's address."""

    sources: tuple[tuple[int, str], ...]


class PipelineRemedies:
    """Offers remedies, and implements `Adjusts` for those that are taken."""

    def __init__(self, job_id: str, planning: PipelinePlanning, state: PipelineState, nodes: Nodes) -> None:
        self._job_id = job_id
        self._planning = planning
        self._state = state
        self._nodes = nodes

    async def offer(self, diagnosis: Diagnosis) -> Remedy | None:
        if diagnosis.moves:
            return None
        if diagnosis.incident.cause == "gpu_memory" and diagnosis.failure:
            return await asyncio.to_thread(remedy_for_full_gpu, diagnosis, self._planning)
        if diagnosis.failure:
            return _remedy_for_failure(diagnosis.failure, diagnosis.incident)
        plan = self._planning.plan
        if not (diagnosis.receivers and plan):
            return None
        self._remember_node(diagnosis.incident)
        return await asyncio.to_thread(self._reroute, diagnosis, plan.training.plan)

    def apply(self, adjustment: object) -> None:
        match adjustment:
            case _AdoptPlan(plan):
                self._planning.adopt(plan)
            case AdoptSmallerPlan(plan, summary, failed_peaks):
                self._planning.adopt_smaller(plan, summary, failed_peaks)
            case RetryUnchanged(step):
                self._planning.note_retry(step)
            case _AnnounceShapes():
                self._planning.announce_shapes_from_now()
            case _AvoidSources(sources):
                self._state.note_failed_fetches(sources)
            case _:
                raise AssertionError(adjustment)

    def _reroute(self, diagnosis: Diagnosis, plan: Plan) -> Remedy | None:
        reroute = choose_reroute(diagnosis, plan, self._planning.job.topology)
        if reroute is None:
            return None
        try:
            rerouted = lower_again(plan, reroute.routing, self._planning.notes.costs)
        except CyclicOrder as cycle:
            return Remedy("fail", str(cycle))
        adjustment = _AdoptPlan(self._planning.prepare(rerouted))
        outcome = reroute.outcome or describe_reordering(plan, rerouted)
        return Remedy("reroute", outcome, adjustment, stream_changes(plan, rerouted))

    def _remember_node(self, incident: Incident) -> None:
        """Mark a node on which a side stream's receive has stuck, so that later jobs start rerouted there."""
        node = self._nodes.by_name.get(incident.node or "")
        if node and incident.kind == "stuck_transfer" and incident.stream != DEFAULT_STREAM:
            node.record.rerouted = f"{incident.ops[0]} stuck on stream {incident.stream} in job {self._job_id}."
            self._nodes.save(node)


def _remedy_for_failure(failure: pb.Failure, incident: Incident) -> Remedy | None:
    """Return the remedy for an exception that Stageward's own checks have raised, if it is one of those."""
    if failure.shapes_changed:
        warning = (
            f"A message's shape changed in step {incident.step}, and rank {incident.rank} could not simply run "
            f"that step again: {failure.summary}. The job went back to its last snapshot, and from there on tells "
            "each receiver its shapes."
        )
        return Remedy("restart", warning, _AnnounceShapes(), is_incident=False)
    if failure.unfetched:
        warning = f"{failure.summary}. The job goes on from another copy, or else from its last checkpoint."
        return Remedy("restart", warning, _AvoidSources(tuple(failure.unfetched.items())), is_incident=False)
    if failure.copies_differ:
        return Remedy("fail", "The job has failed, as it no longer trains one model.")
    if failure.replay_differs:
        cure = "Look for data or state that depends on the time, on files or on the process."
        outcome = f"The job has failed, as it would not end with the weights of an undisturbed one. {cure}"
        return Remedy("fail", str(Check.REPLAY.refusal(outcome)))
    return None
