"""Programs that start their own ranks, below one rank of Stageward's."""

import pytest

from stageward_coordinator.script.inner_ranks import UNWATCHED
from tests.support.harness import ROOT, wait_until
from tests.support.processes import free_port
from tests.support.scripts import CASES, HANGS, HEALTHY, assert_named, marked, script_job

SPAWNING = ROOT / "tests/scripts/spawning.py"
STANDING = ROOT / "tests/scripts/standing.py"
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
LAUNCHERS = {
    "torchrun": [*TORCHRUN, "--standalone"],
    "restarting torchrun": [*TORCHRUN, "--standalone", "--max-restarts=1"],
    **{method: [SPAWNING, method] for method in ("fork", "spawn", "forkserver")},
}


def in_full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.fixture
def submit(jobs):
    """On gloo, since a job's rank sees only its own slot's GPU. `tests/gpu` has them below `launch`."""

    def submit(launcher, *words, ranks=1, env=(), **options):
        job = script_job(*LAUNCHERS.get(launcher, ()), *words, ranks=ranks, env=env, device="cpu", **options)
        return jobs.client.submit(job)["id"]

    return submit


@pytest.mark.parametrize(
    ("launcher", "case"),
    [
        ("fork", "fewer_batches"),
        in_full("spawn", "across_groups"),
        in_full("forkserver", "never_arrives"),
        in_full("torchrun", "ddp_against_another_group"),
    ],
)
def test_a_hang_is_named_by_the_inner_ranks_numbers(jobs, submit, launcher, case):
    _, kind, culprit, rank, mark = HANGS[case]
    limits = {"compute_s": 3, "startup_s": 8} if kind == "stuck_compute" else {}
    result = jobs.finish(submit(launcher, CASES, case, **limits))
    assert (result.culprits, result.warnings) == ([(kind, culprit, "fail")], []), result.record["reason"]
    assert_named(result.incidents[0], rank, mark)


@pytest.mark.full
@pytest.mark.parametrize(
    ("launcher", "case", "kind", "culprit"),
    [
        ("spawn", "killed", "rank_died", 1),
        ("torchrun", "killed", "rank_died", 1),
        ("fork", "raises_and_cleans_up_slowly", "workload_error", 1),
        ("spawn", "a_smaller_size", "collective_mismatch", None),
    ],
)
def test_a_crash_is_blamed_on_the_inner_rank_and_not_on_its_launcher(jobs, submit, launcher, case, kind, culprit):
    result = jobs.finish(submit(launcher, CASES, case))
    assert result.culprits == [(kind, culprit, "fail")], result.record["reason"]


@pytest.mark.full
def test_a_restart_is_of_the_launcher(jobs, submit):
    result = jobs.finish(submit("fork", CASES, "killed", restarts=1))
    assert (result.record["state"], result.culprits) == ("succeeded", [("rank_died", 1, "restart")])


@pytest.mark.full
@pytest.mark.parametrize(
    ("launcher", "cases"), [("restarting torchrun", ["killed"]), ("fork", ["killed", "pipeline", "pipeline"])]
)
def test_a_failure_that_the_launcher_deals_with_is_no_incident(jobs, submit, launcher, cases):
    """With its agent's store, a restarted gloo may read the addresses of the last attempt, and fail of that."""
    result = jobs.finish(submit(launcher, CASES, *cases, env={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}))
    assert (result.record["state"], result.incidents, result.warnings) == ("succeeded", [], [])


@pytest.mark.full
def test_steps_stacks_and_alerts_are_those_of_the_inner_ranks(jobs, submit, tmp_path):
    id = submit("spawn", STANDING, "after_the_last_step", env={"GO": str(tmp_path / "go")})
    (alert,) = wait_until(lambda: jobs.client.alerts(job=id))
    line = f"line {marked('waiting', STANDING)[1]},"
    assert (alert["rank"], line in alert["stack"], jobs.client.job(id)["step"]) == (1, True, 3)
    (group,) = jobs.client.stacks(id)["groups"]
    assert (group["ranks"], group["threads"][0]["frames"][-1]["function"]) == ([1], "wait_to_go")
    (tmp_path / "go").touch()
    assert jobs.finish(id).record["state"] == "succeeded"


@pytest.mark.full
def test_inner_ranks_that_are_stuck_before_they_have_a_group_are_in_their_launchers_alert(jobs, submit, tmp_path):
    id = submit("torchrun", STANDING, "before_joining", env={"GO": str(tmp_path / "go")})
    alert = wait_until(lambda: jobs.client.alerts(job=id))[0]
    assert f"line {marked('waiting', STANDING)[1]}," in alert["stack"].partition("A child process")[2]
    (tmp_path / "go").touch()
    assert jobs.finish(id).record["state"] == "succeeded"


@pytest.mark.full
def test_one_group_below_several_launchers_is_watched_as_one(jobs, submit):
    meeting = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=one"]
    result = jobs.finish(submit("", *TORCHRUN, *meeting, "--local-addr=127.0.0.1", CASES, "ring_of_sends", ranks=2))
    assert result.culprits == [("deadlock", None, "fail")], result.record["reason"]
    assert {wait["rank"] for wait in result.incidents[0]["waits"]} == {0, 1, 2, 3}


@pytest.mark.full
def test_independent_groups_are_never_judged(jobs, submit):
    """One rank of each pair has by chance the very numbers of the rank that it is below."""
    id = submit("torchrun", HEALTHY, "outlasts_its_groups_time_out", ranks=2, compute_s=2, transfer_s=2, startup_s=60)
    result = jobs.finish(id)
    assert (result.record["state"], result.incidents, result.warnings) == ("succeeded", [], [UNWATCHED])
