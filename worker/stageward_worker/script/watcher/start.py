"""Installs the watcher in this process, and its hooks in torch once the script has imported that."""

import os
import sys

from stageward_worker.interprocess.entry_points import WATCHER_ADDRESS
from stageward_worker.script.keeping.start import start_keeping
from stageward_worker.script.watcher import private_torch
from stageward_worker.script.watcher.nesting import is_ranks_own_process
from stageward_worker.script.watcher.reporter import Watcher


def start() -> None:
    """Start the watcher, if this process belongs to a rank.

    A process below the rank's own is watched too, in case that is only a shell, but not before it imports torch.
    """
    if WATCHER_ADDRESS not in os.environ:
        return
    watcher = Watcher(os.environ[WATCHER_ADDRESS])
    if is_ranks_own_process():
        watcher.start()
    start_keeping(watcher.steps)
    if "torch" in sys.modules:
        watcher.watch_torch()
    else:
        private_torch.after_import("torch", watcher.watch_torch)
