"""The watcher's journal, and the names that it goes by."""

import base64
import importlib
import sys
from functools import reduce

import pytest
from torch import nn

from stageward_coordinator.script.journals import read_journal
from stageward_proto import control_pb2 as pb
from stageward_worker.script.watcher.journal import Journal
from stageward_worker.script.watcher.module_names import ModuleNames, owners_of
from stageward_worker.script.watcher.origins import OpOrigin
from stageward_worker.script.watcher.private_torch import ISSUERS
from stageward_worker.script.watcher.purposes import OpPurpose
from stageward_worker.script.watcher.steps import FinishedStep


def finish_step(journal, number):
    journal.note_optimizer_step(sys._getframe())
    journal.steps.last = FinishedStep(number, 0)


def note(journal, name):
    journal.note(OpOrigin("0", name), sys._getframe())


def read(journal):
    return read_journal(base64.b64decode(journal.encoded(str, ["0"], None)))


def names_at(journal, step):
    return [event.name for event in read(journal).of_group("0").at(step)]


def test_what_stands_below_the_optimizers_step_in_the_loop_is_part_of_that_step():
    journal = Journal()
    for step in range(1, 6):
        if step == 4:
            note(journal, "before")
        finish_step(journal, step)
        if step in (1, 3):
            note(journal, "after")
    assert [names_at(journal, step) for step in range(1, 6)] == [["after"], [], ["after"], ["before"], []]


def test_a_resumed_script_has_its_own_steps_numbers():
    journal = Journal()
    for step in (41, 42):
        note(journal, f"in {step}")
        journal.steps.resumed_after = 40
        finish_step(journal, step)
    assert [names_at(journal, step) for step in (41, 42)] == [["in 41"], ["in 42"]]


@pytest.mark.parametrize(("period", "keeps_the_start"), [(100_000, True), (2, False)])
def test_equal_steps_take_no_room_and_the_oldest_of_changing_ones_are_dropped(period, keeps_the_start):
    journal = Journal()
    for step in range(1, 30_001):
        journal.note(OpOrigin("0", "barrier" if step % period == 0 else "all_reduce"), None)
        journal.steps.last = FinishedStep(step, 0)
    assert (read(journal).first_step == 1, read(journal).is_from_start) == (keeps_the_start, keeps_the_start)
    assert names_at(journal, 29_999) == ["all_reduce"]


def test_a_script_without_steps_does_not_fill_the_memory():
    journal = Journal()
    for _ in range(60_000):
        journal.note(OpOrigin("0", "barrier"), None)
    assert (read(journal).is_cut, len(names_at(journal, 1))) == (True, 50_000)


def test_a_module_is_named_by_its_path_in_the_outermost_one_that_runs():
    names = ModuleNames()
    found = []
    model = nn.Sequential(nn.Identity(), nn.Sequential(nn.Identity()))
    model[1][0].register_forward_pre_hook(lambda module, _: found.append(names.of(module).path))
    model(0)
    assert found == ["1.0"]


def test_unused_parameters_are_told_by_the_largest_modules_that_have_no_others():
    unused = ["vision.0.weight", "vision.1.weight", "text.bias"]
    assert owners_of(unused, [*unused, "text.weight"]) == ["vision", "text.bias"]


def test_the_watchers_purposes_are_those_of_the_protocol():
    assert list(OpPurpose) == pb.Origin.Purpose.keys()


@pytest.mark.parametrize("key", [key for key in ISSUERS if key.startswith("torch")])
def test_torch_has_all_the_code_that_a_purpose_is_told_by(key):
    module_name, _, name = key.partition(":")
    module = importlib.import_module(module_name)
    if name:
        found = reduce(getattr, name.split("."), module)
        assert (found.__module__, found.__qualname__) == (module_name, name)
