"""Agents with the real link, pace and summaries, whose ranks are only reports made up from the plan.

Many share a process. Their ranks step along until the benchmark plants a fault, and then stand as real ones would.
"""

import asyncio
import ctypes
import gc
import logging
import random
import time
import uuid
from functools import cache, lru_cache
from typing import NamedTuple

from stageward.addresses import Address
from stageward.plans.costs import Costs, unit_costs
from stageward_proto import control_pb2 as pb
from stageward_proto.advances import add_advances
from stageward_proto.timing import GAP_S, QUICK_REPORT_INTERVAL_S
from stageward_worker.agent.link.pace import Pace
from stageward_worker.agent.link.stream import Link
from stageward_worker.agent.pipeline_rank import has_begun_to_wait
from tests.support.processes import TOKEN

SLOTS, LAYERS, STEP_S = 8, 8, 2.0
COSTS = Costs(layers=unit_costs(LAYERS, STEP_S / 24).layers).model_dump_json()
FIRST_STEP = int(time.time() / STEP_S % 10**6) - 1
ATTACHING_AT_ONCE = 32
DEADLOCK = -1
CYCLE = [("0F1", "0SEND_F1", "0SEND_F0"), ("1B0", "1SEND_B0", "1RECV_F0")]
"""Where two ranks stand when both send first on one stream: the last compute, the send, and the transfer before it."""


class Fault(ctypes.Structure):
    """It holds from the time `at` on, in the attempt under way. `culprit` is a frozen rank, or DEADLOCK."""

    _fields_ = (("at", ctypes.c_double), ("culprit", ctypes.c_int))


class Stage(NamedTuple):
    number: int
    among: int


class SimulatedRank(NamedTuple):
    process: str
    job: str
    rank: int
    stage: Stage


class SimulatedAgent:
    def __init__(self, fault):
        self.fault = fault
        self.pace = Pace()
        self.has_assignments = asyncio.Event()
        self.ranks = []
        self.job_of = {}
        self.order = None
        self.ordered_at = 0
        self.stacks = {}
        self.health = sound_health([])

    def obey(self, instruction):
        if instruction.HasField("assignments"):
            self.take(instruction.assignments)
        elif instruction.read_stack:
            self.stacks[instruction.read_stack] = pb.StackReading(ranks=[pb.RankStack(note="A stack.")])
            self.pace.hurry()

    def take(self, assignments):
        self.has_assignments.set()
        self.pace.nodes = max(1, assignments.nodes)
        processes = assignments.processes
        self.ranks = [SimulatedRank(each.process, each.job, each.rank, stage_of(each.order)) for each in processes]
        job_of = {rank.process: rank.job for rank in self.ranks}
        if job_of != self.job_of:
            self.job_of = job_of
            self.health = sound_health(list(job_of))
        order = next(((each.job, each.order.attempt, each.order.kind) for each in processes), None)
        if order != self.order:
            self.order = order
            self.ordered_at = time.time()
            self.pace.hurry()

    def hear_ranks(self, now):
        """What a real agent makes of its ranks' reports, once there is a fault."""
        if not (self.ranks and self.ordered_at < self.fault.at):
            return
        stuck_s = now - self.fault.at
        if self.fault.culprit == DEADLOCK:
            _, attempt, _ = self.order
            if has_begun_to_wait(deadlocked(attempt, self.ranks[0].stage, self.fault.at, stuck_s)):
                self.pace.hurry_if_affordable()
        elif stuck_s > GAP_S / 2 and any(rank.rank == self.fault.culprit for rank in self.ranks):
            self.pace.hurry()

    async def heartbeats(self):
        self.pace.hurry()
        while True:
            heartbeat = pb.Heartbeat(stacks=self.stacks, health=self.health)
            for rank in self.ranks:
                self.describe(heartbeat.processes.add(process=rank.process), rank)
            add_advances(heartbeat, self.job_of)
            self.stacks.clear()
            if self.pace.admits(heartbeat):
                yield heartbeat
            await self.pace.wait()

    def describe(self, state, rank):
        _, attempt, kind = self.order
        if kind != pb.Order.TRAIN:
            state.report.CopyFrom(pb.Report(attempt=attempt, kind=kind, done=True, phase="idle"))
            if kind == pb.Order.PROBE and rank.rank == 0:
                state.report.costs_json = COSTS
            return
        now = time.time()
        stuck_s = int((now - self.fault.at) * 100) / 100
        if self.ordered_at > self.fault.at:
            state.report.CopyFrom(training(attempt, rank.stage, round(now, 1)))
        elif self.fault.culprit == DEADLOCK:
            state.report.CopyFrom(deadlocked(attempt, rank.stage, self.fault.at, stuck_s))
        elif self.fault.culprit == rank.rank:
            state.report.CopyFrom(training(attempt, rank.stage, self.fault.at))
            state.silent_s = stuck_s
            state.stopped_s = max(0, stuck_s - GAP_S / 2)
        else:
            state.report.CopyFrom(committing(attempt, rank.stage, self.fault.at, stuck_s))
        if rank.rank == 0:
            state.history.append(state.report.result)


