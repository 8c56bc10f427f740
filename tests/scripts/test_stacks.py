"""The stacks of real ranks, on request and in alerts."""

import json
import os
import signal
import subprocess

import pytest

from stageward.errors import BadInput
from stageward_worker.agent.stacks import reader
from stageward_worker.agent.stacks.threads import NoStack
from tests.support.harness import ROOT, model, wait_until
from tests.support.processes import STAGEWARD, free_port, stageward
from tests.support.scripts import marked, script_job

STANDING = ROOT / "tests/scripts/standing.py"


def in_full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.fixture
def without_ptrace(monkeypatch):
    async def forbidden(pid):
        raise NoStack("Permission Denied")

    monkeypatch.setattr(reader, "read_with_py_spy", forbidden)


@pytest.fixture
def go(tmp_path):
    return tmp_path / "go"


@pytest.fixture
def submit(jobs, go):
    def submit(*words, env=(), **options):
        on_gpu = {"BACKEND": "nccl", "NCCL_SOCKET_IFNAME": "lo", "SIM_SPIN": "1"} if jobs.device == "cuda" else {}
        env = {"GO": str(go), **on_gpu, **dict(env)}
        return jobs.client.submit(script_job(STANDING, *words, env=env, device=jobs.device, **options))["id"]

    return submit


def at(mark):
    file, line = marked(mark, STANDING)
    return f'"{file}", line {line},'


def innermost_lines(jobs, id):
    """The ranks of each group, with the innermost line of the user's own in its first thread."""
    try:
        groups = jobs.client.stacks(id)["groups"]
    except BadInput:
        return []
    frames = [(group["ranks"], group["threads"][0]["frames"]) for group in groups if group["threads"]]
    own = [(ranks, [frame for frame in stack if frame["is_users"]]) for ranks, stack in frames]
    return [(ranks, (stack[-1]["file"], stack[-1]["line"])) for ranks, stack in own if stack]


@pytest.mark.parametrize("may_ptrace", [False, in_full(True)])
def test_equal_stacks_are_grouped_and_a_rank_that_keeps_the_gil_is_read_undisturbed(jobs, submit, request, may_ptrace):
    if not may_ptrace:
        request.getfixturevalue("without_ptrace")
    id = submit("the_last_keeps_the_gil", ranks=3)
    expected = [([0, 1], marked("waiting", STANDING)), ([2], marked("gil", STANDING))]
    for _ in range(2):
        wait_until(lambda: innermost_lines(jobs, id) == expected)
    assert jobs.client.job(id)["incidents"] == []
    jobs.client.stop(id)
    jobs.finish(id)
    with pytest.raises(BadInput, match="has no ranks that run"):
        jobs.client.stacks(id)


def test_a_pipelines_ranks_tell_their_stacks_and_train_on(jobs, without_ptrace):
    id = jobs.submit(model("Mlp", layers=2), steps=100_000)
    step = jobs.until(id, lambda record: record["step"])["step"]
    groups = jobs.client.stacks(id)["groups"]
    assert sorted(rank for group in groups for rank in group["ranks"]) == [0, 1]
    assert {group["threads"][0]["name"] for group in groups} == {"Training thread"}
    assert jobs.until(id, lambda record: record["step"] > step)["incidents"] == []


@pytest.mark.processes
@pytest.mark.parametrize("command", ["launch", in_full("run")])
def test_the_command_finds_a_job_on_this_machine_and_sigquit_ends_nothing(tmp_path, go, monkeypatch, command):
    monkeypatch.setenv("GO", str(go))
    monkeypatch.setenv("STAGEWARD_STATE", str(tmp_path / "state"))
    job_file = tmp_path / "job.json"
    job_file.write_text(json.dumps(script_job(STANDING, "before_joining", ranks=1)))
    words = ["run", job_file] if command == "run" else ["launch", STANDING, "before_joining"]
    log = tmp_path / "log"
    with log.open("w") as file, subprocess.Popen([*STAGEWARD, *words], stderr=file, start_new_session=True) as process:
        try:
            wait_until(lambda: list(tmp_path.glob("state/running/*")))
            wait_until(lambda: at("waiting") in stageward("stacks").stdout)
            os.killpg(process.pid, signal.SIGQUIT)
            wait_until(lambda: "Rank 0:\nMain thread" in log.read_text())
        finally:
            go.touch()
    assert (process.returncode, list(tmp_path.glob("state/running/*"))) == (0, [])


