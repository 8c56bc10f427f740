"""Follows the script's CUDA graphs. A replay leaves no entry in Flight Recorder, and calls no hook of an optimizer."""

from collections.abc import Callable
from typing import Any

from stageward_worker.script.watcher.groups import Groups
from stageward_worker.script.watcher.patching import replace


class Graphs:
    """Counts replays, which show that the rank moves, and notes the groups whose collectives are captured."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self.replays = 0
        self._issued_before: dict[str, int] = {}

    def install(self, torch: Any) -> None:
        graph = torch.cuda.CUDAGraph
        replace(torch, graph, "capture_begin", _before(graph.capture_begin, self._note_begin))
        replace(torch, graph, "capture_end", _before(graph.capture_end, self._note_end))
        replace(torch, graph, "replay", _before(graph.replay, self._note_replay))

    def _note_begin(self) -> None:
        self._issued_before = {name: group.collectives_issued() for name, group in self._groups.on_gpu().items()}

    def _note_end(self) -> None:
        for name, group in self._groups.on_gpu().items():
            group.is_in_graph |= group.collectives_issued() > self._issued_before.get(name, 0)

    def _note_replay(self) -> None:
        self.replays += 1


def _before(method: Callable[..., Any], note: Callable[[], None]) -> Callable[..., Any]:
    def noted(*args: Any, **kwargs: Any) -> Any:
        note()
        return method(*args, **kwargs)

    return noted
