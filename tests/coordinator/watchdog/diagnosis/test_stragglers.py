"""Slowness is judged against the costs and the other ranks, and only once it has lasted."""

import pytest

from stageward.spec.job import Timeouts
from stageward_coordinator.watchdog.diagnosis.job_view import JobView
from stageward_coordinator.watchdog.diagnosis.stragglers import Stragglers
from stageward_proto import control_pb2 as pb
from tests.support.reports import rank, views


def stragglers(steps, step_s=1.0, expected_s=(0.1, 0.1, 0.1)):
    """Each step is the ranks' compute times, of which the costs predict `expected_s`. Returns (step, rank) pairs."""
    watch, found = Stragglers(expected_s.__getitem__), []
    for step, times in enumerate(steps, start=1):
        ranks = [rank(result=pb.StepResult(commit=pb.Commit(step=step), compute_s=seconds)) for seconds in times]
        found += [(i.step, i.rank) for i in watch.update(JobView(views(ranks), Timeouts()), step * step_s)]
    return found


def test_a_rank_that_stays_slow_is_named_once():
    assert stragglers([(0.1, 0.3, 0.1)] * 20) == [(6, 1)]


def test_short_steps_have_to_be_slow_for_two_seconds():
    assert stragglers([(0.1, 0.3, 0.1)] * 20, step_s=0.25) == [(9, 1)]


@pytest.mark.parametrize(
    "steps",
    [[(0.5, 0.5, 0.5)] * 20, [(0.1, 0.19, 0.1)] * 20, ([(0.1, 0.3, 0.1)] * 5 + [(0.1, 0.1, 0.1)]) * 4],
    ids=["all are slow", "not twice as slow", "slow only at times"],
)
def test_nobody_is_named_otherwise(steps):
    assert stragglers(steps) == []


def test_time_that_every_rank_spends_beyond_its_costs_does_not_make_the_lightest_a_straggler():
    assert stragglers([(0.2, 0.101)] * 20, expected_s=(0.1, 0.001)) == []
