"""One real coordinator, following a job on simulated agents that speak the real protocol.

python -m benchmarks.scale [--agents 512 51] [--seconds 20]

The agents share this process, and use the real link. Their ranks are reports made up from the plan: they step
along, until one is planted as frozen.
"""

import argparse
import asyncio
import multiprocessing
import statistics
import tempfile
import time
from datetime import datetime
from pathlib import Path

import psutil

from benchmarks.harness import workload
from stageward.addresses import Address
from stageward.plans.costs import Costs, unit_costs
from stageward_cli.main import allow_many_sockets
from stageward_proto import control_pb2 as pb
from stageward_proto.timing import HEARTBEAT_INTERVAL_S
from stageward_worker.agent.link import Link
from tests.support.harness import wait_until
from tests.support.processes import TOKEN, Daemons

SLOTS, PIPELINE, STEP_S = 8, 8, 2.0
COSTS = Costs(layers=unit_costs(PIPELINE, STEP_S / 24).layers).model_dump_json()


class SimulatedAgent:
    def __init__(self, name, culprit, frozen_at):
        self.name, self.culprit, self.frozen_at, self.assignments = name, culprit, frozen_at, []

    def obey(self, instruction):
        if instruction.HasField("assignments"):
            self.assignments = [
                (a.process, a.rank, a.order, [e.op for e in a.order.program.training if "_" not in e.op])
                for a in instruction.assignments.processes
            ]

    async def heartbeats(self):
        while True:
            yield pb.Heartbeat(processes=[self.state(*assignment) for assignment in self.assignments])
            await asyncio.sleep(HEARTBEAT_INTERVAL_S)

    def state(self, process, rank, order, computes):
        if order.kind != pb.Order.TRAIN:
            costs = COSTS if order.kind == pb.Order.PROBE and rank == 0 else ""
            report = pb.Report(attempt=order.attempt, kind=order.kind, done=True, phase="idle", costs_json=costs)
            return pb.ProcessState(process=process, report=report)
        now = time.time()
        frozen_s = now - self.frozen_at.value if self.frozen_at.value and rank == self.culprit else 0
        step, share = divmod((now - frozen_s) / STEP_S % 10**6, 1)
        index = int(share * len(computes))
        streams = [
            pb.Position(
                stream="default",
                started=computes[index],
                finished=computes[index - 1] if index else "",
                age_s=0.1,
                computes=True,
            )
        ]
        streams += [pb.Position(stream=stream, age_s=0.1) for stream in ("send", "recv")]
        result = pb.StepResult(
            commit=pb.Commit(step=int(step), loss=1, count=8), seconds=STEP_S, compute_s=STEP_S, longest_op_s=0.2
        )
        report = pb.Report(
            attempt=order.attempt,
            kind=order.kind,
            phase="training",
            phase_s=share * STEP_S,
            step=int(step) + 1,
            round=int(step),
            streams=streams,
            joined={"all": int(step)},
            steady_s=100,
            resumed_step=0,
            result=result,
        )
        return pb.ProcessState(
            process=process,
            report=report,
            silent_s=frozen_s,
            stopped_s=max(0, frozen_s - 0.3),
            history=[result] * (rank == 0),
        )


def run_agents(count, address, culprit, frozen_at):
    async def one(number):
        await asyncio.sleep(number / count * 2)
        agent = SimulatedAgent(f"node-{number:03}", culprit, frozen_at)
        node = pb.Node(name=agent.name, instance="1", address="127.0.0.1", slots=SLOTS, cores=SLOTS)
        await Link([Address.parse(address)], TOKEN).keep_attached(node, agent.heartbeats, agent.obey)

    async def all_of_them():
        await asyncio.gather(*map(one, range(count)))

    asyncio.run(all_of_them())


def measure(agents, seconds, daemons, while_running=lambda id: None):
    coordinator, client = psutil.Process(daemons.coordinator().pid), daemons.client
    context = multiprocessing.get_context("spawn")
    culprit, frozen_at = agents * SLOTS * 5 // 7, context.RawValue("d", 0)
    simulation = context.Process(target=run_agents, args=(agents, daemons.grpc, culprit, frozen_at), daemon=True)
    simulation.start()
    try:
        wait_until(lambda: time.sleep(0.5) or sum(node["state"] == "ready" for node in client.nodes()) == agents)
        sizes = {"pipeline": {"ranks": PIPELINE, "schedule": "1f1b"}, "data_parallel": {"ranks": agents}}
        id = client.submit({"steps": 10**7, "workload": workload("Linears"), "device": "cpu", **sizes})["id"]
        wait_until(lambda: client.job(id)["step"])
        time.sleep(3)
        while_running(id)
        began, used_s, latencies = time.time(), sum(coordinator.cpu_times()[:2]), []
        while time.time() - began < seconds:
            asked = time.perf_counter()
            client.job(id)
            latencies.append(time.perf_counter() - asked)
            time.sleep(0.05)
        cores = (sum(coordinator.cpu_times()[:2]) - used_s) / (time.time() - began)
        false_alarms, frozen_at.value = len(client.alerts()), time.time()
        incident = wait_until(lambda: time.sleep(0.1) or client.job(id)["incidents"])[0]
        detect_s = datetime.fromisoformat(incident["detected_at"]).timestamp() - frozen_at.value
        print(
            f"{agents * SLOTS} ranks on {agents} agents: {cores:.2f} cores, {coordinator.memory_info().rss >> 20} MiB, "
            f"reads p99 {statistics.quantiles(latencies, n=100)[98] * 1000:.0f} ms, {false_alarms} false alarms, "
            f"{incident['kind']} on rank {incident['rank']} (planted: {culprit}) after {detect_s:.2f} s"
        )
    finally:
        simulation.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, nargs="+", default=[51, 512])
    parser.add_argument("--seconds", type=int, default=20)
    options = parser.parse_args()
    allow_many_sockets()
    for count in options.agents:
        with tempfile.TemporaryDirectory() as folder:
            daemons = Daemons(Path(folder))
            try:
                measure(count, options.seconds, daemons)
            finally:
                for process in daemons.processes:
                    process.kill()
