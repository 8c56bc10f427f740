"""One job on four nodes in network namespaces, through a fault every five minutes; and torchrun through the same.

sudo python -m benchmarks.soak [--minutes N] [--fault-every-s S] [--seed S]

A lost node, link or coordinator comes back after a minute, and a full disk is cleared then. torchrun meets the same
faults at the same moments, on a network and a disk of its own. It has a spare node too, and its rendezvous store stands
for the coordinator. The time spent training counts each step once, at the mean time of an undisturbed step, which for
Stageward includes its snapshots and their copies.
"""

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from itertools import pairwise
from pathlib import Path

import psutil

from benchmarks.harness import ROOT, read_lines, workload
from stageward_cli.drill.network import HUB, Network
from stageward_cli.drill.testbed import COORDINATOR, Testbed, kill_with_children, wait_for
from stageward_cli.drill.trials import NODES

FAULTS = ("rank", "node", "link", "disk", "coordinator")
RANKS, OUTAGE_S = 3, 60


def job(output, steps=10**8, **args):
    return {
        "steps": steps,
        "device": "cpu",
        "output": str(output),
        "resume": True,
        "workload": workload("Paced", layers=6, width=256, **args),
        "pipeline": {"ranks": RANKS, "microbatches": 4, "schedule": "1f1b", "layers_per_stage": [2] * RANKS},
        "checkpoint": {"every_steps": 100},
    }


class Torchrun:
    """An elastic agent on each node, and their rendezvous store. An agent that gives up is started again at once."""

    def __init__(self, folder, network, job):
        self._folder, self._network, self._job, self.daemons = folder, network, job, {}

    def start(self, *names):
        addresses = self._network.addresses
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "eth0", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        store = f"import signal, torch; s = torch.distributed.TCPStore('{addresses[HUB]}', 29400, None, True)"
        for name in names:
            words = ["-c", f"{store}; signal.pause()"]
            if name != COORDINATOR:
                words = ["-m", "torch.distributed.run", f"--nnodes={RANKS}", "--max-restarts=100000", "--rdzv-id=soak"]
                words += ["--rdzv-backend=c10d", f"--rdzv-endpoint={addresses[HUB]}:29400", "--rdzv-conf=is_host=0"]
                words += [f"--local-addr={addresses[name]}", "-m", "benchmarks.peer_soak", json.dumps(self._job)]
            inside = self._network.inside(HUB if name == COORDINATOR else name)
            with (self._folder / f"{name}.log").open("a") as log, inside:
                command = [sys.executable, *words]
                self.daemons[name] = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)

    def kill(self, *names):
        for daemon in map(self.daemons.pop, names):
            kill_with_children(daemon.pid)
            daemon.wait()

    def close(self):
        self.kill(*self.daemons)


class Site:
    """One system with its own network, its own small disk, and a log of its updates that is on another."""

    def __init__(self, name, folder, opened):
        self.name, self.folder, self.disk = name, folder / name, folder / name / "disk"
        self.disk.mkdir(parents=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "soak", self.disk], check=True)
        opened.callback(subprocess.run, ["umount", "--lazy", self.disk])
        self.network = opened.enter_context(closing(Network(NODES)))
        self.job = job(self.disk / "output", forward_s=0.02, log=str(self.folder))
        is_ours = name == "Stageward"
        cluster = (
            Testbed(self.folder, NODES, self.network) if is_ours else Torchrun(self.folder, self.network, self.job)
        )
        self.cluster = opened.enter_context(closing(cluster))

    def updates(self, rank=0):
        return read_lines(self.folder / f"rank-{rank}.jsonl")

    def restart_what_has_ended(self):
        for name, daemon in list(self.cluster.daemons.items()):
            if daemon.poll() is not None:
                print(f"  {self.name}: the daemon of {name} has exited by itself, and is started again.", flush=True)
                self.cluster.start(name)

    def harm(self, fault, rank):
        if fault == "rank":
            with suppress(ProcessLookupError):
                os.kill(self.updates(rank)[-1]["pid"], signal.SIGKILL)
        elif fault == "node":
            self.cluster.kill(self._node_of(rank))
        elif fault == "link":
            self.network.cut(self._node_of(rank), {self._node_of(rank - 1 if rank else 1)} - {self._node_of(rank)})
        elif fault == "disk":
            with (self.disk / "ballast").open("wb", buffering=0) as ballast, suppress(OSError):
                while ballast.write(bytes(1 << 20)):
                    pass
        else:
            self.cluster.kill(COORDINATOR)

    def mend(self):
        self.network.heal()
        (self.disk / "ballast").unlink(missing_ok=True)
        self.cluster.start(*(name for name in (COORDINATOR, *NODES) if name not in self.cluster.daemons))

    def _node_of(self, rank):
        """If the rank is not running, this is the node of its number."""
        with suppress(psutil.NoSuchProcess):
            parents = {parent.pid for parent in psutil.Process(self.updates(rank)[-1]["pid"]).parents()}
            return next(name for name, daemon in self.cluster.daemons.items() if daemon.pid in parents)
        return NODES[rank]


