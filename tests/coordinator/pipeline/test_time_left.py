"""The estimate of a job's remaining time, held against the sum of the steps that then follow."""

import pytest

from stageward_coordinator.pipeline.time_left import TimeLeft
from stageward_proto import control_pb2 as pb


def result(step, seconds, attempt=1):
    return pb.StepResult(commit=pb.Commit(step=step, attempt=attempt), seconds=seconds)


@pytest.mark.parametrize(("every", "done", "last"), [(10, 11, 100), (10, 19, 95), (1000, 1900, 5000), (1, 3, 9)])
def test_slow_evaluations_count_however_rare_they_are(every, done, last):
    seconds = {step: 21 if step % every == 0 or step == last else 1 for step in range(1, last + 1)}
    time_left = TimeLeft(every)
    for step in range(1, done + 1):
        time_left.add(result(step, seconds[step]))
    assert time_left.seconds_until(last) == sum(seconds[step] for step in range(done + 1, last + 1))


def test_it_is_known_to_be_too_short_until_an_evaluation_has_been_timed():
    time_left = TimeLeft(3)
    is_least = []
    for step in range(1, 5):
        time_left.add(result(step, 1))
        is_least.append(time_left.leaves_out_evaluations)
    assert is_least == [True, True, False, False]
    assert not TimeLeft(None).leaves_out_evaluations


def test_a_start_and_a_recovery_do_not_count_but_a_slow_step_now_and_then_does():
    time_left = TimeLeft(None)
    time_left.add(result(1, 600))
    assert time_left.seconds_until(14) is None
    for each in (result(2, 1), result(3, 600, attempt=2), result(4, 3, attempt=2)):
        time_left.add(each)
    assert time_left.seconds_until(14) == 20
