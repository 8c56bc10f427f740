"""Step time and memory against `torch.distributed.pipelining`, in turns within one run, with heartbeats on.

python -m benchmarks.training [tiny] [distilgpt2] [words] [compiled] [head] [memory] [--device cuda] [--rounds N]

Both sides have the same layers, data, optimizer and allocator settings. A ratio is the median of the rounds, and memory
is the peak of the largest rank, without snapshots. `tiny` has ops of about 50 microseconds, so it shows the cost of
Stageward's Python: seeding, packing messages, the sums that locate a NaN, and the commit.

oneDNN is off on both sides, since a GPU gains nothing from it. `--onednn` leaves it on.
"""

import argparse
import os
import statistics
from collections import defaultdict
from itertools import groupby

from benchmarks.harness import ROOT, bench, workload

PEER, BARE_LOOP = "benchmarks.peer_pipelining", "benchmarks.peer_bare_loop"


def turn_off_onednn():
    """This holds for the processes that are started from now on."""
    folders = [str(ROOT / "benchmarks/without_onednn"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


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
    job, results = tiny_job(device), defaultdict(list)
    peers = {"the peer": (PEER, {})}
    if device == "cpu":
        peers |= {"a bare loop on gloo": (BARE_LOOP, {}), "a bare loop on a socket": (BARE_LOOP, {"BARE_SOCKETS": "1"})}
    for _ in range(rounds):
        for name, (module, environment) in peers.items():
            results[name].append((summary(runs.stageward(job), 20), summary(runs.peer(module, job, **environment), 20)))
    for name, pairs in results.items():
        report(f"8 x Linear(64), 1f1b, against {name}", *zip(*pairs, strict=True))


def gpt2_job(device, cut=None, steps=7, microbatches=8, **args):
    args = {"text": [str(path) for path in sorted(ROOT.glob("core/stageward/*.py"))], "sequence_length": 64} | args
    pipeline = {"ranks": 2, "microbatches": microbatches} | (
        {"schedule": "1f1b", "layers_per_stage": cut} if cut else {}
    )
    source = {"huggingface": "distilbert/distilgpt2", "args": args}
    return {"steps": steps, "device": device, "workload": source, "pipeline": pipeline}


def errors_of(plan, seconds, peak):
    errors = plan["predicted_step_s"] / seconds - 1, plan["predicted_peak_memory_mb"] / peak - 1
    return "the predicted step time is off by {:+.1%}, and the peak by {:+.1%}".format(*errors)


def run_and_compare_with_prediction(runs, job):
    seconds, peak = summary(runs.stageward(job), 2)
    plan = runs.record["plan"]
    print(f"  {plan['layers_per_stage']} on {plan['rank_of_stage']}: {errors_of(plan, seconds, peak)}", flush=True)
    return seconds, peak


def as_the_peer_takes_it(plan):
    """Return a cut that puts each layer on the rank that the plan does, with the peer's schedules for that shape."""
    stages = groupby(zip(plan["layers_per_stage"], plan["rank_of_stage"], strict=True), key=lambda stage: stage[1])
    match [sum(count for count, _ in neighbours) for _, neighbours in stages]:
        case [_, _] as cut:
            return cut, ("1F1B", "InterleavedZeroBubble")
        case [first, middle, last] if middle > 1:
            return [first, middle // 2, middle - middle // 2, last], ("ZBVZeroBubble", "DualPipeV")
        case [_, _, _, _] as cut:
            return cut, ("Interleaved1F1B", "InterleavedZeroBubble")
    return None, ()


def distilgpt2(runs, device, rounds):
    even, results = gpt2_job(device, [4, 4]), defaultdict(list)
    for _ in range(rounds):
        same = run_and_compare_with_prediction(runs, even)
        theirs = summary(runs.peer(PEER, even | {"steps": 5}), 1)
        auto = run_and_compare_with_prediction(runs, gpt2_job(device))
        results["1f1b on the same cut"].append((same, theirs))
        results["auto, against the even cut"].append((auto, theirs))
        cut, schedules = as_the_peer_takes_it(runs.record["plan"])
        tried = [
            (summary(runs.peer(PEER, gpt2_job(device, cut, 4), PEER_SCHEDULE=name), 1), name) for name in schedules
        ]
        print(f"  the peer on {cut}: {[(name, round(result[0], 2)) for result, name in tried]}", flush=True)
        if tried:
            results["auto, against the peer's best schedule on our cut"].append((auto, min(tried)[0]))
        lent = summary(runs.peer(PEER, even | {"steps": 5}, PEER_PRODUCTS="1"), 1)
        results["1f1b on the same cut, if the peer is lent our products"].append((same, lent))
    for name, pairs in results.items():
        report(f"distilgpt2, {name}", *zip(*pairs, strict=True))


def words(runs, device, rounds):
    """A small GPT with an untied head of 32,000 words, which is most of its work."""
    args = {"blocks": 4, "width": 256, "length": 128, "vocabulary": 32_000}
    source = {"python": f"{ROOT}/benchmarks/gpt.py:Chain", "args": args}
    pipeline = {"ranks": 2, "microbatches": 8, "schedule": "1f1b", "layers_per_stage": [3, 3]}
    job = {"steps": 6, "device": device, "workload": source, "pipeline": pipeline}
    pairs = [(summary(runs.stageward(job), 2), summary(runs.peer(PEER, job), 2)) for _ in range(rounds)]
    report("a head of 32,000 words, 1f1b on the same cut", *zip(*pairs, strict=True))


def compiled(runs, device, rounds):
    job = gpt2_job(device, [4, 4], steps=6) | {"compile": True}
    pairs = [(summary(runs.stageward(job), 2), summary(runs.peer(PEER, job), 2)) for _ in range(rounds)]
    report("distilgpt2, 1f1b on the same cut, both compiled", *zip(*pairs, strict=True))


def head(runs, device, rounds):
    """The last stage is the largest rank. It has one block, and the head."""
    for width in (256, 768):
        config = {"vocab_size": 128_000, "n_positions": 2048, "n_embd": width, "n_head": 4, "n_layer": 2}
        job = gpt2_job(device, [2, 2], 2, 2, sequence_length=2048, from_scratch=True, config=config)
        ours, theirs = summary(runs.stageward(job), 1), summary(runs.peer(PEER, job), 1)
        report(f"2,048 tokens, a vocabulary of 128,000 and a width of {width}", [ours], [theirs])


def memory(runs, device, rounds):
    peaks = [line["peak_memory_mb"] for line in runs.stageward(tiny_job(device, steps=2000, microbatches=8))]
    print(f"peak memory after 100 steps {peaks[99]:.1f} MiB, after 2,000 {peaks[-1]:.1f} MiB")
    for count in (8, 80):
        job = tiny_job(device, steps=4, microbatches=count, rows=4096)
        ours, theirs = (lines[-1]["peak_memory_mb"] for lines in (runs.stageward(job), runs.peer(PEER, job)))
        print(f"{count} micro-batches of 1 MiB: {ours:.0f} MiB, the peer {theirs:.0f} MiB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (tiny, distilgpt2, words, compiled, head, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="cuda needs two GPUs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--onednn", action="store_true", help="let both sides use oneDNN")
    options = parser.parse_args()
    if not options.onednn:
        turn_off_onednn()
    with bench() as runs:
        for name in options.parts or parts:
            parts[name](runs, options.device, options.rounds)
