"""Runs a script in a process that has its libraries imported already, so that it cannot tell from a fresh one."""

import builtins
import importlib
import os
import runpy
import socket
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from stageward_worker.interprocess.forking import Request
from stageward_worker.script.watcher.start import start

_COUNT_GPUS_WITHOUT_CUDA = "PYTORCH_NVML_BASED_CUDA_CHECK"
_STORE_S, _RETRY_S = 5.0, 0.005
_has_threads = False


def preload(request: Request) -> None:
    """Import the modules that a file lists. If one fails, the script meets the same error, and can deal with it."""
    global _has_threads
    if "preload" not in request:
        return
    was_set = _COUNT_GPUS_WITHOUT_CUDA in os.environ
    os.environ.setdefault(_COUNT_GPUS_WITHOUT_CUDA, "1")
    for name in Path(request["preload"]).read_text().split():
        if name not in sys.modules:
            with suppress(Exception):
                importlib.import_module(name)
    if not was_set:
        del os.environ[_COUNT_GPUS_WITHOUT_CUDA]
    _has_threads = threading.active_count() > 1


def can_run(command: list[str], paths: list[list[str]]) -> bool:
    """It cannot with a flag for Python, after CUDA has started, or if the script would import another copy of a module.

    `paths` are the values that `sys.path` has had in the script's earlier attempts.
    """
    torch: Any = sys.modules.get("torch")
    is_plain = (command[0] == "-m" and len(command) > 1) or (command[0].endswith(".py") and os.path.isfile(command[0]))
    if not (torch and is_plain) or _has_threads or _may_have_started_cuda(torch):
        return False
    searched = dict.fromkeys(map(tuple, [[_first_folder(command), *sys.path], *paths]))
    return not any(map(_hides_a_module, searched))


def _may_have_started_cuda(torch: Any) -> bool:
    """Whether the server has, before the fork. Only a private function tells, and without it every start is cold."""
    return bool(getattr(torch.cuda, "_is_in_bad_fork", lambda: True)())


def _hides_a_module(path: tuple[str, ...]) -> bool:
    """Whether `path` leads to another copy of any module that is imported already."""
    shared = [folder for folder in path if folder in sys.path]
    is_in_order = shared == [folder for folder in sys.path if folder in shared]
    suspects = [folder for folder in path if folder not in shared or not is_in_order]
    names = [name for name in list(sys.modules) if "." not in name and name not in ("__main__", "sitecustomize")]
    return any(_origin(name, path) != _origin(name, sys.path) for name in names if _origin(name, suspects))


def _origin(name: str, path: Sequence[str]) -> str | None:
    spec = PathFinder.find_spec(name, list(path))
    return os.path.realpath(spec.origin) if spec and spec.origin else None


def run(command: list[str]) -> None:
    """Return when the script does, so that the process ends as Python's usually does."""
    torch = sys.modules["torch"]
    torch.default_generator.seed()  # All that are forked from one server would draw the same numbers.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    _await_the_store(sys.modules["torch.distributed.rendezvous"])
    start()
    sys.path.insert(0, _first_folder(command))
    sys.modules["__stageward_main__"], main = sys.modules["__main__"], ModuleType("__main__")
    sys.modules["__main__"], main.__dict__["__builtins__"] = main, builtins
    sys.orig_argv = [sys.executable, "-u", *command]
    if command[0] == "-m":
        sys.argv = ["-m", *command[2:]]
        runpy._run_module_as_main(command[1])  # type: ignore[attr-defined]
        return
    sys.argv, path = command, os.path.join(os.getcwd(), command[0])
    main.__file__, main.__loader__ = path, SourceFileLoader("__main__", path)
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), main.__dict__)


def _first_folder(command: list[str]) -> str:
    return os.getcwd() if command[0] == "-m" else os.path.dirname(os.path.realpath(command[0]))


def _await_the_store(rendezvous: Any) -> None:
    """A rank that finds rank 0's store not yet listening would sleep for about a second before it tries again."""
    create = getattr(rendezvous, "_create_c10d_store", None)
    if create is None:
        return

    def create_store(host: str, port: int, rank: int, *args: Any, **kwargs: Any) -> Any:
        deadline = time.monotonic() + _STORE_S
        while rank and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection((host, port), _STORE_S):
                break
            time.sleep(_RETRY_S)
        return create(host, port, rank, *args, **kwargs)

    rendezvous._create_c10d_store = create_store