def stage_of(order):
    program = order.program
    return Stage(int(program.training[0].op[0]) if program.training else 0, len(program.rank_of_stage))


def sound_health(processes):
    """Eight GPUs, each with its NVLinks and an InfiniBand port."""
    health = pb.Health(gpus_with_slots=SLOTS, gpus_age_s=0.5)
    for number in range(SLOTS):
        health.gpus.add(number=number, uuid=f"GPU-{uuid.UUID(int=number)}", users=processes[number : number + 1])
        health.links.add(name=f"InfiniBand port mlx5_{number}:1", up=True, for_s=1000)
        health.links.add(name=f"The NVLinks of GPU {number}", gpu=number, up=True, for_s=1000)
    return health


@lru_cache
def training(attempt, stage, now):
    step, share = divmod(now / STEP_S % 10**6, 1)
    op = f"{stage.number}F{int(share * 4)}"
    streams = [pb.Position(stream="default", started=op, age_s=share * STEP_S % 0.25, computes=True)]
    streams += [pb.Position(stream=stream, age_s=share * STEP_S % 0.5) for stream in ("send", "recv")]
    commit = pb.Commit(step=int(step), loss=1, count=8, attempt=attempt)
    return pb.Report(
        attempt=attempt,
        kind=pb.Order.TRAIN,
        phase="training",
        phase_s=share * STEP_S,
        step=int(step) + 1,
        round=int(step),
        streams=streams,
        joined={"all": int(step)},
        steady_s=100,
        resumed_step=0,
        changes=int(now * 10),
        result=pb.StepResult(commit=commit, seconds=STEP_S, compute_s=STEP_S, longest_op_s=0.25),
        pace=even_pace(stage, int(step)),
    )


@cache
def even_pace(stage, step):
    steps = step - FIRST_STEP
    seconds = steps * STEP_S
    pace = pb.Pace(steps=steps, seconds=seconds, work_s=0.8 * seconds, plan_s=seconds, sent_bytes=steps << 30)
    for sampled in range(step - 2, step + 1):
        sample = pace.link_samples.add(step=sampled, replicas_s=0.01)
        for cut in {stage.number - 1, stage.number}.intersection(range(stage.among - 1)):
            trip = sample.round_trips.add(cut=cut, is_before_cut=cut == stage.number, receiving_s=0.01, bytes=1 << 24)
            trip.between_s = 0.502 if trip.is_before_cut else 0.5
    return pace


def standing(attempt, stage, since, stuck_s):
    report = pb.Report()
    report.CopyFrom(training(attempt, stage, since))
    report.phase_s += stuck_s
    report.ClearField("streams")
    return report


@lru_cache
def deadlocked(attempt, stage, since, stuck_s):
    report = standing(attempt, stage, since, stuck_s)
    computed, sending, before = CYCLE[stage.number]
    report.streams.add(stream="default", started=computed, finished=computed, age_s=stuck_s)
    report.streams.add(stream="side", started=sending, finished=before, age_s=stuck_s)
    return report


@lru_cache
def committing(attempt, stage, since, stuck_s):
    report = standing(attempt, stage, since, stuck_s)
    report.phase = "committing"
    report.phase_s = stuck_s
    report.joined["all"] += 1
    wait = pb.CollectiveWait(group="all", purpose="the commit", age_s=stuck_s, number=report.joined["all"])
    report.waiting_in.CopyFrom(wait)
    return report


def run_agents(numbers, addresses, fault):
    """Run the agents of these numbers. They come a few at a time, so that a slow machine only takes longer."""

    async def one(number, agent):
        node = pb.Node(name=f"node-{number:04}", instance="1", address="127.0.0.1", slots=SLOTS, cores=SLOTS)
        await Link([*map(Address.parse, addresses)], TOKEN).keep_attached(node, agent.heartbeats, agent.obey)

    async def all_of_them():
        agents = [SimulatedAgent(fault) for _ in numbers]
        async with asyncio.TaskGroup() as tasks:
            for place, agent in enumerate(agents):
                if place >= ATTACHING_AT_ONCE:
                    await agents[place - ATTACHING_AT_ONCE].has_assignments.wait()
                tasks.create_task(one(numbers[place], agent))
                await asyncio.sleep(random.uniform(0, 0.008))
            random.shuffle(agents)  # Real ones do not hear their ranks in the order of their names.
            while True:
                await asyncio.sleep(QUICK_REPORT_INTERVAL_S)
                now = time.time()
                for agent in agents if fault.at else ():
                    agent.hear_ranks(now)

    logging.disable(logging.WARNING)
    gc.set_threshold(100_000, 50, 1000)  # A full collection would silence all agents at once.
    asyncio.run(all_of_them())
