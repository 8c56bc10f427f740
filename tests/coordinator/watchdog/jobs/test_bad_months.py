"""Thousands of seeded sequences of faults against the state machine, on a made-up cluster and in no real time."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from stageward_coordinator.pipeline.job import pipeline_recovery_policy
from stageward_coordinator.records import Incident
from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.diagnosis.verdicts import Diagnosis
from stageward_coordinator.watchdog.jobs import commands as do
from stageward_coordinator.watchdog.jobs import events as on
from stageward_coordinator.watchdog.jobs.launch import Launch
from stageward_coordinator.watchdog.jobs.machine import WATCHED, Mode, State, transition
from stageward_coordinator.watchdog.jobs.recoveries import Recoveries
from stageward_proto import control_pb2 as pb

RANKS, STEPS = 3, 30
FOUND_AFTER_S = {"workload_error": 0, "rank_died": 0, "node_lost": 2, "rank_frozen": 2, "stuck_compute": 120}
FOUND_AFTER_S |= {"stuck_transfer": 2, "unexplained_stall": 20}
LONGEST_S = dict.fromkeys(WATCHED, 120 + 60 + STEPS) | {Mode.PLACING: 5}
LONGEST_S |= dict.fromkeys((Mode.DECIDING, Mode.INVESTIGATING), deadlines.DECISION_S)


class Month:
    """Plays the supervisor, the ranks and nodes of one slot each. A fault stays until the machine has mended it."""

    def __init__(self, seed):
        self.pick = pick = random.Random(seed)
        policy = pipeline_recovery_policy(pick.choice([None, None, None, 2, 50]))
        self.state, self.now = State(Recoveries(policy)), 0
        self.fewest, self.nodes = pick.choice([RANKS, 1]), {f"n{number}" for number in range(pick.randint(3, 5))}
        self.homes = [None] * RANKS
        self.faults, self.away, self.cursed = {}, {}, set()
        self.step = self.snapshot = self.fatal_step = self.idle_since_stop_s = 0
        self.order = self.question = self.end = self.faulty_since = None
        self.stops = self.planner_hangs = self.is_rerouted = False
        self.incidents, self.seen = [], Counter()
        self.agenda = sorted(pick.randrange(60) for _ in range(pick.randrange(12)))

    def live(self):
        while not self.end:
            while self.agenda and self.agenda[0] <= self.now:
                self.agenda.pop(0)
                self.suffer()
            self.away = {node: until for node, until in self.away.items() if until > self.now}
            before = self.state
            self.meet(self.look())
            is_waiting = before == self.state and (self.faults or self.question or self.state.mode is Mode.PLACING)
            self.now += (pause_s := 10 if is_waiting and not self.agenda and not self.state.stop_reason else 1)
            self.check_time(slack_s=2 * pause_s + 10)
        return self

    def check_time(self, slack_s):
        mode = self.state.mode
        if (mode is Mode.PLACING and len(self.usable()) < self.fewest) or (mode is Mode.TRAINING and not self.faults):
            self.faulty_since = self.now
        if mode is not Mode.ENDED:
            assert self.now - max(self.state.since, self.faulty_since or 0) <= LONGEST_S[mode] + slack_s, self.state
        assert self.now < 20_000, "It keeps recovering, and neither gets on nor fails."

    def suffer(self):
        pick = self.pick
        ranks = [rank for rank, home in enumerate(self.homes) if home and rank not in self.faults]
        weights = {"ranks": 10, "node": 4, "curse": 1, "takeover": 2, "stop": 0.5, "bug": 0.2, "planner": 0.1}
        match pick.choices(list(weights), list(weights.values()))[0]:
            case "ranks" if ranks:
                kind = pick.choice([kind for kind in FOUND_AFTER_S if kind != "node_lost"])
                self.faults |= dict.fromkeys(pick.sample(ranks, pick.randint(1, len(ranks))), (kind, self.now))
            case "node" if ranks:
                self.faults[rank := pick.choice(ranks)] = "node_lost", self.now
                self.away[self.homes[rank]] = self.now + pick.choice([5, 30, 600])
            case "curse":
                self.cursed.add(pick.choice(sorted(self.nodes)))
            case "takeover":
                kept = replace(self.state.recoveries, blamed=frozenset(), strikes=(), resume_at=0)
                order = self.state.order if self.state.order.kind == pb.Order.TRAIN else pb.Order()
                self.state, self.question = replace(self.state, mode=Mode.PLACING, order=order, recoveries=kept), None
                self.idle_since_stop_s = 0
                self.meet(on.TakenOver(placed=all(self.homes)))
            case "stop":
                self.meet(on.StopRequested("Asked."))
            case "bug":
                self.fatal_step = self.step + 2
            case "planner":
                self.planner_hangs = True

    def usable(self):
        return sorted(self.nodes - self.away.keys())

    def look(self):
        if self.question:
            return on.Unchanged(self.step) if self.planner_hangs else self.answer()
        if self.state.mode is Mode.PLACING:
            return self.find_room()
        for rank, home in enumerate(self.homes):
            if home in self.cursed and self.order.kind == pb.Order.TRAIN:
                self.faults.setdefault(rank, ("rank_died", self.now))
        if self.step + 1 == self.fatal_step and self.order.kind == pb.Order.TRAIN:
            self.faults.setdefault(0, ("workload_error", self.now))
        if self.faults:
            return self.diagnose() or on.Unchanged(self.step)
        has_finished = self.state.mode is Mode.TRAINING and (self.step == STEPS or self.stops)
        if has_finished or self.order.kind != pb.Order.TRAIN:
            return on.OrderDone(self.step, outcome=on.TrainingOutcome(self.step == STEPS, "Saved."))
        self.step = min(self.step + 1, STEPS)
        self.snapshot = self.step - self.step % 3
        if self.state.mode is Mode.STARTING:
            return on.Resumed(self.step - 1, 0)
        has_room = len(self.homes) < min(RANKS, len(self.usable()))
        return on.FitsLarger() if has_room else on.Unchanged(self.step, moving=True)

    def find_room(self):
        free = [node for node in self.usable() if node not in self.homes]
        if self.homes.count(None) <= len(free):
            self.homes = [home or free.pop() for home in self.homes]
            return on.Placed()
        if self.state.attempt and self.fewest <= len(self.usable()) and not self.state.stop_reason:
            return on.FitsSmaller(Launch(len(self.usable()), 1, pb.PYTHON_WORKLOAD))
        return on.Unchanged(self.step)

    def diagnose(self):
        for kind, delay_s in FOUND_AFTER_S.items():
            if ranks := [r for r, fault in self.faults.items() if fault[0] == kind and self.now >= fault[1] + delay_s]:
                ranks = ranks[: self.pick.randint(1, len(ranks))]  # Reports do not all come at once.
                where = {"rank": ranks[0], "ranks": ranks, "node": self.homes[ranks[0]], "step": self.step + 1}
                failure = pb.Failure(origin="line 1") if kind == "workload_error" else None
                return on.Diagnosed(Diagnosis(Incident(kind=kind, finding=f"A {kind}.", **where), failure=failure))
        return None

    def answer(self):
        question, self.question = self.question, None
        if isinstance(question, do.Survey):
            return on.Surveyed()
        incident = question.diagnosis.incident
        can_reroute = incident.kind == "stuck_transfer" and not self.is_rerouted
        return on.Investigated(
            question.diagnosis,
            on.Remedy("reroute", "Rerouted.", "a plan") if can_reroute else None,
            step=self.step,
            on_node=(incident.rank,),
            can_leave=len(set(self.usable()) - {incident.node}) >= self.fewest,
        )

    def reroute(self):
        self.is_rerouted = True
        self.faults = {rank: fault for rank, fault in self.faults.items() if fault[0] != "stuck_transfer"}

    def meet(self, event):
        self.idle_since_stop_s += bool(self.state.stop_reason) and isinstance(event, on.Unchanged)
        self.state, commands = transition(self.state, event, self.now)
        for command in commands:
            self.seen[type(command)] += 1
            self.obey(command)

    def obey(self, command):
        match command:
            case do.GiveOrder(order, stop):
                self.order, self.stops = order, stop
            case do.ReplaceRanks(ranks) | do.VacateSlots(ranks):
                assert self.faults.keys() >= set(ranks), "A sound rank was restarted."
                self.step = self.snapshot
                for rank in ranks:
                    if isinstance(command, do.VacateSlots):
                        self.homes[rank] = None
                    if self.faults[rank][0] != "node_lost" or not self.homes[rank]:
                        del self.faults[rank]
            case do.Resize(launch):
                self.homes, self.faults = [None] * (launch.ranks if launch else RANKS), {}
            case do.QuarantineNode(bad):
                self.away[bad.name] = self.now + 600
            case do.Survey() | do.Investigate():
                self.question = command
            case do.ApplyAdjustment():
                self.reroute()
            case do.RecordIncident(incident):
                self.incidents.append(incident)
            case do.End():
                self.end = command


@pytest.fixture(scope="module", params=[range(2000), pytest.param(range(2000, 30_000), marks=pytest.mark.full)])
def months(request):
    return [Month(seed).live() for seed in request.param]


def test_each_ends_at_its_last_step_or_with_its_cause(months):
    for month in months:
        state, reason = month.end.state, month.end.reason
        if state == "succeeded":
            assert month.step == STEPS
        elif state == "stopped":
            assert reason.startswith("Asked.")
        elif month.incidents and month.incidents[-1].action == "fail":
            assert reason.startswith(month.incidents[-1].finding)
            assert any(cause in reason for cause in ("in a row", "max_recoveries", "same exception"))
        else:
            assert month.planner_hangs
            assert "has not managed to plan" in reason


def test_a_stop_ends_a_job_in_time_whatever_it_is_doing(months):
    waits = [month.idle_since_stop_s for month in months if month.state.stop_reason]
    assert len(waits) > 100
    assert max(waits) <= deadlines.STOP_S + 2  # It looks once a second here, from the moment of the stop.


def test_the_months_meet_every_remedy_and_every_end(months):
    assert {do.VacateSlots, do.Resize, do.QuarantineNode, do.ApplyAdjustment} <= {
        c for month in months for c in month.seen
    }
    ends = Counter(month.end.state for month in months)
    assert ends["succeeded"] > ends["failed"] > 0
