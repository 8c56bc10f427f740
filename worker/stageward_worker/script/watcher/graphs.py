"""Follows the script's CUDA graphs. A replay leaves no entry in Flight Recorder, and calls no hook of an optimizer."""

from collections.abc import Callable
from functools import partial
from typing import Any

from stageward_worker.script.watcher import private_torch
from stageward_worker.script.watcher.groups import Groups


class Graphs:
    """Counts replays, which show that the rank moves, and notes the groups whose collectives are captured."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self.replays = 0
        self._issued_before: dict[str, int] = {}

    def install(self) -> None:
        private_torch.patch_cuda_graphs(
            capture_begin=partial(_before, self._note_begin),
            capture_end=partial(_before, self._note_end),
            replay=partial(_before, self._note_replay),
        )

    def _note_begin(self) -> None:
        self._issued_before = {name: group.collectives_issued() for name, group in self._groups.on_gpu().items()}

    def _note_end(self) -> None:
        for name, group in self._groups.on_gpu().items():
            group.is_in_graph |= group.collectives_issued() > self._issued_before.get(name, 0)

    def _note_replay(self) -> None:
        self.replays += 1


def _before(note: Callable[[], None], method: Callable[..., Any]) -> Callable[..., Any]:
    def noted(*args: Any, **kwargs: Any) -> Any:
        note()
        return method(*args, **kwargs)

    return noted
