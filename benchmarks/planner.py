"""`schedule: auto` against PyTorch's built-in schedules, in the simulator, and the cost of planning.

python -m benchmarks.planner [--random N] [--solve SECONDS]

`--solve` needs the `benchmarks` extra. It gives a solver that long to raise the bound of each small profile.

Plans are furthest from the lower bound with one or two micro-batches for each rank, where filling and draining the
pipeline is much of the step. Those profiles are too large for the solver.
"""

import argparse
import random
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.torch_schedules import built_in_schedules
from stageward.planner.auto import choose
from stageward.planner.bounds import lower_bound
from stageward.plans.builtin_schedules import make_schedule
from stageward.plans.costs import Costs, LayerCost
from stageward.plans.lowering import Routing, lower
from stageward.plans.simulator import ideal_step_time, peak_memory, simulate
from stageward.spec.files import read_costs

# "Zero Bubble Pipeline Parallelism" (Qi et al.), Tables 5 and 9: ranks, micro-batches, F, I, W and transfer in ms.
PUBLISHED = [
    (8, 24, 18.522, 18.086, 9.337, 0.601),
    (8, 24, 29.718, 29.444, 19.927, 0.527),
    (16, 48, 11.347, 11.248, 8.132, 0.377),
    (32, 96, 10.419, 10.207, 7.715, 0.408),
]
MOST_SOLVED = 48  # Layers times micro-batches.
_LARGE = """
import resource, time
from stageward.plans.lowering import Routing, lower
from stageward.plans.builtin_schedules import make_schedule
from stageward.plans.verifier import verify
began = time.perf_counter()
assert verify(lower(make_schedule("interleaved", {ranks}, {microbatches}, 2), Routing())).verdict == "safe"
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(f"{{time.perf_counter() - began:.2f}} s, {{int(peak) >> 10}} MiB")
"""


def best_of_torch(costs, ranks, microbatches):
    """With the blocks spread evenly, and the embedding and the head added at the ends."""
    blocks = len(costs.layers) - 2
    single = [(name, make_schedule(name, ranks, microbatches)) for name in ("gpipe", "1f1b")]
    times = []
    for name, schedule in [*single, *built_in_schedules(ranks, microbatches)]:
        cut = [blocks // schedule.stages + (stage < blocks % schedule.stages) for stage in range(schedule.stages)]
        cut[0] += 1
        cut[-1] += 1
        stage_costs = costs.of_stages(cut)
        if min(cut) and max(peak_memory(schedule, stage_costs)) <= costs.memory_limit + 1e-9:
            times.append((ideal_step_time(schedule, stage_costs), name))
    return min(times)


def simulated_auto(costs, ranks, microbatches):
    began = time.perf_counter()
    choice = choose(costs, ranks, microbatches)
    plan = lower(choice.schedule, Routing(), choice.layers_per_stage, costs)
    seconds = time.perf_counter() - began
    simulation = simulate(plan, costs.of_stages(choice.layers_per_stage))
    assert simulation.peak_memory <= costs.memory_limit * (1 + 1e-6)
    return simulation, seconds


def compare(profiles, solve_s):
    speed_ups, gaps = [], []
    for name, costs, ranks, microbatches in profiles:
        theirs, schedule = best_of_torch(costs, ranks, microbatches)
        ours, seconds = simulated_auto(costs, ranks, microbatches)
        speed_ups.append(theirs / ours.step_time)
        bound = lower_bound(costs, ranks, microbatches)
        if solve_s and len(costs.layers) * microbatches <= MOST_SOLVED and ours.step_time > 1.05 * bound:
            from benchmarks.exact_plans import proven_bound

            bound = proven_bound(costs, ranks, microbatches, bound, ours.step_time, solve_s)
        gaps.append(gap := ours.step_time / bound - 1)
        print(f"{name:52} {speed_ups[-1]:.3f} x {schedule:26} {gap:6.1%} above the bound, planned in {seconds:.1f} s")
    print(f"geometric mean {statistics.geometric_mean(speed_ups):.3f}, least {min(speed_ups):.3f}")
    print(f"above the bound: {statistics.median(gaps):.1%} in the median, and {max(gaps):.1%} at the most\n")


def stored_profiles():
    for path in sorted((Path(__file__).parent / "costs").glob("*.json")):
        ranks, microbatches = map(int, re.findall(r"(\d+)-(?:ranks|microbatches)", path.name))
        yield path.stem, read_costs(path), ranks, microbatches


def random_profiles(count):
    for seed in range(count):
        pick = random.Random(seed)
        ranks = pick.choice((2, 4, 8))
        blocks, microbatches = ranks * pick.choice((2, 3, 4, 6)), ranks * pick.choice((1, 2, 4))
        sizes = [0.03, *(pick.uniform(1, pick.choice((1, 1.5))) for _ in range(blocks)), pick.choice((0.03, 1, 3, 6))]
        layers = [LayerCost(forward=s, backward_input=1.05 * s, backward_weight=0.8 * s, memory=s) for s in sizes]
        limit = pick.choice((1.1, 1.1, 2)) * max(sum(sizes), 1.5 * blocks)
        costs = Costs(layers=layers, transfer=pick.choice((0, 0.2, 1)), memory_limit=limit)
        yield f"seed {seed}: {blocks} blocks, {ranks} ranks, {microbatches} micro-batches", costs, ranks, microbatches


def published_rows():
    for ranks, microbatches, forward, inputs, weights, transfer in PUBLISHED:
        part = LayerCost(forward=forward / 4, backward_input=inputs / 4, backward_weight=weights / 4, memory=0.25)
        costs = Costs(layers=[part] * 4 * ranks, transfer=transfer, memory_limit=ranks)
        zbv = dict(built_in_schedules(ranks, microbatches))["ZBVZeroBubble x2"]
        their_step = ideal_step_time(zbv, costs.of_stages([2] * 2 * ranks))
        theirs = 1 - microbatches * (forward + inputs + weights) / their_step
        ours, seconds = simulated_auto(costs, ranks, microbatches)
        print(
            f"{ranks} ranks: idle share {ours.idle_share:.4f}, PyTorch's ZBV {theirs:.4f}, planned in {seconds:.1f} s"
        )


def cost_of_planning():
    costs = read_costs(Path(__file__).parent / "costs/32-blocks.8-ranks.16-microbatches.json")
    print(f"\nauto for 8 ranks and 32 micro-batches: {simulated_auto(costs, 8, 32)[1]:.1f} s")
    for ranks, microbatches in ((32, 128), (64, 128), (64, 256), (64, 512)):
        print(f"lowering and verifying {ranks} ranks, 2 chunks, {microbatches} micro-batches: ", end="", flush=True)
        subprocess.run([sys.executable, "-c", _LARGE.format(ranks=ranks, microbatches=microbatches)], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random", type=int, default=0, help="also compare on this many seeded random profiles")
    parser.add_argument("--solve", type=float, default=0, metavar="SECONDS")
    options = parser.parse_args()
    compare(stored_profiles(), options.solve)
    if options.random:
        compare(random_profiles(options.random), options.solve)
    published_rows()
    cost_of_planning()
