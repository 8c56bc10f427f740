"""`stageward launch --keep-state` against torchrun with a checkpoint every 100 steps, on the same Trainer script.

python -m benchmarks.kept_state [--fault-step N] [--rows N] [rank] [node] [preemption]

Two nodes on this machine have one rank each. A killed node's launcher is started again at once, as are both after a
preemption. The lost time is by how much the first new step after the fault comes late. The
default step of the fault is halfway between two checkpoints, so that torchrun loses what it does on average.
"""

import argparse
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.harness import ROOT
from stageward_cli.drill.testbed import kill_with_children

OURS = ["stageward_cli", "launch", "--keep-state"]
PEER = ["torch.distributed.run", "--local-addr=127.0.0.1"]
STEPS_AFTER_FAULT = 5
PATIENCE_S = 900


class Result(NamedTuple):
    steps_again: int
    lost_s: float
    step_s: float
    """The mean time of a step before the fault, with all saving."""
    weights: str


class Launch:
    """The two launchers of one job."""

    def __init__(self, launcher, folder, arguments):
        self._launcher = launcher
        self._folder = folder
        self._arguments = arguments
        self.nodes = {}
        self._port = 0

    def start(self, *numbers):
        if 0 in numbers:
            with socket.create_server(("127.0.0.1", 0)) as listener:
                self._port = listener.getsockname()[1]
        # The peer's own store keeps the keys of earlier attempts, on which gloo trips at a restart.
        variables = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "OMP_NUM_THREADS": "1"}
        for number in numbers:
            flags = ["--nnodes=2", "--max-restarts=3", "--rdzv-backend=c10d", f"--rdzv-conf=is_host={int(number == 0)}"]
            flags += [f"--rdzv-endpoint=127.0.0.1:{self._port}", "--rdzv-id=benchmark"]
            command = [
                sys.executable,
                "-m",
                *self._launcher,
                *flags,
                ROOT / "benchmarks/trainer_script.py",
                *map(str, self._arguments),
            ]
            with (self._folder / f"node-{number}.log").open("a") as log:
                self.nodes[number] = subprocess.Popen(
                    command, cwd=self._folder, env=os.environ | variables, stdout=log, stderr=log
                )

    def finished_steps(self, rank=0):
        with suppress(FileNotFoundError):
            lines = (self._folder / f"rank-{rank}.jsonl").read_text().split("\n")[:-1]
            return [json.loads(line) for line in lines]
        return []

    def wait(self):
        return [node.wait(PATIENCE_S) for node in self.nodes.values()]


def kill_rank(launch):
    on_second_node = {process.pid for process in psutil.Process(launch.nodes[1].pid).children(recursive=True)}
    (pid,) = on_second_node & {launch.finished_steps(rank)[-1]["pid"] for rank in range(2)}
    os.kill(pid, signal.SIGKILL)


def kill_node(launch):
    kill_with_children(launch.nodes[1].pid)
    launch.nodes[1].wait()
    launch.start(1)


def preempt(launch):
    for node in launch.nodes.values():
        node.terminate()
    launch.wait()
    launch.start(0, 1)


def run(launcher, fault, fault_step, rows):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        launch = Launch(launcher, folder, [fault_step + STEPS_AFTER_FAULT, rows])
        try:
            launch.start(0, 1)
            while len(launch.finished_steps()) < fault_step:
                assert launch.nodes[0].poll() is None, (folder / "node-0.log").read_text()
                time.sleep(0.02)
            if fault:
                fault(launch)
            assert launch.wait() == [0, 0], (folder / "node-0.log").read_text()
        finally:
            for node in launch.nodes.values():
                if node.poll() is None:
                    kill_with_children(node.pid)
        steps = launch.finished_steps()
        before = [line for line in steps if line["pid"] == steps[0]["pid"]]
        step_s = (before[fault_step - 1]["time"] - before[0]["time"]) / (fault_step - 1)
        next_step = next((line for line in steps if line["step"] > before[-1]["step"]), None)
        lost_s = next_step["time"] - before[-1]["time"] - step_s if next_step else 0.0
        return Result(len(steps) - steps[-1]["step"], lost_s, step_s, (folder / "weights").read_text())


def main(faults, fault_step, rows):
    undisturbed = run(PEER, None, fault_step, rows)
    ratios = []
    for name, fault in faults.items():
        ours = run(OURS, fault, fault_step, rows)
        theirs = run(PEER, fault, fault_step, rows)
        ratios.append(ours.step_s / theirs.step_s)
        print(
            f"{name}: {ours.steps_again} steps again and {ours.lost_s:.1f} s lost, torchrun {theirs.steps_again} and "
            f"{theirs.lost_s:.1f} s: {ours.lost_s / theirs.lost_s:.2f} of its time. Equal bits: "
            f"{ours.weights == undisturbed.weights}, torchrun {theirs.weights == undisturbed.weights}.",
            flush=True,
        )
    listed = ", ".join(f"{ratio:.3f}" for ratio in ratios)
    print(f"A step of {undisturbed.step_s:.2f} s takes {statistics.median(ratios):.3f} of torchrun's time ({listed}).")


if __name__ == "__main__":
    known = {"rank": kill_rank, "node": kill_node, "preemption": preempt}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*", default=list(known))
    parser.add_argument("--fault-step", type=int, default=150)
    parser.add_argument("--rows", type=int, default=16, help="In each rank's batch. This sets the time of a step.")
    arguments = parser.parse_args()
    main({name: known[name] for name in arguments.faults}, arguments.fault_step, arguments.rows)
