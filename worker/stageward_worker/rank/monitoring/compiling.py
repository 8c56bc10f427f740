"""Reports the time that `torch.compile` takes as a phase of its own, so that it is never taken for a stuck op."""

from collections.abc import Callable

from stageward_proto.phases import Phase
from stageward_worker.private_torch import call_around_compiling, compile_callbacks
from stageward_worker.rank.monitoring.progress import Progress


def report_compiling(current: Callable[[], Progress]) -> None:
    """Set the phase of the `current` progress to `COMPILING` whenever torch compiles.

    This covers a workload's own use of `torch.compile` too, and a new shape in any step.
    """
    interrupted: list[tuple[Progress, Phase]] = []

    def begin(*_: object) -> None:
        progress = current()
        interrupted.append((progress, progress.phase))
        progress.phase = Phase.COMPILING

    def end(*_: object) -> None:
        progress, phase = interrupted.pop()
        progress.phase = phase

    if compile_callbacks.holds:
        call_around_compiling(begin, end)
