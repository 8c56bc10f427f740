"""Writes the stacks that an agent has read as text, in the form of Python's tracebacks."""

from collections.abc import Iterator

from stageward_proto import control_pb2 as pb

_INNERMOST_FRAMES = 40
"""Beyond these, only the frames of the user's own code are written."""


def no_stack(cause: object) -> pb.RankStack:
    return pb.RankStack(note=f"No stack: {cause}")


def stack_text(stack: pb.RankStack) -> str:
    lines = [line for thread in stack.threads for line in _lines_of(thread)]
    if stack.note:
        lines.append(stack.note)
    return "\n".join(lines)


def _lines_of(thread: pb.ThreadStack) -> Iterator[str]:
    yield f"{thread.name} (most recent call last):"
    for index, frame in enumerate(thread.frames):
        if frame.is_users or index >= len(thread.frames) - _INNERMOST_FRAMES:
            yield f'  File "{frame.file}", line {frame.line}, in {frame.function}'
            if frame.source:
                yield f"    {frame.source}"
