"""From SIGKILL to the next finished step, against `torchrun --max-restarts`; and what heartbeats cost.

python -m benchmarks.recovery [--rounds N]
"""

import argparse
import os
import signal
import statistics
import time
import timeit

from benchmarks.harness import bench, read_lines
from benchmarks.training import PEER, tiny_job
from stageward_proto import control_pb2 as pb
from stageward_worker.rank.monitoring.progress import Progress


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def kill_and_time(log):
    """Rank 1 notes each update. The probe's updates are of step 1, so only later ones count."""
    path = log / "rank-1.jsonl"
    victim = wait_for(lambda: [line for line in read_lines(path) if line["step"] > 30])[-1]["pid"]
    killed_at = time.time()
    os.kill(victim, signal.SIGKILL)
    return wait_for(lambda: [line for line in read_lines(path) if line["pid"] != victim])[0]["time"] - killed_at


def restarts(runs, rounds):
    ours, theirs = [], []
    for _ in range(rounds):
        id = runs.submit(tiny_job("cpu", steps=10**6, microbatches=8, log=str(log := runs.scratch())))
        ours.append(kill_and_time(log))
        runs.client.wait(runs.client.stop(id)["id"])
        job = tiny_job("cpu", steps=10**6, microbatches=8, log=str(log := runs.scratch()))
        process, _ = runs.torchrun(PEER, job, 2, "--max-restarts=1")
        try:
            theirs.append(kill_and_time(log))
        finally:
            process.terminate()
            process.wait()
    mine, peers = statistics.median(ours), statistics.median(theirs)
    print(f"SIGKILL to the next finished step: {mine:.2f} s, torchrun {peers:.2f} s, {peers / mine:.1f} times sooner")


def heartbeats(runs):
    """Processor time, as a difference of step times would drown in noise. This process is the coordinator and agent."""
    id = runs.submit(tiny_job("cpu", steps=10**6, log=str(log := runs.scratch())))
    wait_for(lambda: len(read_lines(log / "rank-0.jsonl")) > 50)
    began, control_s = time.time(), time.process_time()
    time.sleep(15)
    control_share = (time.process_time() - control_s) / (time.time() - began)
    runs.client.wait(runs.client.stop(id)["id"])
    lines = [line for line in read_lines(log / "rank-0.jsonl") if began < line["time"] < began + 15]
    elapsed = lines[-1]["time"] - lines[0]["time"]
    threads_share = (lines[-1]["reporting_s"] - lines[0]["reporting_s"]) / elapsed

    progress = Progress(pb.Order())

    def track_a_step():
        progress.begin_round((), (), None, evaluating=False)
        for _ in range(2 * 128):  # The start and the end of each op.
            time.perf_counter()
        with progress.waiting_for_peers("all", "the commit"):
            progress.note(result=pb.StepResult(seconds=1))

    inline_share = timeit.timeit(track_a_step, number=1000) / 1000 * len(lines) / elapsed
    print(
        f"Of a step of {elapsed / len(lines) * 1000:.1f} ms: tracking {inline_share:.2%}, the rank's reporting threads "
        f"{threads_share:.2%}. Besides, the agent and the coordinator together use {control_share:.2%} of one core."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    with bench() as runs:
        restarts(runs, parser.parse_args().rounds)
        heartbeats(runs)
