"""The script's calls of `new_group`. Torch names a group by their count, so all ranks have to make the same ones."""

import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stageward_worker.script.watcher import private_torch
from stageward_worker.script.watcher.frames import stack_from, users_line
from stageward_worker.script.watcher.journal import packed

_KEPT = 4096


class GroupMakings:
    """The groups that this rank has counted since the default one, whether or not it is a member."""

    def __init__(self) -> None:
        self._made: deque[dict[str, Any]] = deque(maxlen=_KEPT)
        self._generation = 0
        self._encoded: tuple[object, str] = None, ""

    def install(self) -> None:
        private_torch.patch_group_naming(self._naming)

    def begin(self, generation: int) -> None:
        self._made.clear()
        self._generation = generation

    def encoded(self) -> str:
        """Return a packed `Makings` message."""
        made = list(self._made)
        state = self._generation, made[-1:]
        if state != self._encoded[0]:
            self._encoded = state, packed({"generation": self._generation, "made": made})
        return self._encoded[1]

    def _naming(self, name_group: Callable[..., str]) -> Callable[..., str]:
        def process_group_name(ranks: Any, *args: Any, **kwargs: Any) -> str:
            number = private_torch.groups_counted()
            name = name_group(ranks, *args, **kwargs)
            with suppress(Exception):
                if private_torch.groups_counted() > number:
                    self._add(number, [int(rank) for rank in ranks], is_local=name != str(number))
            return name

        return process_group_name

    def _add(self, number: int, members: list[int], *, is_local: bool) -> None:
        line = users_line(stack_from(sys._getframe()))
        place = {"file": line.file, "line": line.line} if line else None
        self._made.append({"number": number, "members": members, "is_local": is_local, "place": place})
