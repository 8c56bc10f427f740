"""Keeps the state of Hugging Face's `Trainer`, and so of TRL's trainers too. A snapshot is one of its checkpoints."""

import json
import logging
import sys
from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from stageward_worker.script.keeping.frameworks.overrides import around, overridden
from stageward_worker.script.keeping.run import KeepingProcess, TrainingRun

_SETTINGS = (
    *("learning_rate", "weight_decay", "seed", "data_seed", "max_steps", "num_train_epochs"),
    *("per_device_train_batch_size", "gradient_accumulation_steps"),
)
_STATE_FILE = "trainer_state.json"
_LOGGERS = ("transformers", "accelerate", "DeepSpeed")


def install(module: ModuleType, process: KeepingProcess) -> None:
    keepers: dict[int, _TrainerKeeper] = {}
    """By the id of each trainer that is training."""

    # No callback will do here. The Trainer saves after it has evaluated, which draws random numbers.
    @around(module.Trainer, "_maybe_log_save_evaluate")
    def after_own_save(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        keeper = keepers.get(id(trainer))
        if keeper:
            keeper.run.count(trainer.state.global_step)
        result = original(trainer, *args, **kwargs)
        if keeper:
            keeper.offer_snapshot()
        return result

    @around(module.Trainer, "train")
    def train(
        original: Callable[..., Any],
        trainer: Any,
        resume_from_checkpoint: Any = None,
        trial: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if trial is not None:
            process.agent.warn("No state is kept in a search for hyperparameters, as its trials need not repeat.")
            return original(trainer, resume_from_checkpoint, trial, *args, **kwargs)
        own_checkpoint = resume_from_checkpoint
        if own_checkpoint is True and Path(trainer.args.output_dir).is_dir():
            own_checkpoint = module.get_last_checkpoint(trainer.args.output_dir)
        keeper = _TrainerKeeper(process, trainer)
        checkpoint = keeper.checkpoint_in_place_of(own_checkpoint) or resume_from_checkpoint
        keepers[id(trainer)] = keeper
        try:
            return original(trainer, checkpoint, trial, *args, **kwargs)
        finally:
            del keepers[id(trainer)]
            keeper.run.finish()


class _TrainerKeeper:
    """Keeps one call of `train`."""

    def __init__(self, process: KeepingProcess, trainer: Any) -> None:
        self._trainer = trainer
        settings = {name: getattr(trainer.args, name) for name in _SETTINGS}
        self.run = TrainingRun(process, settings, [trainer.model])
        self.run.doubts = _doubts(trainer)
        self._last_step = 0

    def checkpoint_in_place_of(self, own_checkpoint: object) -> str | None:
        """Return the kept checkpoint, unless the script is about to resume from a newer one."""
        snapshot = self.run.find_snapshot(of_all_ranks=True)
        if snapshot is None or snapshot.step < _step_of(own_checkpoint):
            return None
        self.run.go_on_from(snapshot)
        return str(_checkpoint_in(snapshot.folder, snapshot.step))

    def offer_snapshot(self) -> None:
        """The Trainer comes here after each step, and again when it has dealt with the end of an epoch."""
        state = self._trainer.state
        control = self._trainer.control
        is_second_time = state.global_step == self._last_step
        self._last_step = state.global_step
        ends_epoch = float(state.epoch).is_integer()
        # From a checkpoint that is made on the way out, it would train on, and it would skip an epoch's last callbacks.
        if not (control.should_training_stop or control.should_epoch_stop) and ends_epoch == is_second_time:
            self.run.offer_snapshot(state.global_step, partial(self._save, state.global_step))

    def _save(self, step: int, folder: Path) -> None:
        trainer = self._trainer
        whole_and_private = overridden(
            trainer.args,
            output_dir=str(folder),
            save_only_model=False,
            push_to_hub=False,
            save_strategy=type(trainer.args.save_strategy).NO,  # Or this could become its best checkpoint.
        )
        callbacks_unchanged = overridden(trainer.state, stateful_callbacks=deepcopy(trainer.state.stateful_callbacks))
        without_tokenizer = overridden(trainer, processing_class=None, data_collator=None)  # It is slow to save.
        with whole_and_private, callbacks_unchanged, without_tokenizer, _in_silence():
            trainer._save_checkpoint(trainer.model_wrapped, None)
        if trainer.args.should_save and not (_checkpoint_in(folder, step) / _STATE_FILE).exists():
            raise FileNotFoundError(f"{type(trainer).__name__} saves no {_STATE_FILE}, and so could not resume")


@contextmanager
def _in_silence() -> Iterator[None]:
    """Keep each snapshot from printing a progress bar, and the paths of files that are about to be deleted."""
    with ExitStack() as stack:
        stack.enter_context(overridden(sys.modules["transformers.utils.logging"], _tqdm_active=False))
        for logger in map(logging.getLogger, _LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _checkpoint_in(folder: Path, step: int) -> Path:
    return folder / f"checkpoint-{step}"


def _step_of(checkpoint: object) -> int:
    """Return the step of a checkpoint, or 0 if there is none, or it was left half written."""
    try:
        return int(json.loads(Path(str(checkpoint), _STATE_FILE).read_bytes())["global_step"])
    except (OSError, ValueError):
        return 0


def _doubts(trainer: Any) -> list[str]:
    if trainer.args.ignore_data_skip:
        return ["ignore_data_skip makes the Trainer begin the epoch again"]
    doubts = ["the data set or the collator draws random numbers, which the Trainer's resume does not repeat"]
    if not isinstance(trainer.train_dataset, Sized):
        doubts.insert(0, "the Trainer's resume finds its place in a stream only during the first pass over it")
    return doubts
