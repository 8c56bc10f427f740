"""`Branches` grows when the followed code takes a new way, and only then."""

import sys
import textwrap
from types import FunctionType

import pytest

from stageward_worker.rank.training.branches import Branches


def chooses(flag):
    return 2 if flag else 1


def skips(flag):
    value = 1
    if not flag:
        value = 2
    return value


def loops(flag):
    return sum(item for item in range(flag))


def dispatches(flag):
    return (lambda: 1, lambda: 2)[flag]()


def catches(flag):
    try:
        return {False: 1}[flag]
    except KeyError:
        return 2


def grows(branches, function, argument):
    known = len(branches)
    with branches.following():
        function(argument)
    return len(branches) > known


@pytest.fixture
def branches():
    return Branches(lambda name: name == __name__)


@pytest.mark.parametrize("function", [chooses, skips, loops, dispatches, catches])
def test_each_way_is_new_once(branches, function):
    flags = [False] * 100 + [True] * 100 + [False]
    assert [index for index, flag in enumerate(flags) if grows(branches, function, flag)] == [0, 100]


def test_generated_code_may_have_constants_without_a_hash(branches):
    code = chooses.__code__.replace(co_consts=(*chooses.__code__.co_consts, []))
    assert grows(branches, FunctionType(code, globals()), True)


def test_other_modules_are_not_followed(branches):
    assert not grows(branches, textwrap.dedent, " text")


def test_an_error_leaves_nothing_behind(branches):
    with pytest.raises(TypeError), branches.following():
        loops(None)
    assert sys.gettrace() is None


def test_a_debugger_keeps_its_place(branches):
    def debugger(frame, event, argument):
        return None

    sys.settrace(debugger)
    try:
        assert not grows(branches, chooses, True)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(None)
