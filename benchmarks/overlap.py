"""What overlap hides on a slow link, against DDP with ZeroRedundancyOptimizer; and the tensor all-reduce's stream.

python -m benchmarks.overlap [--mbit 1000] [--rounds N]

It moves into a network namespace of its own, whose loopback it slows down. That needs `unshare` and `tc`.
"""

import argparse
import os
import statistics
import subprocess
import sys

from benchmarks.harness import bench, workload
from benchmarks.training import typical

JOB = {
    "steps": 6,
    "device": "cpu",
    "workload": workload("Blocks", layers=8, width=512, rows=1024),
    "pipeline": {"ranks": 1, "microbatches": 1, "schedule": "1f1b"},
}


def waited(lines, kind):
    return statistics.median(line["waited_s"][kind] for line in lines[2:])


def sharded(runs, rounds):
    for _ in range(rounds):
        sizes = {"ranks": 2, "bucket_mb": 2.1}
        theirs = typical(runs.peer("benchmarks.peer_zero", JOB | {"data_parallel": sizes}), 2)
        for sharding in ("broadcast", "allgather"):
            off, on = (
                runs.stageward(JOB | {"data_parallel": sizes | {"sharding": sharding, "overlap": o}})
                for o in (False, True)
            )
            exposed, whole = waited(on, "parameters"), waited(off, "parameters")
            print(
                f"{sharding}: overlap hides {1 - exposed / whole:.0%} of a sync of {whole:.3f} s. A step takes "
                f"{typical(on, 2):.3f} s, {typical(off, 2):.3f} s without overlap, "
                f"and {typical(on, 2) / theirs:.2f} of the peer's",
                flush=True,
            )


def tensor(runs, rounds):
    for _ in range(rounds):
        compute, side = (
            runs.stageward(JOB | {"tensor_parallel": {"ranks": 2, "backward_stream": s}}) for s in ("default", "side")
        )
        print(
            f"tensor all-reduce: a step takes {typical(compute, 2):.3f} s on the compute stream, "
            f"{typical(side, 2):.3f} s on a side stream"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbit", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:
        os.execvp("unshare", ["unshare", "-rn", sys.executable, "-m", "benchmarks.overlap", "--inside", *sys.argv[1:]])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(
        f"tc qdisc add dev lo root tbf rate {options.mbit}mbit burst 512kb latency 200ms".split(), check=True
    )
    with bench() as runs:
        sharded(runs, options.rounds)
        tensor(runs, options.rounds)
