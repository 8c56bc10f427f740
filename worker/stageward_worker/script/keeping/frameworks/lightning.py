"""Keeps the state of Lightning's `Trainer`.

A snapshot is one of its checkpoints, and a file for each rank with what Lightning leaves out: the random generators and
the place in the data. Without that, a restart would train on the epoch's beginning again, and never on its end.
"""

import importlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from stageward_worker.script.keeping import randomness
from stageward_worker.script.keeping.frameworks.lightning_data import EpochPlace
from stageward_worker.script.keeping.frameworks.overrides import around, overridden
from stageward_worker.script.keeping.run import KeepingProcess, KeptSnapshot, TrainingRun

_CHECKPOINT = "kept.ckpt"
_SETTINGS = ("max_steps", "max_epochs", "accumulate_grad_batches")
_LOST_PLACE_WARNING = "You're resuming from a checkpoint that ended before the epoch ended"
"""Lightning's warning that results will be unreliable. It does not know that its loaders are put back."""


def install(package: ModuleType, process: KeepingProcess) -> None:
    """A callback will not do. It comes before the module's own hooks, and cannot choose a checkpoint."""

    def inner(path: str) -> Any:
        module, _, name = path.rpartition(".")
        return getattr(importlib.import_module(f"{package.__name__}.{module}"), name)

    connector_class = inner("trainer.connectors.checkpoint_connector._CheckpointConnector")
    epoch_loop_class = inner("loops.training_epoch_loop._TrainingEpochLoop")
    fetcher_class = inner("loops.fetchers._DataFetcher")
    wrapping_io_class = inner("plugins.io.wrapper._WrappingCheckpointIO")
    prepared: dict[int, _FitKeeper] = {}
    """By the id of a trainer."""
    training: dict[int, _FitKeeper] = {}
    """The same, once it trains in earnest. A search for a learning rate runs the same loops before that."""

    @around(connector_class, "_restore_modules_and_callbacks")
    def restore(original: Callable[..., Any], connector: Any, checkpoint_path: Any = None, *args: Any) -> None:
        trainer = connector.trainer
        if trainer.state.fn == "fit":
            keeper = _FitKeeper(process, trainer, wrapping_io_class)
            prepared[id(trainer)] = keeper
            if keeper.restore(original, checkpoint_path):
                return
        original(connector, checkpoint_path, *args)

    @around(package.Trainer, "_run_stage")
    def run_stage(original: Callable[..., Any], trainer: Any) -> Any:
        keeper = prepared.pop(id(trainer), None)
        if keeper is None or trainer.state.fn != "fit":
            return original(trainer)
        training[id(trainer)] = keeper
        try:
            return original(trainer)
        finally:
            del training[id(trainer)]
            keeper.run.finish()

    @around(fetcher_class, "__iter__")
    def begin_pass(original: Callable[..., Any], fetcher: Any) -> Any:
        for keeper in training.values():
            keeper.place.note_new_iterator(fetcher)
        return original(fetcher)

    @around(epoch_loop_class, "on_run_start")
    def begin_epoch(original: Callable[..., Any], loop: Any, fetcher: Any) -> None:
        original(loop, fetcher)
        if id(loop.trainer) in training:
            training[id(loop.trainer)].begin_epoch(fetcher)

    @around(epoch_loop_class, "on_advance_end")
    def end_batch(original: Callable[..., Any], loop: Any, fetcher: Any) -> None:
        keeper = training.get(id(loop.trainer))
        if keeper is None:
            original(loop, fetcher)
            return
        with keeper.ending_batch(fetcher):
            original(loop, fetcher)


