"""Decides whether a job's script can be restarted from a server that has its libraries imported, and prepares that."""

from collections.abc import Mapping
from typing import Any

from stageward_worker.agent.processes.fork_client import ServerKind
from stageward_worker.agent.processes.launcher import Launcher

_ALWAYS_NEEDED = ("torch", "torch._dynamo")
_MOST_PATHS = 64


class WarmStart:
    """One job's on this node. Its first attempt here starts cold, and the watchers tell what it imports."""

    def __init__(self, launcher: Launcher, server: ServerKind) -> None:
        self._launcher, self._server = launcher, server
        self._modules = dict.fromkeys(_ALWAYS_NEEDED)
        self._has_seen_torch = self._is_ruled_out = False
        self.paths: list[list[str]] = []
        """The values that the script's `sys.path` has had."""

    @property
    def server(self) -> ServerKind | None:
        return None if self._is_ruled_out else self._server

    @property
    def is_safe(self) -> bool:
        return self._has_seen_torch and not self._is_ruled_out

    def prepare(self) -> None:
        if self.server:
            self._launcher.server_for(self.server).preload(self._modules)

    def note(self, message: Mapping[str, Any]) -> None:
        self._has_seen_torch |= message.get("has_torch", False)
        self._is_ruled_out |= message.get("needs_cold_start", False)
        if new := [name for name in message.get("modules", ()) if name not in self._modules]:
            self._modules |= dict.fromkeys(new)
            self.prepare()

    def note_path(self, path: list[str]) -> None:
        if path not in self.paths and not self._is_ruled_out:
            self.paths.append(path)
            self._is_ruled_out = len(self.paths) > _MOST_PATHS
