"""Whichever step a run fails in, it goes on from its snapshot to the weights of a run that nobody keeps.

These have one rank and a stand-in for its agent, so that they can afford to try every step.
"""

import importlib
import math
import signal
import tempfile
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import stageward
from stageward import keeping
from stageward_worker.script.keeping import run
from stageward_worker.script.keeping.frameworks import lightning as lightning_adapter
from stageward_worker.script.keeping.frameworks import overrides
from stageward_worker.script.keeping.frameworks import trainer as trainer_adapter
from stageward_worker.script.keeping.loop import ObjectsKeeper
from stageward_worker.script.watcher.steps import Steps

ROWS = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
STEPS = 10


class Fault(Exception):
    pass


class Agent:
    """Holds the newest snapshot."""

    def __init__(self, folder, *, refuses=False):
        self.folder = folder
        self.found = {"is_refused": True} if refuses else {}
        self.warnings = []

    def ask(self, question, **details):
        match question:
            case "find":
                return self.found
            case "room":
                self.room = tempfile.mkdtemp(dir=self.folder)
                return {"folder": self.room, "whole_step": 0}
            case "saved":
                self.found = details | {"folder": self.room, "is_on_disk": False}
            case "failed":
                self.warn(details["reason"])
        return {"earlier": None}

    tell = ask

    def warn(self, text):
        self.warnings.append(text)


