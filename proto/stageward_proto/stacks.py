"""Puts ranks' stacks together, and writes them as text, in the form of Python's tracebacks."""

from collections.abc import Iterator, Sequence

from stageward_proto import control_pb2 as pb

_INNERMOST_FRAMES = 40
"""Beyond these, only the frames of the user's own code are written."""


def no_stack(cause: object) -> pb.RankStack:
    return pb.RankStack(note=f"No stack: {cause}")


def stack_of_failure(failure: pb.Failure) -> pb.RankStack:
    raised = pb.ThreadStack(name="Traceback", frames=failure.frames, is_stalled=True)
    return pb.RankStack(threads=[raised], note=failure.summary)


def add_threads(stack: pb.RankStack, threads: Sequence[pb.ThreadStack]) -> None:
    """Add those of processes that the rank waits for. If one of them is stalled, the rank's own only waits for it."""
    if any(thread.is_stalled for thread in threads):
        for own in stack.threads:
            own.is_stalled = False
    stack.threads.extend(threads)


def stack_text(stack: pb.RankStack) -> str:
    lines = []
    for thread in stack.threads:
        lines.append(f"{thread.name} (most recent call last):")
        lines += _lines_of(thread)
    if stack.note:
        lines.append(stack.note)
    return "\n".join(lines)


def script_stack_text(stack: pb.RankStack) -> str:
    """Write the stack in a script's report, whose first thread is the main one and needs no heading."""
    lines = []
    for index, thread in enumerate(stack.threads):
        if index:
            lines.append(f"  {thread.name}:")
        lines += _lines_of(thread)
    return "\n".join(filter(None, [*lines, stack.note]))


def _lines_of(thread: pb.ThreadStack) -> Iterator[str]:
    for index, frame in enumerate(thread.frames):
        if frame.is_users or index >= len(thread.frames) - _INNERMOST_FRAMES:
            yield f'  File "{frame.file}", line {frame.line}, in {frame.function}'
            if frame.source:
                yield f"    {frame.source}"
