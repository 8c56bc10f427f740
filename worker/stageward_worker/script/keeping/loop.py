"""Keeps the objects that a script has given to `stageward.keep`. Each rank saves its own, with a file for each."""

from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch

from stageward_worker.script.keeping import gpus, randomness
from stageward_worker.script.keeping.frameworks import torchdata
from stageward_worker.script.keeping.resharding import CannotDivide, StateFitter, meshes_in, to_plain
from stageward_worker.script.keeping.run import KeepingProcess, KeptSnapshot, TrainingRun
from stageward_worker.script.watcher import private_torch

_WATCHED_PARAMETERS = 8
_GENERATORS = "random generators"
"""Their name among the objects. No keyword argument has a space in it."""


class ObjectsKeeper:
    """Implements `LoopKeeper`."""

    def __init__(self, process: KeepingProcess, objects: Mapping[str, Any]) -> None:
        self._objects = objects
        self._steps = process.steps
        models = [kept for kept in objects.values() if isinstance(kept, torch.nn.Module)]
        self._run = TrainingRun(process, _settings(objects), models)
        self._run.doubts = [
            "the place in the data is not among what keep() was given, or the loop fetches batches ahead of its steps",
            "a loader's workers draw random numbers",
        ]
        self._loaders = {name: kept for name, kept in objects.items() if torchdata.is_stateful_loader(kept)}
        self._iterators_at_keep = self._iterators()
        self._iterators_at_first_step: dict[str, torchdata.EarlyIterator] = {}
        self._has_begun = False
        self._has_put_off = False
        self._has_optimizer = any(isinstance(kept, torch.optim.Optimizer) for kept in objects.values())
        self._watched = list(islice(self._run.parameters(), _WATCHED_PARAMETERS))
        self._updates_before_step: object = None
        self._random_state: randomness.RandomState | None = None
        """That of the snapshot, until the first step begins. What the script draws before then, it has drawn before."""
        self.restored_step = 0

        snapshot = self._run.find_snapshot(of_all_ranks=False)
        if snapshot and snapshot.ranks != self._run.ranks:
            snapshot = self._run.find_snapshot(of_all_ranks=True)
        if snapshot:
            self._restore(snapshot)

    def before_step(self) -> None:
        if not self._run.is_current:
            raise RuntimeError("Another keep() has come since this one. Give all of a loop's objects to one call.")
        if self._random_state:
            randomness.restore(self._random_state)
            self._random_state = None
        if not (self._has_begun or self.restored_step):
            self._iterators_at_first_step = self._iterators()
        self._has_begun = True
        self._updates_before_step = self._updates()

    def after_step(self, step: int, *, is_last: bool) -> None:
        self._check_early_iterators()
        self._run.count(step)
        # Gradients that are being accumulated are in no state dict. And the code after a loop expects it to have run.
        is_accumulating = self._has_optimizer and self._updates() == self._updates_before_step
        if is_accumulating or is_last:
            return
        # A loop that works out its epoch from the step would spend the next epoch on the empty rest of this one.
        ends_epoch = any(map(torchdata.has_given_last_batch, self._loaders.values()))
        self._has_put_off = ends_epoch and not self._has_put_off
        if not self._has_put_off:
            self._run.offer_snapshot(step, self._save)

    def _updates(self) -> object:
        """Return something that changes when an optimizer steps. A compiled one is not counted, but writes in place."""
        return self._steps.optimizer_steps, [private_torch.version_of(parameter) for parameter in self._watched]

    def _iterators(self) -> dict[str, torchdata.EarlyIterator]:
        return {name: torchdata.EarlyIterator(loader) for name, loader in self._loaders.items()}

    def _check_early_iterators(self) -> None:
        """Once the first step has finished, tell the user of a loop whose place in the data cannot be restored."""
        for name, iterator in self._iterators_at_keep.items():
            if iterator.is_in_use():
                raise RuntimeError(
                    f"The loop takes its batches from an iterator of '{name}' that was made before keep() was called, "
                    "so a restart would begin the data again. Call keep() first."
                )
        for name, iterator in self._iterators_at_first_step.items():
            if iterator.had_yielded and iterator.is_in_use():
                self._run.warn(
                    f"The loop takes batches from '{name}' ahead of their steps, so a restart would skip some. "
                    "Take each within its step, as zip(state.steps(...), batches) does in this order."
                )
        self._iterators_at_keep = {}
        self._iterators_at_first_step = {}

    def _save(self, folder: Path) -> None:
        torch.save(randomness.capture(), _file_of(folder, self._run.rank, _GENERATORS))
        for name, kept in self._objects.items():
            state = torchdata.state_of(kept) if name in self._loaders else kept.state_dict()
            torch.save(to_plain(state), _file_of(folder, self._run.rank, name))

    def _restore(self, snapshot: KeptSnapshot) -> None:
        self._run.go_on_from(snapshot)
        self.restored_step = snapshot.step
        ranks = list(range(snapshot.ranks))
        if snapshot.ranks == self._run.ranks:
            ranks = [self._run.rank]
            self._random_state = _read(_file_of(snapshot.folder, self._run.rank, _GENERATORS), "cpu")
        parameters = [list(kept.parameters()) for kept in self._objects.values() if isinstance(kept, torch.nn.Module)]
        optimizers = [kept.param_groups for kept in self._objects.values() if isinstance(kept, torch.optim.Optimizer)]
        fitter = StateFitter(set(meshes_in([parameters, optimizers])))
        for name in self._objects:
            self._load(name, [_file_of(snapshot.folder, rank, name) for rank in ranks], fitter)

    def _load(self, name: str, files: list[Path], fitter: StateFitter) -> None:
        kept = self._objects[name]
        holds_weights = isinstance(kept, torch.nn.Module | torch.optim.Optimizer)
        # Those two move what they load to their device. Any other object may take its tensors as they come.
        states = [_read(file, "cpu" if holds_weights else _on_own_device) for file in files]
        if isinstance(kept, torch.nn.Module):
            _take_first_ranks_buffers(kept, states)
        try:
            state = fitter.fit(states, name)
        except CannotDivide as error:
            cause = f"The kept state of '{name}' cannot be divided among {self._run.ranks} ranks, as {error}."
            if holds_weights:
                raise RuntimeError(f"{cause} Launch the script with {len(files)} ranks again.") from None
            self._run.warn(f"{cause} It begins anew.")
            return
        kept.load_state_dict(state)
        if name in self._loaders:
            torchdata.resume_without_drawing(kept)


