"""Follows which ways a thread takes through the user's own code."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class Branches:
    """Each pair of instructions that have followed each other. It grows when a branch first goes one of its ways.

    Lines would not do, as a conditional expression has both ways on one. It sees nothing under a debugger.
    """

    def __init__(self, is_followed: Callable[[str], bool]) -> None:
        """`is_followed` is asked about the names of modules."""
        self._is_followed = is_followed
        self._pairs: defaultdict[tuple[int, bytes], set[tuple[int, int]]] = defaultdict(set)
        """By the code's id and its instructions. What `torch.compile` makes may have no hash, and has to be freed."""

    def __len__(self) -> int:
        return sum(map(len, self._pairs.values()))

    @contextmanager
    def following(self) -> Iterator[None]:
        trace = self._on_call
        if sys.gettrace() is None:
            sys._getframe().f_trace_opcodes = True  # Python 3.12 reports instructions only if a frame has asked before.
            sys.settrace(trace)
        try:
            yield
        finally:
            if sys.gettrace() is trace:
                sys.settrace(None)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        if not self._is_followed(frame.f_globals.get("__name__", "")):
            return None
        pairs = self._pairs[id(frame.f_code), frame.f_code.co_code]
        previous = frame.f_lasti

        def on_instruction(frame: FrameType, event: str, argument: object) -> Any:
            nonlocal previous
            position = frame.f_lasti
            pairs.add((previous, position))
            previous = position
            return frame.f_trace

        frame.f_trace = on_instruction  # From Python 3.13 on, it has to be there before instructions are asked for.
        frame.f_trace_lines = False
        frame.f_trace_opcodes = True
        return on_instruction
