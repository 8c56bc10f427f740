"""Wording that many messages share."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise


def first_few(names: Iterable[str], count: int = 3) -> str:
    """Return a list for a message, such as "a, b, c and 4 more"."""
    listed = list(names)
    if len(listed) <= count:
        return ", ".join(listed)
    return f"{', '.join(listed[:count])} and {len(listed) - count:,} more"


def describe_layer(index: int, names: Sequence[str]) -> str:
    """Return "layer 3", with what the model calls that if it has such `names`."""
    return f"layer {index} ({names[index]})" if names else f"layer {index}"


def names_by_stage(names: Sequence[str], layers_per_stage: Sequence[int]) -> list[Sequence[str]]:
    return [names[start:stop] for start, stop in pairwise(accumulate(layers_per_stage, initial=0))]