def _file_of(folder: Path, rank: int, name: str) -> Path:
    return folder / f"rank-{rank}.{quote(name, safe=' ')}.pt"


def _read(file: Path, device: Any) -> Any:
    return torch.load(file, device, weights_only=False, mmap=True)  # Only this job has written it.


def _on_own_device(storage: Any, location: str) -> Any:
    """The rank may have another GPU than before, and the script need not have made it the current one."""
    if not location.startswith("cuda"):
        return storage
    return storage.cuda(next(iter(gpus.in_use()), None))


def _take_first_ranks_buffers(model: torch.nn.Module, states: list[Any]) -> None:
    """Do what DDP does before each forward. Buffers such as BatchNorm's differ between the ranks after a step."""
    first, *others = states
    if not others:
        return
    buffers = {id(buffer) for buffer in model.buffers()}
    for name, value in model.state_dict(keep_vars=True).items():
        if id(value) in buffers and isinstance(first.get(name), torch.Tensor):
            for state in others:
                state[name] = first[name]


def _settings(objects: Mapping[str, Any]) -> dict[str, object]:
    """Return what tells this run from another of the same script: the kinds of its objects, and its hyperparameters."""
    settings: dict[str, object] = {name: type(kept).__name__ for name, kept in objects.items()}
    for name, kept in objects.items():
        if isinstance(kept, torch.optim.Optimizer):
            settings |= {f"{name}.{key}": value for key, value in kept.defaults.items() if isinstance(value, float)}
    return settings
