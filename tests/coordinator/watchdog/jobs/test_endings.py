"""Seeded random lives of a job, against one promise: no finished step is lost that anyone still held."""

import random
from collections import Counter

import pytest

from stageward_coordinator.pipeline.job import pipeline_recovery_policy
from stageward_coordinator.records import Incident, JobRecord
from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.diagnosis.verdicts import Diagnosis
from stageward_coordinator.watchdog.jobs import commands as do
from stageward_coordinator.watchdog.jobs import events as on
from stageward_coordinator.watchdog.jobs.lost_steps import account_for
from stageward_coordinator.watchdog.jobs.machine import transition
from stageward_coordinator.watchdog.jobs.recoveries import Recoveries
from stageward_coordinator.watchdog.jobs.state import WATCHED, Mode, State
from stageward_proto import control_pb2 as pb

DESTROY_STATE = ("rank_died", "rank_frozen", "node_lost")
LEAVE_STATE = ("workload_error", "stuck_compute", "stuck_transfer", "replay_mismatch")


class Life:
    """Ranks that hold a step, a snapshot and a checkpoint. They obey commands, and faults take their state away."""

    def __init__(self, seed):
        self.pick, self.now = random.Random(seed), 0
        self.state = State(Recoveries(pipeline_recovery_policy(self.pick.choice([0, 1, 3]))), keeps_state=True)
        self.live = None
        self.finished = self.snapshot = self.checkpoint = self.faults_in_ending = 0
        self.thrown_away = 0
        """The newest state that the machine has destroyed itself, though its ranks could have kept it."""
        self.question = self.end = None
        self.cause = "finished"
        while not self.end:
            self.now = max(self.now + 0.1, self.state.recoveries.resume_at)
            self.meet(self.mishap() if self.pick.random() < 0.12 else self.progress())

    def meet(self, event):
        has_raised = self.cause == "workload_error" and isinstance(event, on.Investigated | on.OrderDone)
        self.state, commands = transition(self.state, event, self.now)
        for command in commands:
            match command:
                case do.ReplaceRanks() | do.VacateSlots() | do.Regroup():
                    if self.state.ending or self.state.stop_reason or has_raised:
                        self.thrown_away = max(self.thrown_away, self.live or 0)
                    self.live = None
                case do.Survey() | do.AskNewestState() | do.Investigate():
                    self.question = command
                case do.End():
                    self.end = command

    def mishap(self):
        pick, state = self.pick, self.state
        if state.ending:
            if self.faults_in_ending == 2 or state.mode is Mode.CHOOSING_STATE:
                return self.progress()
            self.faults_in_ending += 1
            return on.TakenOver(placed=True) if pick.random() < 0.3 else self.fault(pick.choice(DESTROY_STATE))
        if state.mode in WATCHED and pick.random() < 0.7:
            return self.fault(pick.choice(DESTROY_STATE + LEAVE_STATE))
        if state.stop_reason:
            self.now += deadlines.STOP_S + 1
            self.cause = "stop in a stall"
            return on.Unchanged(self.finished)
        self.cause, event = pick.choice(
            [("stop", on.StopRequested("Asked."))] * 4 + [("bug", on.Failed("A bug.", False))]
        )
        return event

    def fault(self, kind):
        failure = pb.Failure(origin="a", refusal=self.pick.random() < 0.2) if kind == "workload_error" else None
        incident = Incident(kind=kind, finding="It broke.", rank=1, node="n", step=(self.live or 0) + 1)
        self.live = None if kind in DESTROY_STATE else self.live
        self.cause = self.cause if self.state.ending else kind
        return on.Diagnosed(Diagnosis(incident, failure=failure))

    def progress(self):
        state = self.state
        match state.mode:
            case Mode.PLACING:
                return on.Unchanged(self.finished) if state.stop_reason else on.Placed()
            case Mode.INVESTIGATING:
                diagnosis = self.question.diagnosis
                hopeless = on.Remedy("fail", "No way.") if diagnosis.incident.kind == "replay_mismatch" else None
                return on.Investigated(diagnosis, hopeless, self.finished)
            case Mode.DECIDING:
                return on.Surveyed()
            case Mode.STARTING:
                self.live = self.live or max(self.snapshot, self.checkpoint)
                return on.Resumed(self.live, self.finished)
            case Mode.TRAINING:
                return self.take_a_step()
            case Mode.CHOOSING_STATE:
                step = self.live or self.snapshot
                return on.StateChosen(step, pb.Order(kind=pb.Order.SAVE) if step > self.checkpoint else None)
            case Mode.SECURING:
                self.snapshot = self.live or self.snapshot
            case Mode.SAVING:
                self.checkpoint = state.ending.saving.held_step
        return on.OrderDone(self.live or 0)

    def take_a_step(self):
        self.live += 1
        self.finished = max(self.finished, self.live)
        self.snapshot = self.live if self.live % 3 == 0 else self.snapshot
        stops = bool(self.state.stop_reason)
        if self.live % 10 == 0 or (stops and self.pick.random() < 0.5):  # The ranks' own last save may fail.
            self.checkpoint = max(self.checkpoint, self.live)
        return on.OrderDone(self.live) if stops else on.Unchanged(self.finished, moving=True)


@pytest.fixture(scope="module")
def lives():
    return [Life(seed) for seed in range(1000)]


def test_the_lives_have_every_kind_of_ending(lives):
    causes = Counter(life.cause for life in lives if life.finished)
    assert causes.keys() == {*DESTROY_STATE, *LEAVE_STATE, "stop", "stop in a stall", "bug"}
    assert {life.faults_in_ending for life in lives} == {0, 1, 2}


def test_no_finished_step_is_lost_that_anyone_still_held(lives):
    for life in lives:
        assert life.checkpoint >= max(life.live or 0, life.snapshot, life.thrown_away), (life.cause, life.end)


def test_every_step_that_is_lost_is_named(lives):
    for life in (life for life in lives if life.finished):
        saved = [life.checkpoint] if life.checkpoint else []
        record = JobRecord(id="a", name="a", steps=0, ranks=2, output="/out", step=life.finished, checkpoints=saved)
        lost = account_for(record, life.end.saving, began_after=0)
        assert lost.steps == life.finished - life.checkpoint
        assert (f"{life.finished} are lost" in lost.text or f"{life.finished} is lost" in lost.text) == bool(lost.steps)
        assert (f"checkpoint of step {life.checkpoint} " in lost.text) == bool(saved)
        assert lost.save_failed or life.checkpoint
