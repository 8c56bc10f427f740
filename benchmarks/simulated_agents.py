"""Agents with the real link and the real pace, whose ranks are only reports made up from the plan.

All share one process. Their ranks step along until the benchmark plants a fault, and then stand as real ones would.
"""

import asyncio
import ctypes
import gc
import logging
import random
import time
from functools import lru_cache

from stageward.addresses import Address
from stageward.plans.costs import Costs, unit_costs
from stageward_proto import control_pb2 as pb
from stageward_proto.timing import GAP_S, QUICK_REPORT_INTERVAL_S, STANDSTILL_S
from stageward_worker.agent.link.pace import Pace
from stageward_worker.agent.link.stream import Link
from tests.support.processes import TOKEN

SLOTS, LAYERS, STEP_S = 8, 8, 2.0
COSTS = Costs(layers=unit_costs(LAYERS, STEP_S / 24).layers).model_dump_json()
DEADLOCK = -1
CYCLE = [("0F1", "0SEND_F1", "0SEND_F0"), ("1B0", "1SEND_B0", "1RECV_F0")]
"""Where two ranks stand when both send first on one stream: the last compute, the send, and the transfer before it."""


class Fault(ctypes.Structure):
    """It holds from the time `at` on, in the attempt under way. `culprit` is a frozen rank, or DEADLOCK."""

    _fields_ = (("at", ctypes.c_double), ("culprit", ctypes.c_int))


class SimulatedAgent:
    def __init__(self, fault):
        self.fault, self.pace, self.assignments, self.order, self.ordered_at = fault, Pace(), [], None, 0
        self.stacks = {}

    def obey(self, instruction):
        if instruction.HasField("assignments"):
            self.pace.nodes = max(1, instruction.assignments.nodes)
            processes = instruction.assignments.processes
            self.assignments = [
                (a.process, a.rank, a.order.program.training[0].op[0] if a.order.program.training else "")
                for a in processes
            ]
            order = next(((a.job, a.order.attempt, a.order.kind) for a in processes), None)
            if order != self.order:
                self.order, self.ordered_at = order, time.time()
                self.pace.hurry()
        elif instruction.read_stack:
            self.stacks[instruction.read_stack] = pb.StackReading(ranks=[pb.RankStack(note="A stack.")])
            self.pace.hurry()

    @property
    def stuck_s(self):
        return time.time() - self.fault.at if self.ordered_at < self.fault.at else 0

    def hear_ranks(self):
        """What a real agent makes of its ranks' reports."""
        if STANDSTILL_S <= (stuck_s := self.stuck_s) < 1 and self.fault.culprit == DEADLOCK:
            self.pace.hurry_if_affordable()
        elif stuck_s > GAP_S / 2 and any(rank == self.fault.culprit for _, rank, _ in self.assignments):
            self.pace.hurry()

    async def heartbeats(self):
        while True:
            self.pace.sending()
            heartbeat = pb.Heartbeat(interval_s=self.pace.interval_s, stacks=self.stacks)
            self.stacks.clear()
            for process, rank, stage in self.assignments:
                self.describe(heartbeat.processes.add(process=process), rank, stage)
            yield heartbeat
            await self.pace.wait()

    def describe(self, state, rank, stage):
        _, attempt, kind = self.order
        report, stuck_s = state.report, self.stuck_s
        if kind == pb.Order.TRAIN:
            report.CopyFrom(training(attempt, stage, round(time.time() - stuck_s, 1)))
            if rank == 0:
                state.history.append(report.result)
            if stuck_s:
                self.stand_still(state, rank, stuck_s)
            return
        report.attempt, report.kind, report.done, report.phase = attempt, kind, True, "idle"
        if kind == pb.Order.PROBE and rank == 0:
            report.costs_json = COSTS

    def stand_still(self, state, rank, stuck_s):
        report = state.report
        if rank == self.fault.culprit:
            state.silent_s, state.stopped_s = stuck_s, max(0, stuck_s - GAP_S / 2)
            return
        report.phase_s += stuck_s
        report.ClearField("streams")
        if self.fault.culprit == DEADLOCK:
            computed, sending, before = CYCLE[rank % 2]
            report.streams.add(stream="default", started=computed, finished=computed, age_s=stuck_s)
            report.streams.add(stream="side", started=sending, finished=before, age_s=stuck_s)
        else:
            report.phase, report.phase_s = "committing", stuck_s
            report.joined["all"] += 1
            report.waiting_in.CopyFrom(
                pb.CollectiveWait(group="all", purpose="the commit", age_s=stuck_s, number=report.joined["all"])
            )


@lru_cache
def training(attempt, stage, now):
    step, share = divmod(now / STEP_S % 10**6, 1)
    op = f"{stage}F{int(share * 4)}"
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
    )


def run_agents(count, addresses, fault):
    async def one(number, agent):
        await asyncio.sleep(random.uniform(0, count / 200))
        node = pb.Node(name=f"node-{number:04}", instance="1", address="127.0.0.1", slots=SLOTS, cores=SLOTS)
        await Link([*map(Address.parse, addresses)], TOKEN).keep_attached(node, agent.heartbeats, agent.obey)

    async def all_of_them():
        agents = [SimulatedAgent(fault) for _ in range(count)]
        async with asyncio.TaskGroup() as tasks:
            for number, agent in enumerate(agents):
                tasks.create_task(one(number, agent))
            while True:
                await asyncio.sleep(QUICK_REPORT_INTERVAL_S)
                for agent in agents:
                    agent.hear_ranks()

    logging.disable(logging.WARNING)
    gc.set_threshold(100_000, 50, 1000)  # A full collection would silence all agents at once.
    asyncio.run(all_of_them())
