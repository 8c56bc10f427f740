"""A real coordinator and its standby on Redis, following jobs that fill a cluster of simulated agents.

python -m benchmarks.scale [--agents 51 2048] [--seconds 20]

One job fills the cluster. A rank freezes, the leader is killed, and then a second job deadlocks. The agents share a
few processes, which need more of a core than the coordinator. `--agents 8192` is 65,536 ranks, and takes some minutes.
"""

import argparse
import math
import multiprocessing
import re
import statistics
import tempfile
import time
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

import psutil

from benchmarks.harness import workload
from benchmarks.simulated_agents import DEADLOCK, LAYERS, SLOTS, Fault, run_agents
from stageward_cli.client import Client
from stageward_cli.main import allow_many_sockets
from stageward_proto.timing import heartbeat_interval_s
from tests.support.harness import PLANS, wait_until
from tests.support.processes import TOKEN, Daemons, RedisServer, answers, free_port

AGENTS_IN_A_PROCESS = 2048
UNSAFE = {"plan": str(PLANS / "deadlock-1f1b-both-send-first-on-one-stream.json"), "allow_unsafe": True}


class Cluster:
    """The daemons of one measurement. `ending` kills them."""

    def __init__(self, agents, ending):
        self.agents, folder = agents, Path(ending.enter_context(tempfile.TemporaryDirectory()))
        redis, daemons = RedisServer(folder), Daemons(folder)
        redis.start()
        ending.callback(redis.kill)
        ending.callback(lambda: [process.kill() for process in daemons.processes])
        self.leader, self.http = psutil.Process(daemons.coordinator("--redis", redis.url).pid), daemons.http
        http, grpc = (f"127.0.0.1:{free_port()}" for _ in range(2))
        standby = daemons.start("coordinator", "--http", http, "--grpc", grpc, "--redis", redis.url)
        self.standby = psutil.Process(standby.pid)
        self.standby_log = standby.log
        self.client = Client(f"{daemons.http},{http}", TOKEN)
        context = multiprocessing.get_context("spawn")
        self.fault = context.RawValue(Fault)
        processes = math.ceil(agents / AGENTS_IN_A_PROCESS)
        for first in range(processes):
            arguments = (range(first, agents, processes), [daemons.grpc, grpc], self.fault)
            simulation = context.Process(target=run_agents, args=arguments, daemon=True)
            simulation.start()
            ending.callback(simulation.kill)
        self.until_all_have_attached(daemons.processes[0].log)

    def until_all_have_attached(self, log):
        """This reads a coordinator's log, as listing thousands of nodes again and again would keep it busy."""
        until(lambda: len(set(re.findall(r"Node (\S+) has attached", log.read_text()))) == self.agents, pause_s=0.1)

    def start(self, **pipeline):
        sizes = {"pipeline": pipeline, "data_parallel": {"ranks": self.agents * SLOTS // pipeline["ranks"]}}
        id = self.client.submit({"steps": 10**7, "workload": workload("Linears"), "device": "cpu", **sizes})["id"]
        until(lambda: self.client.job(id)["step"])
        time.sleep(3 + heartbeat_interval_s(self.agents))
        return id

    def watch(self, id, seconds):
        began, used_s, latencies = time.time(), sum(self.leader.cpu_times()[:2]), []
        while time.time() - began < seconds:
            asked = time.perf_counter()
            self.client.job(id)
            latencies.append(time.perf_counter() - asked)
            time.sleep(0.05)
        cores = (sum(self.leader.cpu_times()[:2]) - used_s) / (time.time() - began)
        print(
            f"  {cores:.2f} cores, and job reads take {statistics.quantiles(latencies, n=100)[98] * 1000:.0f} ms at p99"
        )

    def plant(self, id, culprit):
        planted_at = time.time()
        self.fault.culprit = culprit
        self.fault.at = planted_at
        incident = until(lambda: [each for each in self.client.job(id)["incidents"] if each["resumed_at"]])[0]
        detected, resumed = (datetime.fromisoformat(incident[key]).timestamp() for key in ("detected_at", "resumed_at"))
        self.fault.at = 0
        assert incident["rank"] == (None if culprit == DEADLOCK else culprit), incident
        print(f"  {incident['kind']} after {detected - planted_at:.2f} s, recovered in {resumed - detected:.1f} s")

    def fail_over(self, id):
        memory, killed_at = self.leader.memory_info().rss, time.time()
        self.leader.kill()
        self.leader = self.standby
        self.until_all_have_attached(self.standby_log)
        attached_s = time.time() - killed_at
        step = self.client.job(id)["step"]
        until(lambda: self.client.job(id)["step"] > step)
        stepped_s = time.time() - killed_at
        print(
            f"  {memory >> 20} MiB. A standby has all agents after {attached_s:.1f} s, a step after {stepped_s:.1f} s"
        )


def until(condition, pause_s=0.2):
    return wait_until(lambda: time.sleep(pause_s) or answers(condition), timeout_s=300)


def measure(cluster, seconds):
    id = cluster.start(ranks=LAYERS, schedule="1f1b")
    cluster.watch(id, seconds)
    cluster.plant(id, cluster.agents * SLOTS * 5 // 7)
    cluster.fail_over(id)
    cluster.watch(id, seconds)
    alerts = len(cluster.client.alerts())
    cluster.client.delete(id, force=True)
    cluster.plant(cluster.start(ranks=2, microbatches=4, **UNSAFE), DEADLOCK)
    print(
        f"  {cluster.leader.memory_info().rss >> 20} MiB, and {alerts + len(cluster.client.alerts()) - 2} false alarms"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, nargs="+", default=[51, 2048])
    parser.add_argument("--seconds", type=int, default=20)
    options = parser.parse_args()
    allow_many_sockets()
    for count in options.agents:
        print(f"{count * SLOTS} ranks on {count} agents:")
        with ExitStack() as stack:
            measure(Cluster(count, stack), options.seconds)
