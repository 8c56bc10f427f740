"""Runs a script in a process that has its libraries imported already, so that it cannot tell from a fresh one."""

import builtins
import importlib
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from stageward_worker.interprocess.forking import Request
from stageward_worker.script.watcher import private_torch
from stageward_worker.script.watcher.start import start

_COUNT_GPUS_WITHOUT_CUDA = "PYTORCH_NVML_BASED_CUDA_CHECK"
_STORE_PATIENCE_S = 5.0
_STORE_RETRY_S = 0.005
_has_threads = False
"""Whether an import has started a thread in the server. A forked process would lack it."""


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
    """Whether the command can run warm.

    It cannot with a flag for Python, after CUDA has started, or if the script would import another copy of a module.
    `paths` are the values that `sys.path` has had in the script's earlier attempts.
    """
    is_module = command[0] == "-m" and len(command) > 1
    is_file = command[0].endswith(".py") and os.path.isfile(command[0])
    if not (sys.modules.get("torch") and (is_module or is_file)):
        return False
    if _has_threads or private_torch.may_have_started_cuda_before_fork():
        return False
    first_path = [_first_folder(command), *sys.path]
    distinct_paths = {tuple(path) for path in [first_path, *paths]}
    return not any(map(_hides_a_module, distinct_paths))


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
    """Run the script as `__main__`. This returns when that does, so that the process ends as Python's usually does."""
    sys.modules["torch"].default_generator.seed()  # All that are forked from one server would draw the same numbers.
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random:
        numpy_random.seed()
    private_torch.patch_store_creation(_awaiting_the_store)
    start()

    main = ModuleType("__main__")
    main.__dict__["__builtins__"] = builtins
    sys.modules["__stageward_main__"] = sys.modules["__main__"]  # The server's module is still running.
    sys.modules["__main__"] = main
    sys.path.insert(0, _first_folder(command))
    sys.orig_argv = [sys.executable, "-u", *command]
    if command[0] == "-m":
        sys.argv = ["-m", *command[2:]]
        private_torch.run_module_as_main(command[1])
        return
    sys.argv = command
    path = os.path.join(os.getcwd(), command[0])
    main.__file__ = path
    main.__loader__ = SourceFileLoader("__main__", path)
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), main.__dict__)


def _first_folder(command: list[str]) -> str:
    return os.getcwd() if command[0] == "-m" else os.path.dirname(os.path.realpath(command[0]))


def _awaiting_the_store(create: Callable[..., Any]) -> Callable[..., Any]:
    """Have a rank poll until rank 0's store listens. Torch itself would sleep for about a second between two tries."""

    def create_store(host: str, port: int, rank: int, *args: Any, **kwargs: Any) -> Any:
        deadline = time.monotonic() + _STORE_PATIENCE_S
        while rank != 0 and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection((host, port), _STORE_PATIENCE_S):
                break
            time.sleep(_STORE_RETRY_S)
        return create(host, port, rank, *args, **kwargs)

    return create_store