class Attempts:
    """Runs a script, which is a function that calls `begin_step` in each step and returns its model."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self.monkeypatch = monkeypatch
        self.adapt = lambda process: None
        self.steps = 0

    def run(self, script, agent, fault_in=None):
        def begin_step():
            self.steps += 1
            if self.steps == fault_in:
                raise Fault

        self.steps = 0
        process = run.KeepingProcess(agent, Steps())
        with self.monkeypatch.context() as patches:
            patches.setattr(run, "TIME_SHARE", math.inf)
            patches.setattr(keeping, "make_keeper", partial(ObjectsKeeper, process))
            patches.setattr(overrides, "setattr", patches.setattr, raising=False)  # So that they are undone too.
            self.adapt(process)
            torch.manual_seed(0)
            return [value.tolist() for value in script(begin_step).state_dict().values()]

    def assert_goes_on(self, script, most_redone=1):
        undisturbed = self.run(script, Agent(self.folder, refuses=True))
        steps = self.steps
        for fault_in in range(2, steps + 1):
            agent = Agent(self.folder)
            with pytest.raises(Fault):
                self.run(script, agent, fault_in)
            assert (self.run(script, agent), agent.warnings) == (undisturbed, []), fault_in
            assert fault_in - 1 + self.steps - steps in range(most_redone + 1)


@pytest.fixture
def attempts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Attempts(tmp_path, monkeypatch)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def new_model():
    return nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.3), nn.Linear(6, 4))


def by_epochs(state, loader):
    for _ in range(state.step // len(loader), 3):
        yield from zip(state.steps(STEPS), loader, strict=False)


def with_next(state, loader):
    batches = iter(loader)
    for step in state.steps(STEPS):
        batch = next(batches, None)
        if batch is None:
            batches = iter(loader)
            batch = next(batches)
        yield step, batch


def batch_first(state, loader):
    return ((step, batch) for batch, step in zip(loader, state.steps(STEPS), strict=False))


def by_hand(begin_step, loop, accumulate=1, rows=ROWS):
    model = new_model()
    optimizer = torch.optim.Adam(model.parameters())
    loader = StatefulDataLoader(rows, 3, shuffle=rows is ROWS)
    seldom_used = StatefulDataLoader(ROWS, 6)
    state = stageward.keep(model=model, optimizer=optimizer, loader=loader, seldom_used=seldom_used)
    for step, batch in loop(state, loader):
        begin_step()
        if step % 6 == 0:
            batch = torch.cat([batch, *seldom_used])
        model(batch).square().mean().backward()
        if step % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model


@pytest.mark.parametrize(
    ("options", "most_redone"),
    [
        ({"loop": by_epochs}, 1),
        ({"loop": with_next}, 1),
        ({"loop": with_next, "rows": Stream()}, 0),
        ({"loop": with_next, "accumulate": 3}, 2),
    ],
)
def test_a_hand_written_loop(attempts, options, most_redone):
    attempts.assert_goes_on(partial(by_hand, **options), most_redone)


def test_a_loop_that_takes_its_batch_before_its_step_is_warned(attempts, tmp_path):
    agent = Agent(tmp_path)
    attempts.run(partial(by_hand, loop=batch_first), agent)
    (warning,) = agent.warnings
    assert warning.startswith("The loop takes batches from 'loader' ahead of their steps")


def with_lightning(begin_step, loader, own_checkpoint=None, **options):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = new_model()

        def training_step(self, batch):
            begin_step()
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    module = Module()
    options |= {"logger": False, "enable_progress_bar": False, "enable_checkpointing": bool(own_checkpoint)}
    lightning.Trainer("cpu", max_epochs=2, **options).fit(module, loader(), ckpt_path=own_checkpoint)
    return module


def with_checkpoints(every):
    def script(begin_step):
        from lightning.pytorch.callbacks import ModelCheckpoint

        saving = ModelCheckpoint("own", save_last=True, every_n_train_steps=every)
        return with_lightning(begin_step, partial(DataLoader, ROWS, 2, shuffle=True), "last", callbacks=saving)

    return script


@pytest.fixture
def lightning_attempts(attempts):
    attempts.adapt = partial(lightning_adapter.install, importlib.import_module("lightning.pytorch"))
    return attempts


@pytest.mark.full
@pytest.mark.filterwarnings("error:You're resuming")
@pytest.mark.parametrize("loader", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("rows", [ROWS, Stream()])
def test_lightning(lightning_attempts, loader, rows):
    lightning_attempts.assert_goes_on(partial(with_lightning, loader=partial(loader, rows, 3, shuffle=rows is ROWS)))


@pytest.mark.full
def test_lightning_prefers_the_kept_state_to_its_own_checkpoint_of_the_same_step(lightning_attempts, tmp_path):
    agent = Agent(tmp_path)
    with pytest.raises(Fault):
        lightning_attempts.run(with_checkpoints(every=3), agent, fault_in=4)
    weights = lightning_attempts.run(with_checkpoints(every=3), agent)
    (tmp_path / "own").rename("earlier")
    assert weights == lightning_attempts.run(with_checkpoints(every=3), Agent(tmp_path, refuses=True))


@pytest.mark.full
def test_lightning_says_what_a_newer_checkpoint_of_its_own_lacks(lightning_attempts, tmp_path):
    agent = Agent(tmp_path)
    with pytest.raises(Fault):
        lightning_attempts.run(with_checkpoints(every=6), agent, fault_in=7)
    lightning_attempts.run(with_checkpoints(every=6), agent)
    (warning,) = agent.warnings
    assert warning.startswith("The script goes on from its own checkpoint of step 6")


@pytest.mark.full
def test_a_snapshot_in_which_lightning_handles_sigterm_is_dropped(lightning_attempts, tmp_path):
    from lightning.pytorch import Callback

    class Preemption(Callback):
        def on_save_checkpoint(self, trainer, *_):
            if trainer.global_step == 3:
                signal.raise_signal(signal.SIGTERM)

    agent = Agent(tmp_path)
    script = partial(with_lightning, loader=partial(DataLoader, ROWS, 2), callbacks=Preemption())
    handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with pytest.raises(SystemExit):
        lightning_attempts.run(script, agent)
    signal.signal(signal.SIGTERM, handler)  # On this way out, Lightning leaves its own in place.
    assert (agent.found["step"], "SIGTERM" in agent.warnings[0]) == (2, True)


@pytest.mark.full
def test_a_trainers_snapshots_print_nothing(attempts, tmp_path, capfd):
    import transformers

    def script(begin_step):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
        arguments = transformers.TrainingArguments("output", use_cpu=True, save_strategy="no", log_level="info")
        transformers.Trainer(model, arguments, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}] * 16).train()
        return model

    attempts.adapt = partial(trainer_adapter.install, importlib.import_module("transformers.trainer"))
    agent = Agent(tmp_path)
    verbosity = transformers.logging.get_verbosity()
    attempts.run(script, agent)
    transformers.logging.set_verbosity(verbosity)
    printed = capfd.readouterr().err
    assert (agent.found["step"], "Writing model" in printed, str(tmp_path) in printed) == (5, False, False)
