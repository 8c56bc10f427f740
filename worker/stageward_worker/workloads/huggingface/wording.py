"""Wording that the messages about the model and about the text share."""

from collections.abc import Iterable


def first_few(names: Iterable[str], count: int = 3) -> str:
    """Return a list for a message, such as "a, b, c and 4 more"."""
    listed = list(names)
    if len(listed) <= count:
        return ", ".join(listed)
    return f"{', '.join(listed[:count])} and {len(listed) - count:,} more"
