"""A real supervisor, with a kind that offers no capability, against simulated agents."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from stageward.errors import BadInput
from stageward.spec.script_job import ScriptJob
from stageward_coordinator.records import JobRecord
from stageward_coordinator.script.job import ScriptKind
from stageward_coordinator.submission import JobSpec
from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.alerts.registry import Alerts
from stageward_coordinator.watchdog.jobs.queue import hand_out_slots
from stageward_coordinator.watchdog.jobs.stored import StoredJob
from stageward_coordinator.watchdog.jobs.supervisor import Supervisor
from stageward_coordinator.watchdog.nodes.registry import Nodes
from stageward_proto import control_pb2 as pb
from stageward_proto.timing import AwakeClock

NO_STORE = SimpleNamespace(take=lambda *_: {}, put=lambda *_: None)


class Site:
    """One job of two ranks, on a node each. As under a real agent, a process runs the script in one attempt only."""

    def __init__(self):
        self.clock = AwakeClock()
        self.nodes = Nodes(NO_STORE, self.clock)
        self.alerts = Alerts(NO_STORE)
        for name in "ab":
            self.attach(name)
        self.record = JobRecord(id="j", name="j", steps=0, ranks=2, output="")
        job = ScriptJob.parse({"script": {"command": "train.py", "nodes": 2}})
        self.stored = StoredJob(NO_STORE, self.record, JobSpec(job=job))
        self.started_in = {}
        self.exit_codes = {}

    def attach(self, name):
        self.nodes.attach(pb.Node(name=name, instance=name, address="127.0.0.1", slots=1, cores=1))

    @asynccontextmanager
    async def supervised(self, kind=ScriptKind, taken_over=False):
        job_kind = kind(self.stored, self.nodes, has_spares=True)
        self.supervisor = Supervisor(self.stored, job_kind, self.nodes, self.alerts, self.clock, lambda: None)
        if taken_over:
            await self.supervisor.take_over()
        running = asyncio.create_task(self.supervisor.run())
        try:
            yield
        finally:
            running.cancel()

    async def until(self, holds):
        async with asyncio.timeout(30):
            while not holds():
                self.send_heartbeats()
                hand_out_slots([self.supervisor], self.nodes)
                self.supervisor.news.set()
                await asyncio.sleep(0.005)

    def send_heartbeats(self):
        for node in self.nodes:
            node.hear(pb.Heartbeat(processes=[self.state_of(assignment) for assignment in node.assignments.values()]))

    def state_of(self, assignment):
        order = assignment.order
        state = pb.ProcessState(process=assignment.process, report=pb.Report(attempt=order.attempt, kind=order.kind))
        if order.kind != pb.Order.TRAIN:
            state.report.done = True
            return state
        assert self.started_in.setdefault(assignment.process, order.attempt) == order.attempt, "It has been used."
        state.report.resumed_step = 0
        exit_code = self.exit_codes.get(assignment.process)
        if exit_code is not None:
            state.report.script.ended_s = 0
            state.report.done = exit_code == 0
            state.exit_code = exit_code
        return state

    def processes(self):
        return [placed.process for placed in self.supervisor.placement.ranks]

    def trains(self):
        return self.record.state == "running" and self.started_in.keys() >= set(self.processes())

    def holds_slots(self):
        return any(node.assignments for node in self.nodes)


def in_a_loop(test):
    def run(site):
        asyncio.run(test(site))

    return run


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setattr(deadlines, "SPARE_S", 0.05)
    return Site()


@in_a_loop
async def test_after_one_rank_dies_all_get_new_processes_and_the_job_ends_with_its_slots_free(site):
    async with site.supervised():
        await site.until(site.trains)
        first = site.processes()
        site.exit_codes[first[1]] = -9
        await site.until(lambda: site.record.incidents and site.trains())
        assert set(first).isdisjoint(site.processes())
        site.exit_codes |= dict.fromkeys(site.processes(), 0)
        await site.until(lambda: site.record.ended)
    (incident,) = site.record.incidents
    assert (site.record.state, incident.kind, incident.rank) == ("succeeded", "rank_died", 1)
    assert incident.outcome.startswith("Restarted all ranks. The script is running again")
    assert not site.holds_slots()
    assert not site.alerts.firing("j")


@in_a_loop
async def test_a_new_coordinator_leaves_training_ranks_alone_and_knows_that_they_are_used(site):
    async with site.supervised():
        await site.until(site.trains)
    first = site.processes()
    async with site.supervised(taken_over=True):
        await site.until(lambda: site.supervisor.view.ranks)
        assert site.processes() == first
        site.exit_codes[first[0]] = 1
        await site.until(lambda: site.record.incidents and site.trains())
        assert set(first).isdisjoint(site.processes())


@in_a_loop
async def test_a_job_that_cannot_shrink_raises_an_alert_until_a_spare_comes(site):
    def waits_for_spare():
        return any(alert.kind == "waiting_for_spare" for alert in site.alerts.firing("j"))

    async with site.supervised():
        await site.until(site.trains)
        site.nodes.forget(site.nodes.by_name["b"])
        await site.until(waits_for_spare)
        assert (site.record.state, site.record.waiting_for) == ("recovering", "spare_node")
        site.attach("c")
        await site.until(site.trains)
    assert site.record.nodes == ["a", "c"]
    assert not waits_for_spare()


@pytest.mark.parametrize(
    ("error", "reason", "refused"),
    [(BadInput("No such model."), "No such model.", True), (KeyError(3), "a fault of its own: KeyError(3)", False)],
)
def test_an_exception_in_the_kind_fails_the_job_and_frees_its_slots(site, error, reason, refused):
    class Raising(ScriptKind):
        async def survey(self, done, job):
            raise error

    async def run():
        async with site.supervised(Raising):
            await site.until(lambda: site.record.ended)

    asyncio.run(run())
    assert (site.record.state, site.record.refused) == ("failed", refused)
    assert reason in site.record.reason
    assert not site.holds_slots()


@in_a_loop
async def test_a_stop_does_not_wait_for_an_answer_of_the_kind(site):
    asked = asyncio.Event()
    cancelled = asyncio.Event()

    class Pondering(ScriptKind):
        async def survey(self, done, job):
            asked.set()
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.set()

    async with site.supervised(Pondering):
        await site.until(asked.is_set)
        site.supervisor.stop("Asked.")
        await site.until(cancelled.is_set)
    assert (site.record.state, site.record.reason) == ("stopped", "Asked. It had not begun to train.")
