"""Has a script's state kept, once it imports `stageward` or a framework that we know."""

import importlib
import os
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from stageward_worker.interprocess.entry_points import KEEP_FRAMEWORKS, KEEPER_ADDRESS
from stageward_worker.script.keeping.agent_link import AgentLink
from stageward_worker.script.watcher import private_torch
from stageward_worker.script.watcher.steps import Steps

_ADAPTERS = {
    "transformers.trainer": "trainer",
    "lightning.pytorch": "lightning",
    "pytorch_lightning": "lightning",
}
"""For each module that a script may import, the one in `frameworks` that keeps its state."""


def start_keeping(steps: Steps) -> None:
    """Nothing here imports torch, since the script has to be the first to do that."""
    if KEEPER_ADDRESS not in os.environ:
        return
    agent = AgentLink(os.environ[KEEPER_ADDRESS])

    @cache
    def process() -> Any:
        from stageward_worker.script.keeping.run import KeepingProcess

        return KeepingProcess(agent, steps)

    def make_keeper(objects: Any) -> Any:
        from stageward_worker.script.keeping.loop import ObjectsKeeper

        return ObjectsKeeper(process(), objects)

    def adapt(name: str) -> None:
        try:
            adapter = importlib.import_module(f"{__package__}.frameworks.{_ADAPTERS[name]}")
            adapter.install(sys.modules[name], process())
        except Exception as error:
            agent.warn(f"No state is kept, as this version of {name} is not one that Stageward knows: {error!r}")

    _once_imported("stageward.keeping", lambda: vars(sys.modules["stageward.keeping"]).update(make_keeper=make_keeper))
    if KEEP_FRAMEWORKS in os.environ:
        for name in _ADAPTERS:
            _once_imported(name, partial(adapt, name))


def _once_imported(name: str, then: Callable[[], None]) -> None:
    if name in sys.modules:  # As in a warm restart.
        then()
    else:
        private_torch.after_import(name, then)
