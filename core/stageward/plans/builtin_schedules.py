"""The built-in schedules. Each is a pure function that gives one rank's ops, for any count of ranks and micro-batches.

Most are written as a pattern with a letter for each op: `f` is a forward, `b` a whole backward, `i` an input gradient
and `w` a weight gradient. Lower case is the rank's first stage. Upper case is its second in a V, where stages go down
the ranks and come back. A stage takes its micro-batches in turn, so a pattern needs no numbers.

A pattern may run past the last micro-batch, and those ops are dropped. That is how 1F1B gets its final backwards: with
three micro-batches, `f` + `fbfbfb` becomes F0 F1 B0 F2 B1 B2.
"""

from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import cast

from stageward.errors import BadInput
from stageward.gc_pause import gc_paused
from stageward.plans.ops import Action, Op
from stageward.plans.plan import MOST_OPS_EACH, check_size
from stageward.plans.schedule import Schedule
from stageward.schema import suggest


def gpipe(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Op]:
    """Run all forwards, and then all backwards."""
    return _ops_of("f" * microbatches + "b" * microbatches, rank, ranks, microbatches)


def one_f_one_b(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Op]:
    """Warm up with one forward for each later rank, and then alternate forwards and backwards."""
    return _ops_of("f" * (ranks - 1 - rank) + "fb" * microbatches, rank, ranks, microbatches)


def interleaved(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Op]:
    """1F1B over `chunks` stages on each rank, which loop round the ranks.

    The micro-batches are divided as evenly as can be into rounds of at least `ranks`, or one round if there are fewer.
    A rank runs a whole round through one of its stages before it turns to the next.
    """
    round_count = max(1, microbatches // ranks)
    round_starts = [microbatches * index // round_count for index in range(round_count + 1)]
    rounds = [range(start, end) for start, end in pairwise(round_starts)]
    stages = range(rank, ranks * chunks, ranks)
    forwards: list[Op] = []
    backwards: list[Op] = []
    for indices in rounds:
        for stage in stages:
            forwards += [Op(stage, "F", index) for index in indices]
        for stage in reversed(stages):
            backwards += [Op(stage, "B", index) for index in indices]

    warm_up = (chunks - 1) * max(map(len, rounds)) + 2 * (ranks - 1 - rank)
    ops = forwards[:warm_up]
    steady_forwards = forwards[warm_up:]
    for forward, backward in zip(steady_forwards, backwards, strict=False):
        ops += [forward, backward]
    return ops + backwards[len(steady_forwards) :]


def zero_bubble(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Op]:
    """ZB-H1 (Qi et al., 2023): 1F1B in which rank r holds r weight gradients back, to fill the final bubble."""
    return _ops_of("f" * (ranks - 1 - rank) + "fi" * rank + "fiw" * microbatches, rank, ranks, microbatches)


def zbv(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Op]:
    """ZB-V (Qi et al., 2024): two stages on each rank, in a V, with every backward split.

    A rank warms up with forwards, and runs its second stage alone until gradients come back to its first. In the steady
    phase the two take turns at F, I and W. In the drain, rank r holds r weight gradients of each stage back to the end,
    since other ranks wait only for the input gradients.
    """
    below = ranks - rank
    repeats = max(microbatches, 2 * ranks - 1) - ranks
    warm_up = "f" * (2 * below - 1) + "Ff" * rank + "FIW" * below
    steady = "fiwFIW" * repeats
    drain = "iI" * rank + "iw" * below + "W" * rank + "w" * rank
    return _ops_of(warm_up + steady + drain, rank, ranks, microbatches)


def dualpipev(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Op]:
    """DeepSeek's DualPipeV, with each overlapped pair run as its forward, then its backward.

    As in ZB-V, a rank warms up with forwards, and runs its second stage alone until gradients come back to its first.
    In the steady phase, `fBFb`, a forward of each stage is paired with a whole backward of the other.
    """
    below = ranks - rank - 1
    above = rank + 1
    repeats = max(microbatches, 2 * ranks) - 2 * ranks + above
    warm_up = "ff" * below + "fF" * above + "IWF" * below
    steady = "fBFb" * repeats + "BFb" * below
    # The second half of the drain splits its backwards, and their weight gradients fill the waits that follow.
    whole = ("Bb" * above)[:above]
    split = ("Ii" * above)[above:]
    weights = (split + "i" * below).translate(str.maketrans("Ii", "Ww"))
    alternating = "".join(f"{weight}i" for weight in weights[:below])
    drain = whole + split + alternating + weights[below:]
    return _ops_of(warm_up + steady + drain, rank, ranks, microbatches)


def _ops_of(pattern: str, rank: int, ranks: int, microbatches: int) -> list[Op]:
    """Turn a pattern into ops, giving each letter the next micro-batch of its stage and direction.

    A W goes with its stage's oldest I that has none yet. Ops past the last micro-batch are dropped, which is safe
    because leaving micro-batches out cannot make a cycle.
    """
    next_microbatch: Counter[tuple[int, str]] = Counter()
    awaiting_w: dict[int, list[int]] = {}
    ops = []
    for letter in pattern:
        stage = rank if letter.islower() else 2 * ranks - 1 - rank
        action = cast(Action, letter.upper())
        if action == "W":
            microbatch = awaiting_w[stage].pop(0)
        else:
            direction = (stage, "F" if action == "F" else "B")
            microbatch = next_microbatch[direction]
            next_microbatch[direction] += 1
        if action == "I":
            awaiting_w.setdefault(stage, []).append(microbatch)
        if microbatch < microbatches:
            ops.append(Op(stage, action, microbatch))
    return ops


SCHEDULES: dict[str, Callable[[int, int, int, int], list[Op]]] = {
    "gpipe": gpipe,
    "1f1b": one_f_one_b,
    "interleaved": interleaved,
    "zero_bubble": zero_bubble,
    "zbv": zbv,
    "dualpipev": dualpipev,
}
UNSPLIT = ("gpipe", "1f1b", "interleaved")
"""The schedules that run each backward whole, as one B."""


def stage_count(name: str, ranks: int, chunks: int) -> int:
    if name == "interleaved":
        return ranks * chunks
    if name in ("zbv", "dualpipev"):
        return ranks * 2
    return ranks


def check_schedule_size(name: str, ranks: int, microbatches: int, chunks: int) -> None:
    ops_each = MOST_OPS_EACH
    if name in UNSPLIT:
        ops_each -= 1  # One B takes the place of I and W.
    check_size(stage_count(name, ranks, chunks) * microbatches * ops_each)


@gc_paused()
def make_schedule(name: str, ranks: int, microbatches: int, chunks: int = 2) -> Schedule:
    if name not in SCHEDULES:
        raise BadInput(f"There is no schedule '{name}'. {suggest(name, ['auto', *SCHEDULES])}")
    check_schedule_size(name, ranks, microbatches, chunks)
    return Schedule([SCHEDULES[name](rank, ranks, microbatches, chunks) for rank in range(ranks)])
