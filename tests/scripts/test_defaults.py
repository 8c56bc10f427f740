"""Real scripts under the default limits: the healthy ones finish, and the others end at their own time-out."""

from contextlib import closing

import pytest

from stageward_cli.drill.faults import draw_trials
from stageward_cli.drill.network import can_make_network
from stageward_cli.drill.runner import Runner
from tests.support.scripts import CASES, HEALTHY, assert_named, run_script, script_job


def in_full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def test_a_rank_that_is_suspended_gets_an_alert_and_goes_on(jobs):
    result = run_script(jobs, HEALTHY, "is_suspended")
    (alert,) = jobs.client.alerts(job=result.record["id"])
    assert (result.record["state"], result.incidents, alert["rank"]) == ("succeeded", [], 1)
    assert ("--set timeouts.frozen_s" in alert["summary"], "in suspend" in alert["stack"]) == (True, True)


@pytest.mark.parametrize(
    ("case", "ranks"),
    [
        in_full("sends_from_an_installed_package", 2),
        in_full("sends_from_an_event_loop", 2),
        in_full("sends_from_a_callback", 3),
        in_full("receives_out_of_order", 2),
        in_full("makes_groups_of_its_own", 4),
        in_full("outlasts_its_groups_time_out", 2),
        in_full("keeps_a_caught_error", 1),
    ],
)
def test_a_healthy_script_meets_no_proof(jobs, case, ranks):
    result = run_script(jobs, HEALTHY, case, ranks=ranks)
    assert (result.record["state"], result.incidents, result.warnings) == ("succeeded", [], [])


@pytest.mark.parametrize(
    ("case", "kind", "mark"), [("never_arrives", "stuck_compute", "sleep"), in_full("frozen", "rank_frozen", "frozen")]
)
def test_at_the_scripts_own_time_out_the_culprit_is_named(jobs, case, kind, mark):
    result = run_script(jobs, CASES, case, env={"TIMEOUT_S": "5"})
    assert result.culprits == [(kind, 1, "fail")], result.record["reason"]
    assert "the script's own process group" in result.incidents[0]["finding"]
    assert_named(result.incidents[0], 1, mark)


def test_under_watch_only_a_deadlock_is_recorded_and_lasts_until_torch_raises(jobs):
    id = jobs.client.submit(script_job(CASES, "ring_of_sends", watch_only=True, env={"TIMEOUT_S": "6"}))["id"]
    assert jobs.until(id, lambda record: record["incidents"])["state"] != "failed"
    result = jobs.finish(id)
    assert result.culprits == [("deadlock", None, "none"), ("unexplained_stall", None, "fail")]
    assert_named(result.incidents[0], 0, "ring")


@pytest.fixture(scope="module")
def runner(cluster, tmp_path_factory, pytestconfig):
    folder, device = tmp_path_factory.mktemp("drill"), pytestconfig.getoption("device")
    with closing(Runner(cluster, folder, device, has_links=can_make_network())) as runner:
        yield runner


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "moment"),
    [
        *(
            ("script", each)
            for each in ("long pause", "GIL held", "all pause", "suspended", "late thread", "slow save")
        ),
        *(("script_nodes", each) for each in ("outage", "silent agent")),
    ],
)
def test_the_drills_awkward_scripts_finish_with_the_same_bits(runner, kind, moment):
    if kind == "script_nodes" and not can_make_network():
        pytest.skip("making network namespaces needs root")
    outcome = runner.run(next(trial for trial in draw_trials(1000, 0, [kind]) if trial.moment == moment))
    assert outcome.passed, outcome