class _FitKeeper:
    """Keeps one call of `fit`."""

    def __init__(self, process: KeepingProcess, trainer: Any, wrapping_io_class: type) -> None:
        self._trainer = trainer
        self._wrapping_io_class = wrapping_io_class
        module = trainer.lightning_module
        settings = {name: getattr(trainer, name) for name in _SETTINGS}
        settings |= {str(name): value for name, value in module.hparams.items() if isinstance(value, int | float)}
        self.run = TrainingRun(process, settings, [module])
        self.run.doubts = ["a loader's workers draw random numbers, which cannot be kept"]
        self.place = EpochPlace(trainer)
        self._to_go_on_from: dict[str, Any] | None = None
        """A rank's file, until the epoch has been taken up again."""
        self._has_same_ranks = True

    def restore(self, load: Callable[..., None], own_checkpoint: Any) -> bool:
        """Load the kept state, unless the script resumes from a newer checkpoint. Return whether it has."""
        snapshot = self.run.find_snapshot(of_all_ranks=True)
        if snapshot is None:
            return False
        own_step = _step_of(own_checkpoint)
        if own_step > snapshot.step:
            self.run.warn(
                f"The script goes on from its own checkpoint of step {own_step}, which is newer than the kept state. "
                "Lightning saves neither the random generators nor the place in an epoch, so equal bits may end there."
            )
            return False
        self.run.go_on_from(snapshot)
        # It has the module's hyperparameters, of any class, and nobody but this job has written it.
        options = {"weights_only": False} if "weights_only" in inspect.signature(load).parameters else {}
        with self._on_own_path():
            load(self._trainer._checkpoint_connector, str(snapshot.folder / _CHECKPOINT), **options)
        self._read_own_file(snapshot)
        warnings.filterwarnings("ignore", _LOST_PLACE_WARNING)
        return True

    def begin_epoch(self, fetcher: Any) -> None:
        kept = self._to_go_on_from
        self._to_go_on_from = None
        if kept is None:
            self.place.note_first_fetch()
            return
        self.place.return_to(kept["place"], fetcher)
        if self._has_same_ranks:
            randomness.restore(kept["random"])

    @contextmanager
    def ending_batch(self, fetcher: Any) -> Iterator[None]:
        """Surround what Lightning does after a batch, such as validation."""
        trainer = self._trainer
        loop = trainer.fit_loop.epoch_loop
        self.run.count(trainer.global_step)
        yield
        # Lightning would resume from these points by repeating or skipping some of its hooks.
        is_special = loop.done or loop.batch_progress.is_last_batch or loop._should_check_val_fx(fetcher)
        if trainer.global_step and not (is_special or loop._should_accumulate()):
            self.run.offer_snapshot(trainer.global_step, self._save)

    def _save(self, folder: Path) -> None:
        """Do what `save_checkpoint` does, without its barrier, at which the others would wait if one rank failed."""
        trainer = self._trainer
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        with self._on_own_path():
            trainer.strategy.save_checkpoint(checkpoint, str(folder / _CHECKPOINT))
        if trainer.is_global_zero and not (folder / _CHECKPOINT).exists():
            raise FileNotFoundError("the Trainer's CheckpointIO has not written to the path that it was given")
        torch.save({"random": randomness.capture(), "place": self.place.capture()}, _file_of(self.run.rank, folder))
        if trainer.received_sigterm:  # Its handler has broadcast, which may have paired with a gather of the weights.
            raise InterruptedError("Lightning has handled SIGTERM in the middle of it")

    def _read_own_file(self, snapshot: KeptSnapshot) -> None:
        self._has_same_ranks = snapshot.ranks == self.run.ranks
        file = _file_of(self.run.rank % snapshot.ranks, snapshot.folder)
        self._to_go_on_from = torch.load(file, weights_only=False)

    @contextmanager
    def _on_own_path(self) -> Iterator[None]:
        """Have each rank use the path that it is given and not rank 0's, and be done with it when it returns."""
        strategy = self._trainer.strategy
        direct_io = strategy.checkpoint_io
        while isinstance(direct_io, self._wrapping_io_class):
            direct_io = vars(direct_io)["_checkpoint_io"]
        with overridden(strategy, broadcast=lambda path, src=0: path, _checkpoint_io=direct_io):
            yield


def _file_of(rank: int, folder: Path) -> Path:
    return folder / f"rank-{rank}.pt"


def _step_of(checkpoint: Any) -> int:
    """Return the step of the checkpoint that the script has chosen, or 0 if it has none, or none that can be read."""
    if not checkpoint:
        return 0
    path = Path(checkpoint)
    files = [path] if path.is_file() else [*path.glob("meta.pt"), *path.glob("*/*_model_states.pt")]  # FSDP, DeepSpeed
    try:
        return int(torch.load(files[0], map_location="meta", mmap=True, weights_only=False)["global_step"])
    except Exception:
        return 0