def usage(site):
    """The most threads, descriptors and MiB that any process of each kind has."""
    pids = {name: daemon.pid for name, daemon in site.cluster.daemons.items()}
    groups = {COORDINATOR: [pids.pop(COORDINATOR)], "agents": pids.values()}
    groups["ranks"] = [site.updates(rank)[-1]["pid"] for rank in range(RANKS)]
    for group, pids in groups.items():
        seen = [(p.num_threads(), p.num_fds(), p.memory_info().rss >> 20) for p in map(psutil.Process, pids)]
        yield "{} {}, {}, {}".format(group, *map(max, zip(*seen, strict=True)))


def share_training(site, began, ended, strikes):
    """Count each step once, at the mean time of those that nothing has disturbed. Say what each fault has cost."""
    finished = {}
    for update in site.updates():
        finished.setdefault(update["step"], update["time"])
    times = [began, *(at for at in finished.values() if began < at < ended), ended]
    gaps = [later - earlier for earlier, later in pairwise(times)]
    limit_s = 2 * statistics.median(gaps)
    step_s = statistics.mean(gap for gap in gaps if gap < limit_s)
    stalls, costs = [(start + step_s, end) for start, end in pairwise(times) if end - start >= limit_s], {}
    for (struck, fault), (until, _) in pairwise([*strikes, (ended, "")]):
        lost_s = sum(max(0, min(end, until) - max(start, struck)) for start, end in stalls)
        costs.setdefault(fault, []).append(round(lost_s, 1))
    steps = len(times) - 2
    print(f"{site.name}: {steps * step_s / (ended - began):.2%} of the time training, {steps} steps of {step_s:.3f} s.")
    print(f"  Seconds lost from each fault until the next: {costs}")


def has_equal_bits(site, id):
    client = site.cluster.client
    record = client.wait(client.stop(id)["id"])
    for incident in record["incidents"]:
        print(f"  {incident['finding'].splitlines()[0]} {incident['outcome']}")
    steps = [line["step"] for line in read_lines(site.disk / "output/metrics.jsonl")]
    outputs = site.disk / "output", site.folder / "undisturbed"
    for output in outputs:  # A job that was stopped has yet to write its model.
        assert client.wait(client.submit(job(output, steps=record["step"]))["id"])["state"] == "succeeded"
    ours, undisturbed = ((output / "model.safetensors").read_bytes() for output in outputs)
    return ours == undisturbed and steps == list(range(1, record["step"] + 1))


def soak(sites, minutes, every_s, pick):
    def wait_until(moment):
        while time.time() < moment:
            time.sleep(0.5)
            for site in sites:
                site.restart_what_has_ended()

    began, strikes, faults = time.time(), [], []
    for number in range(int(60 * minutes / every_s)):
        wait_until(began + (number + pick.uniform(0.2, 0.4)) * every_s)
        faults = faults or pick.sample(FAULTS, len(FAULTS))
        fault, rank = faults.pop(), pick.randrange(RANKS)
        print(f"{time.time() - began:5.0f} s. Threads, descriptors, MiB: {'; '.join(usage(sites[0]))}. Now: {fault}")
        sys.stdout.flush()
        strikes.append((time.time(), fault))
        for site in sites:
            site.harm(fault, rank)
        wait_until(time.time() + min(OUTAGE_S, every_s / 3))
        for site in sites:
            site.mend()
    wait_until(ended := began + 60 * minutes)
    print(f"{ended - began:5.0f} s. Threads, descriptors, MiB: {'; '.join(usage(sites[0]))}.")
    for site in sites:
        share_training(site, began, ended, strikes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--fault-every-s", type=float, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory(prefix="stageward-soak-") as folder, ExitStack() as opened:
        ours, peer = (Site(name, Path(folder), opened) for name in ("Stageward", "torchrun"))
        peer.mend()
        ours.cluster.restore()
        id = ours.cluster.client.submit(ours.job)["id"]
        wait_for(lambda: all(len(site.updates()) > 20 for site in (ours, peer)))
        soak([ours, peer], options.minutes, options.fault_every_s, random.Random(options.seed))
        peer.cluster.close()
        print(f"Equal bits, and each step once in the metrics: {has_equal_bits(ours, id)}")
