import pytest

from stageward_coordinator.watchdog.jobs.supervisor import rest_after_look_s


@pytest.mark.parametrize(("busy_s", "rest_s"), [(0.001, 0.05), (0.05, 0.1), (0.4, 0.4), (30, 1)])
def test_slow_looks_leave_half_the_time_to_heartbeats_and_one_that_stalled_delays_no_diagnosis(busy_s, rest_s):
    assert rest_after_look_s(busy_s) == pytest.approx(rest_s)