@pytest.mark.full
@pytest.mark.processes
def test_sigquit_to_any_node_prints_all_nodes_stacks_unless_the_user_has_listed_it(tmp_path, go, monkeypatch):
    monkeypatch.setenv("GO", str(go))
    log = tmp_path / "log"
    command = [*STAGEWARD, "launch", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    script = [STANDING, "before_joining"]

    def has_printed():
        other.send_signal(signal.SIGQUIT)
        return at("waiting") in log.read_text().partition("Ranks 0 and 1:")[2]

    with (
        log.open("w") as file,
        subprocess.Popen([*command, "--node-rank=0", "--signals-to-handle=SIGQUIT", *script]) as first,
        subprocess.Popen([*command, "--node-rank=1", *script], stderr=file) as other,
    ):
        try:
            wait_until(lambda: "Ranks 0 and 1" in stageward("stacks").stdout)
            wait_until(has_printed)
            first.send_signal(signal.SIGQUIT)
            assert first.wait(60) == 128 + signal.SIGQUIT
        finally:
            go.touch()


def first_alert(jobs, id):
    return wait_until(lambda: jobs.client.alerts(job=id))[-1]


@pytest.mark.parametrize(
    ("method", "kind", "ranks", "mark"),
    [
        ("fork", "persistent", 2, "waiting"),
        in_full("fork", "plain", 2, "gil"),
        in_full("fork", "plain", 1, "waiting"),
        in_full("fork", "unordered", 2, "waiting"),
        in_full("fork", "stateful", 2, "waiting"),
        in_full("spawn", "plain", 2, "waiting"),
        in_full("forkserver", "plain", 2, "waiting"),
    ],
)
def test_a_loaders_stuck_worker_is_named_with_its_own_line(jobs, submit, without_ptrace, method, kind, ranks, mark):
    env = {"KEEPS_GIL": "1"} if mark == "gil" else {}
    result = jobs.finish(submit("stuck_loader", method, kind, ranks=ranks, env=env, compute_s=5, startup_s=300))
    assert result.culprits == [("stuck_compute", ranks - 1, "fail")], result.record["reason"]
    (incident,) = result.incidents
    assert f"DataLoader's worker 2, which is at standing.py:{marked(mark, STANDING)[1]}," in incident["finding"]
    assert "multiprocessing_context='spawn'" in incident["finding"]
    of_rank, _, of_worker = incident["stack"].partition("DataLoader worker 2:")
    assert (at("loop") in of_rank, at(mark) in of_worker) == (True, True)


@pytest.mark.full
def test_a_loaders_stuck_worker_is_in_the_alert_and_in_the_stacks(jobs, submit, go):
    id = submit("stuck_loader", "fork")
    wait_until(lambda: any("DataLoader's worker 2" in alert["summary"] for alert in jobs.client.alerts(job=id)))
    assert at("waiting") in jobs.client.stacks(id)["text"].partition("DataLoader worker 2")[2]
    go.touch()
    assert jobs.finish(id).record["state"] == "succeeded"


@pytest.mark.full
@pytest.mark.parametrize(
    ("case", "ranks", "heading"),
    [
        ("before_the_first_step", 2, "Ranks 0 and 1:"),
        ("before_joining", 1, "Rank 0:"),
        ("after_the_last_step", 2, "Rank 1:"),
    ],
)
def test_ranks_that_do_nothing_outside_training_get_an_alert_and_run_on(jobs, submit, go, case, ranks, heading):
    id = submit(case, ranks=ranks)
    alert = first_alert(jobs, id)
    assert (alert["stack"].startswith(heading), at("waiting") in alert["stack"]) == (True, True), alert
    go.touch()
    result = jobs.finish(id)
    assert (result.record["state"], result.incidents) == ("succeeded", [])


@pytest.mark.full
def test_a_limit_ends_a_start_that_does_nothing(jobs, submit):
    result = jobs.finish(submit("before_joining", startup_s=4))
    assert result.culprits == [("unexplained_stall", None, "fail")]
    assert at("waiting") in result.incidents[0]["stack"]


@pytest.mark.full
@pytest.mark.parametrize("way", ["child", "thread", "printing"])
def test_a_start_that_is_slow_but_at_work_is_not_called_stuck(jobs, submit, way):
    id = submit("starts_slowly", way, ranks=1, env={"BUSY_S": "10"}, startup_s=5)
    assert (jobs.finish(id).record["state"], jobs.client.alerts(job=id)) == ("succeeded", [])
