"""The built-in schedules. Each is a pure function that takes any count of ranks and micro-batches."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import pairwise

from stageward.errors import BadInput
from stageward.ops import Action, Op
from stageward.plan import check_size
from stageward.schedule import Schedule
from stageward.schema import suggest

Pattern = list[tuple[int, Action]]
"""A rank's order as stages and actions. Each stage takes its micro-batches in turn."""


def gpipe(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Op]:
    return _number([(rank, "F")] * microbatches + [(rank, "B")] * microbatches, microbatches)


def one_f_one_b(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Op]:
    steady: Pattern = [(rank, "F"), (rank, "B")]
    return _number([(rank, "F")] * (ranks - 1 - rank) + steady * microbatches, microbatches)


def interleaved(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Op]:
    """1F1B over several stages a rank. Micro-batches move in rounds of at least `ranks`, as even as can be."""
    count = max(1, microbatches // ranks)
    rounds = [range(a, b) for a, b in pairwise(microbatches * index // count for index in range(count + 1))]
    stages = range(rank, ranks * chunks, ranks)
    forwards = [Op(stage, "F", index) for batch in rounds for stage in stages for index in batch]
    backwards = [Op(stage, "B", index) for batch in rounds for stage in reversed(stages) for index in batch]
    warm_up = (chunks - 1) * max(map(len, rounds)) + 2 * (ranks - 1 - rank)
    steady = [op for pair in zip(forwards[warm_up:], backwards, strict=False) for op in pair]
    return forwards[:warm_up] + steady + backwards[len(steady) // 2 :]


def zero_bubble(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Op]:
    """ZB-H1 (Qi et al., 2023): 1F1B in which rank r holds r weight gradients back, to fill the final bubble."""
    ahead: Pattern = [(rank, "F"), (rank, "I")]
    steady: Pattern = [*ahead, (rank, "W")]
    return _number([(rank, "F")] * (ranks - 1 - rank) + ahead * rank + steady * microbatches, microbatches)


def zbv(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Op]:
    """ZB-V (Qi et al., 2024). Lower case is the rank's stage on the way down, upper case on the way back."""
    below = ranks - rank
    steady = max(microbatches, 2 * ranks - 1) - ranks
    text = "f" * (2 * below - 1) + "Ff" * rank + "FIW" * below + "fiwFIW" * steady
    text += "iI" * rank + "iw" * below + "W" * rank + "w" * rank
    return _number(_v_pattern(text, rank, ranks), microbatches)


def dualpipev(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Op]:
    """DeepSeek's DualPipeV, with each overlapped pair run as forward, then backward."""
    below, above = ranks - rank - 1, rank + 1
    steady = max(microbatches, 2 * ranks) - 2 * ranks + above
    text = "ff" * below + "fF" * above + "IWF" * below + "fBFb" * steady + "BFb" * below
    # The second half of the drain splits its backwards, and their weight gradients fill the waits that follow.
    split = ("Ii" * above)[above:]
    inputs = split + "i" * below
    weights = inputs.translate(str.maketrans("Ii", "Ww"))
    text += ("Bb" * above)[:above] + split + "".join(f"{weight}i" for weight in weights[:below]) + weights[below:]
    return _number(_v_pattern(text, rank, ranks), microbatches)


def _v_pattern(text: str, rank: int, ranks: int) -> Pattern:
    actions: tuple[Action, ...] = ("F", "B", "I", "W")
    meanings = {action.lower(): (rank, action) for action in actions}
    meanings |= {action: (2 * ranks - 1 - rank, action) for action in actions}
    return [meanings[letter] for letter in text]


def _number(pattern: Iterable[tuple[int, Action]], microbatches: int) -> list[Op]:
    """Number a pattern, and drop what it has to spare: leaving micro-batches out cannot make a cycle."""
    taken: Counter[tuple[int, str]] = Counter()
    unweighted: dict[int, list[int]] = {}
    ops = []
    for stage, action in pattern:
        if action == "W":
            microbatch = unweighted[stage].pop(0)
        else:
            direction = stage, "F" if action == "F" else "B"
            microbatch = taken[direction]
            taken[direction] += 1
        if action == "I":
            unweighted.setdefault(stage, []).append(microbatch)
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


def stage_count(name: str, ranks: int, chunks: int) -> int:
    return ranks * {"interleaved": chunks, "zbv": 2, "dualpipev": 2}.get(name, 1)


def check_schedule_size(name: str, ranks: int, microbatches: int, chunks: int) -> None:
    ops_each = 6 if name in ("gpipe", "1f1b", "interleaved") else 7
    check_size(stage_count(name, ranks, chunks) * microbatches * ops_each)


def make_schedule(name: str, ranks: int, microbatches: int, chunks: int = 2) -> Schedule:
    if name not in SCHEDULES:
        raise BadInput(f"There is no schedule '{name}'. {suggest(name, ['auto', *SCHEDULES])}")
    check_schedule_size(name, ranks, microbatches, chunks)
    return Schedule([SCHEDULES[name](rank, ranks, microbatches, chunks) for rank in range(ranks)])
