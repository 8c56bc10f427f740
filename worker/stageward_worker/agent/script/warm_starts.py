"""Decides whether a job's script can be restarted from a server that has its libraries imported, and prepares that."""

from stageward_worker.agent.processes.fork_client import ServerKind
from stageward_worker.agent.processes.launcher import Launcher
from stageward_worker.agent.script.watchers import WatcherMessage

_ALWAYS_NEEDED = ("torch", "torch._dynamo")
_MOST_PATHS = 64


class WarmStart:
    """Prepares the restarts of one job on this node. The first attempt starts cold, and shows what is imported."""

    def __init__(self, launcher: Launcher, server: ServerKind) -> None:
        self._launcher = launcher
        self._server = server
        self._modules = dict.fromkeys(_ALWAYS_NEEDED)
        self._has_seen_torch = False
        self._is_ruled_out = False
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

    def note(self, message: WatcherMessage) -> None:
        self._has_seen_torch |= message.has_torch
        self._is_ruled_out |= message.needs_cold_start
        new_modules = [name for name in message.modules if name not in self._modules]
        if new_modules:
            self._modules |= dict.fromkeys(new_modules)
            self.prepare()

    def note_path(self, path: list[str]) -> None:
        if path not in self.paths and not self._is_ruled_out:
            self.paths.append(path)
            self._is_ruled_out = len(self.paths) > _MOST_PATHS
