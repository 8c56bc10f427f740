"""Real scripts that go wrong on gloo, and the incident that each gets."""

import pytest

from tests.support.harness import ROOT
from tests.support.matrices import sampled
from tests.support.script_models import MISTAKES, MODELS, Mistake, assert_explained
from tests.support.scripts import CASES, HANGS, assert_diagnosed, assert_named, run_script, script_job

HUGGING_FACE = ROOT / "tests/scripts/hugging_face.py"
ON_GLOO = HANGS | {
    "raises_and_cleans_up_slowly": (2, "workload_error", 1, 1, "raises"),
    "frozen": (2, "rank_frozen", 1, 1, "frozen"),
    "holds_the_gil": (2, "stuck_compute", 1, 1, "gil"),
    "blocked_alone": (1, "stuck_compute", 0, 0, "alone"),
    "exits_with_7": (2, "rank_died", 1, 1, "exit"),
    "receives_after_many_messages": (2, "deadlock", None, 1, "receives"),
    "a_send_against_a_barrier": (2, "deadlock", None, 0, "isend"),
    "a_group_that_only_some_make": (2, "deadlock", None, 0, "new_group"),
    "a_smaller_size": (3, "collective_mismatch", 0, 0, "smaller"),
    "different_roots": (3, "collective_mismatch", 1, 1, "roots"),
    "a_buffer_too_small": (2, "collective_mismatch", 1, 1, "buffer"),
    "leaves_and_lingers": (2, "rank_left", 1, 0, "lingers"),
}
ALWAYS = ("different_sizes", "fewer_batches", "pipeline_of_unequal_schedules", "frozen")


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.full] * (case not in ALWAYS)) for case in ON_GLOO]
)
def test_the_incident_names_the_cause_and_the_users_own_line(jobs, case):
    assert_diagnosed(jobs, case, ON_GLOO[case])


ALWAYS_EXPLAINED = ("skipped_tower", "skipped_expert", "one_more_all_reduce")


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.full] * (case not in ALWAYS_EXPLAINED)) for case in MISTAKES]
)
def test_the_incident_has_the_step_where_the_ranks_parted_and_the_cure(jobs, tmp_path, case):
    assert_explained(run_script(jobs, MODELS, case, tmp_path), MISTAKES[case])


@pytest.mark.full
@pytest.mark.parametrize("case", ["skipped_tower", "skipped_expert", "one_more_all_reduce", "skipped_new_group"])
def test_rank_0_of_three_is_blamed_like_any_other(jobs, case):
    assert_explained(run_script(jobs, MODELS, case, ranks=3, env={"CULPRIT": "0"}), MISTAKES[case], culprit=0)


@pytest.mark.full
def test_a_stray_collective_in_the_first_step_is_not_laid_to_ddps_second_forward(jobs):
    mistake = Mistake("rank 1 called all_reduce", "equally often", mark="log", step=1)
    assert_explained(run_script(jobs, MODELS, "logs_alone_in_the_first_step", ranks=3), mistake)


@pytest.mark.full
def test_ranks_that_differ_in_their_lines_steps_and_groups_are_left_alone(jobs):
    result = run_script(jobs, MODELS, "differs_and_is_healthy", ranks=3)
    assert (result.record["state"], result.incidents, result.warnings) == ("succeeded", [], [])


def test_a_rank_that_never_arrives_gets_a_warning_first_and_those_that_wait_share_a_stack(jobs):
    result = assert_diagnosed(jobs, "never_arrives", (3, *HANGS["never_arrives"][1:]))
    warnings = [alert for alert in jobs.client.alerts(job=result.record["id"]) if alert["kind"] == "slow_compute"]
    # On a busy machine, a rank that is late at the start gets a warning too.
    assert [warning["rank"] for warning in warnings if "time.sleep(FOR_EVER)" in warning["stack"]] == [1]
    assert "Ranks 0 and 2:" in result.incidents[0]["stack"]
    assert [(wait["rank"], wait["op"], wait["on_rank"]) for wait in result.incidents[0]["waits"]] == [
        (0, "all_reduce #1", 1),
        (2, "all_reduce #1", 1),
    ]


def test_unwaited_ops_other_threads_saves_and_evaluations_are_no_hang(jobs):
    result = run_script(jobs, CASES, "only_looks_stuck", compute_s=2.5)
    assert (result.record["state"], result.incidents) == ("succeeded", [])


@pytest.mark.full
def test_ranks_that_all_stand_still_are_an_unexplained_stall(jobs):
    assert run_script(jobs, CASES, "everyone_sleeps", compute_s=3).culprits == [("unexplained_stall", None, "fail")]


@pytest.mark.full
def test_a_restart_lets_a_save_finish(jobs, tmp_path):
    result = run_script(jobs, CASES, "killed_while_another_writes", restarts=1, env={"SAVED": str(tmp_path / "saved")})
    assert (result.record["state"], result.culprits) == ("succeeded", [("rank_died", 1, "restart")])


@pytest.mark.full
def test_a_straggler_is_named_and_left_running(jobs):
    id = jobs.client.submit(script_job(CASES, "straggles", ranks=3))["id"]
    record = jobs.until(id, lambda record: record["incidents"])
    assert [(each["kind"], each["rank"], each["action"]) for each in record["incidents"]] == [("straggler", 1, "none")]
    assert record["step_s"] >= 0.2


@pytest.mark.full
@pytest.mark.parametrize("case", ["pipeline", "compiled"])
def test_steps_are_counted_and_nothing_is_printed(jobs, case):
    result = run_script(jobs, CASES, case)
    assert (result.record["state"], result.record["step"], result.record["warnings"]) == ("succeeded", 3, [])
    assert [line for line in jobs.client.logs(result.record["id"]) if "stageward" in line["text"].lower()] == []


@pytest.mark.parametrize(
    "fault", sampled([("trainer", "hang"), ("trainer", "kill"), ("accelerate", "hang"), ("accelerate", "kill")], 4)
)
@pytest.mark.full
def test_hugging_face_scripts_are_diagnosed_and_restarted_unchanged(jobs, tmp_path, fault):
    library, harm = fault
    result = run_script(
        jobs, HUGGING_FACE, library, tmp_path, restarts=1, env={"FAULT": harm}, compute_s=5, startup_s=200
    )
    assert result.culprits == [("stuck_compute" if harm == "hang" else "rank_died", 1, "restart")]
    assert (result.record["state"], result.record["step"], result.incidents[0]["step"]) == ("succeeded", 6, 4)
    assert ("Went on from step 3" in result.incidents[0]["outcome"]) == (library == "trainer")
    if harm == "hang":
        assert_named(result.incidents[0], 1, "hugging face", HUGGING_FACE)
