"""Step time and memory against `torch.distributed.pipelining`, in turns within one run, with heartbeats on.

python -m benchmarks.training [tiny] [distilgpt2] [memory] [--device cuda] [--rounds N]
"""

import argparse
import statistics

from benchmarks.harness import ROOT, bench, workload

PEER = "benchmarks.peer_pipelining"


def typical(lines, skip):
    return statistics.median(line["seconds"] for line in lines[skip:])


def report(title, ours, theirs):
    """Each is a list of (step time, peak memory), with one entry for each round."""
    ratios = [a[0] / b[0] for a, b in zip(ours, theirs, strict=True)]
    times, memories = (
        [statistics.median(entry[column] for entry in side) for side in (ours, theirs)] for column in (0, 1)
    )
    print(
        f"{title}: step time {statistics.median(ratios):.3f} of the peer's ({min(ratios):.3f} to {max(ratios):.3f}; "
        f"{times[0]:.4g} s against {times[1]:.4g} s), peak memory {memories[0]:.0f} against {memories[1]:.0f} MiB",
        flush=True,
    )


def summary(lines, skip):
    return typical(lines, skip), lines[-1]["peak_memory_mb"]


def tiny_job(device, steps=200, microbatches=32, **args):
    pipeline = {"ranks": 2, "microbatches": microbatches, "schedule": "1f1b", "layers_per_stage": [4, 4]}
    return {"steps": steps, "device": device, "workload": workload("Linears", **args), "pipeline": pipeline}


def tiny(runs, device, rounds):
    job = tiny_job(device)
    pairs = [(summary(runs.stageward(job), 20), summary(runs.peer(PEER, job), 20)) for _ in range(rounds)]
    report("8 x Linear(64), 1f1b", *zip(*pairs, strict=True))


def distilgpt2(runs, device, rounds):
    args = {"text": [str(path) for path in sorted(ROOT.glob("core/stageward/*.py"))], "sequence_length": 64}
    job = {"steps": 8, "device": device, "workload": {"huggingface": "distilbert/distilgpt2", "args": args}}
    even = job | {"pipeline": {"ranks": 2, "microbatches": 8, "schedule": "1f1b", "layers_per_stage": [4, 4]}}
    auto = job | {"pipeline": {"ranks": 2, "microbatches": 8}}
    results = {"1f1b, the same cut": [], "auto": [], "peer": [], "peer with huge pages": []}
    for _ in range(rounds):
        for name, ours in (("1f1b, the same cut", even), ("auto", auto)):
            results[name].append(summary(runs.stageward(ours), 1))
            plan = runs.record["plan"]
            error = plan["predicted_step_s"] / results[name][-1][0] - 1
            print(
                f"  {name}: {plan['layers_per_stage']} on {plan['rank_of_stage']}, prediction off by {error:+.1%}",
                flush=True,
            )
        results["peer"].append(summary(runs.peer(PEER, even), 1))
        # Stageward sets this for its ranks, and a user of the peer could too.
        results["peer with huge pages"].append(summary(runs.peer(PEER, even, THP_MEM_ALLOC_ENABLE="1"), 1))
    for peer in ("peer", "peer with huge pages"):
        for name in ("1f1b, the same cut", "auto"):
            report(f"distilgpt2, {name}, against the {peer}", results[name], results[peer])


def memory(runs, device, rounds):
    peaks = [line["peak_memory_mb"] for line in runs.stageward(tiny_job(device, steps=2000, microbatches=8))]
    print(f"peak memory after 100 steps {peaks[99]:.1f} MiB, after 2,000 {peaks[-1]:.1f} MiB")
    for count in (8, 80):
        job = tiny_job(device, steps=4, microbatches=count, rows=4096)
        ours, theirs = (lines[-1]["peak_memory_mb"] for lines in (runs.stageward(job), runs.peer(PEER, job)))
        print(f"{count} micro-batches of 1 MiB: {ours:.0f} MiB, the peer {theirs:.0f} MiB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (tiny, distilgpt2, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="cuda needs two GPUs")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with bench() as runs:
        for name in options.parts or parts:
            parts[name](runs, options.device, options.rounds)
