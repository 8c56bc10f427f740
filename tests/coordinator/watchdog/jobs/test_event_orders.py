"""Seeded random orders of events, fitting or not, against what the state machine promises whatever happens."""

import copy
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from stageward.spec.job import Job
from stageward_coordinator.pipeline.job import pipeline_recovery_policy
from stageward_coordinator.records import Incident, JobRecord
from stageward_coordinator.submission import JobSpec
from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.diagnosis.verdicts import Diagnosis
from stageward_coordinator.watchdog.jobs import commands as do
from stageward_coordinator.watchdog.jobs import events as on
from stageward_coordinator.watchdog.jobs.machine import transition
from stageward_coordinator.watchdog.jobs.recoveries import Recoveries
from stageward_coordinator.watchdog.jobs.state import Mode, State
from stageward_coordinator.watchdog.jobs.stored import StoredJob, SupervisorRecord
from stageward_proto import control_pb2 as pb

JOB = Job.parse({"steps": 9, "workload": {"python": "a.py:A"}, "pipeline": {"ranks": 3}})


class World:
    """Knows of the job only what the commands have told it, and checks each command against that."""

    def __init__(self, max_recoveries, keeps_state):
        self.max_recoveries = max_recoveries
        self.policy = pipeline_recovery_policy(max_recoveries)
        self.state = State(Recoveries(self.policy), keeps_state=keeps_state)
        self.now = 0
        self.placed = self.stop_asked = False
        self.order = self.question = self.end = None
        self.order_done, self.incidents = False, 0

    def meet(self, event):
        untouched = copy.deepcopy((self.state, event))
        state, commands = transition(self.state, event, self.now)
        assert (self.state, event) == untouched
        assert not (self.end and commands)
        self.state, self.now = state, max(self.now, state.recoveries.resume_at)
        self.stop_asked |= isinstance(event, on.StopRequested) and bool(state.stop_reason)
        if commands and not isinstance(event, on.StopRequested):
            self.placed |= isinstance(event, on.Placed)
            self.order_done |= isinstance(event, on.OrderDone)
            self.question = None
        for number, command in enumerate(commands):
            self.obey(command, commands[number + 1 :])
        assert (self.end is not None) == (state.mode is Mode.ENDED)
        assert self.end or state.ending or self.incidents == state.recoveries.total
        assert self.incidents <= self.max_recoveries

    def obey(self, command, following):
        match command:
            case do.GiveOrder(order, stop, restarts):
                assert order.interrupt or (stop, restarts) == (self.stop_asked, self.incidents)
                if order.kind == pb.Order.QUIESCE and order != self.order:
                    assert order.attempt > (self.order.attempt if self.order else 0), "A number was used twice."
                elif order != self.order:
                    assert self.placed
                    assert self.order_done, "Ranks were sent on before all had come to rest."
                    assert order.attempt == self.order.attempt
                self.order_done &= order == self.order
                self.order = order
            case do.ReplaceRanks() | do.Regroup():
                self.placed |= isinstance(command, do.Regroup)
                assert isinstance(following[-1], do.GiveOrder)
                assert following[-1].order.kind == pb.Order.QUIESCE
            case do.VacateSlots():
                self.placed = False
            case do.Survey() | do.AskNewestState() | do.Investigate():
                self.question = command
            case do.RecordIncident(incident, joins):
                ends = isinstance(following[-1], do.End) or following[-1].order.interrupt
                assert (incident.action in ("fail", "none")) == ends
                self.incidents += not (ends or joins)
            case do.End(state, reason):
                assert following == []
                assert reason or state == "succeeded"
                self.end = command

    def change_coordinator(self):
        """Only what the store keeps gets across."""
        job = JOB.model_copy(update={"max_recoveries": self.max_recoveries})
        record = JobRecord(id="a", name="a", steps=9, ranks=3, output="/out")
        stored = StoredJob(SimpleNamespace(put=lambda *_: None), record, JobSpec(job=job))
        stored.write_state(self.state)
        stored.supervision = SupervisorRecord.model_validate_json(stored.supervision.model_dump_json(by_alias=True))
        self.state, self.question = stored.read_state(self.policy, keeps_state=self.state.keeps_state), None
        self.meet(on.TakenOver(self.placed))

    def helpful_event(self):
        """What happens next if nothing more goes wrong."""
        match self.question:
            case do.Investigate(diagnosis):
                return on.Investigated(diagnosis, None)
            case do.AskNewestState():
                return on.StateChosen(9, pb.Order(kind=pb.Order.SAVE))
            case do.Survey():
                return on.Surveyed()
        return on.OrderDone(9, outcome=on.TrainingOutcome(is_complete=True)) if self.placed else on.Placed()


def any_event(pick):
    kind = pick.choice(["rank_died", "node_lost", "stuck_transfer", "workload_error"])
    failure = pb.Failure(summary="No.", origin=pick.choice("ab"), refusal=pick.random() < 0.05)
    incident = Incident(kind=kind, finding="It broke.", rank=pick.randrange(3), node="n", step=pick.randrange(3))
    diagnosis = Diagnosis(incident, failure=failure if kind == "workload_error" else None)
    offers = [None] * 4 + [on.Remedy("reroute", "Moved.", "a plan")] * 2
    offers += [on.Remedy("fail", "No way."), on.Remedy("restart", "It happens.", is_incident=False)]
    weights = {
        6: [on.Diagnosed(diagnosis), on.Investigated(diagnosis, pick.choice(offers))],
        3: [on.Placed(), on.OrderDone(pick.randrange(9)), on.Resumed(pick.randrange(9), 0), on.GpusLost((1,))],
        2: [on.Surveyed(needs_probe=True), on.Surveyed(used_ranks=(0,)), on.Unchanged(1, pick.random() < 0.2)],
        0.3: [on.StopRequested("Asked.")],
        0.05: [on.Failed("A bug.", refused=False)],
    }
    events = [(event, weight) for weight, group in weights.items() for event in group]
    return pick.choices(*zip(*events, strict=True))[0]


def shaken_world(seed):
    pick = random.Random(seed)
    world = World(max_recoveries=pick.choice([0, 2, 20]), keeps_state=pick.random() < 0.7)
    for _ in range(pick.randrange(60)):
        if pick.random() < 0.05 and not world.end:
            world.change_coordinator()
        else:
            world.meet(world.helpful_event() if pick.random() < 0.2 else any_event(pick))
    return world


@pytest.fixture(scope="module")
def worlds():
    return [shaken_world(seed) for seed in range(1000)]


def test_the_orders_reach_every_mode_and_every_end(worlds):
    assert Counter(world.state.mode for world in worlds).keys() == set(Mode)
    assert {world.end.state for world in worlds if world.end} == {"succeeded", "failed", "stopped"}


def test_once_the_faults_cease_a_job_ends(worlds):
    for world in copy.deepcopy(worlds):
        for _ in range(9):
            world.meet(world.helpful_event())
        assert world.end, world.state


def test_a_stalled_job_can_always_be_stopped(worlds):
    for world in copy.deepcopy(worlds):
        world.meet(on.StopRequested("Asked."))
        for _ in range(6):
            world.now += deadlines.BREAK_OFF_S + 1
            world.meet(on.Unchanged(1))
            if world.state.mode is Mode.SAVING:  # The diagnosis holds that to its time limit.
                world.meet(on.Diagnosed(Diagnosis(Incident(kind="stuck_compute", finding="It hangs.", rank=0))))
        assert world.end, world.state


def test_a_job_can_always_be_deleted(worlds):
    for world in copy.deepcopy(worlds):
        world.meet(on.Abandoned())
        assert world.end, world.state
