"""`stageward run` and `stageward drill`, as whole processes."""

import json
import os
import re
import signal
import site
import subprocess
import sys

import psutil
import pytest

from stageward_cli.client import Client
from tests.support.harness import ROOT, model, plain, wait_until
from tests.support.processes import STAGEWARD, all_gone, stageward

pytestmark = pytest.mark.processes


def write_job(folder, workload, steps, **more):
    job = {"steps": steps, "output": "out", "workload": workload, "pipeline": {"ranks": 2, "schedule": "1f1b"}, **more}
    (folder / "job.json").write_text(json.dumps(job))
    return folder / "job.json"


def test_the_user_sees_the_diagnosis_and_the_reroute_and_json_stays_json(tmp_path):
    job = write_job(
        tmp_path,
        model("Talkative", folder=str(tmp_path)),
        5,
        faults=[{"kind": "side_stream_recv", "rank": 1, "step": 3}],
    )
    result = stageward("run", job, "--json")
    record = json.loads(result.stdout)
    assert (result.returncode, record["state"], record["step"], record["output"]) == (
        0,
        "succeeded",
        5,
        f"{tmp_path}/out",
    )
    story = ["[rank 0] environment", "step 2/5", "Stuck transfer in step 3: 1RECV_F0", "No step was lost.", "step 5/5"]
    assert sorted(story, key=result.stderr.index) == story
    assert "tokens/s" in result.stderr


@pytest.mark.full
def test_a_log_gets_a_link_that_can_change_nothing(tmp_path):
    command = [*STAGEWARD, "run", write_job(tmp_path, plain(), 10**6)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        link = next(line for line in run.stderr if "#token=" in line)
        url, token = re.search(r"(http://[^/]+)/.*#token=(.*)", link).groups()
        with Client(url, token) as client:
            role = client.request("GET", "session").json()["role"]
        run.terminate()
    assert role == "viewer"


def test_refusals_exit_with_2_and_no_traceback(tmp_path):
    for job in (tmp_path / "missing.yaml", write_job(tmp_path, model("Mlp", layers=1), 1)):
        result = stageward("run", job)
        assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert "only 1 layers" in result.stderr


@pytest.mark.full
def test_a_gpu_that_is_not_there_is_refused_and_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = stageward("run", write_job(tmp_path, model("Mlp"), 1, device="cuda"))
    assert (result.returncode, "torch finds no GPU" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("number", "code"),
    [
        (signal.SIGINT, 130),
        pytest.param(signal.SIGTERM, 0, marks=pytest.mark.full),
        (signal.SIGKILL, -9),
    ],
)
def test_a_signal_leaves_no_process_behind_and_saves_if_it_can(tmp_path, number, code):
    job = write_job(tmp_path, model("Talkative", folder=str(tmp_path)), 10**6, checkpoint={"every_steps": 10**6})
    shared_memory = set(os.listdir("/dev/shm"))
    with subprocess.Popen([*STAGEWARD, "run", job], start_new_session=True) as run:
        wait_until(lambda: (metrics := tmp_path / "out/metrics.jsonl").exists() and metrics.stat().st_size)
        family = psutil.Process(run.pid).children(recursive=True)
        os.killpg(run.pid, number)
        assert run.wait(60) == code
    assert len(family) == 5  # The fork_server, two ranks, and the stubborn child of each.
    assert all_gone(family) if number != signal.SIGKILL else wait_until(lambda: all_gone(family))
    assert {
        name for name in os.listdir("/dev/shm") if not name.startswith("sem.")
    } <= shared_memory  # Other tests make those.
    assert len(list(tmp_path.glob("out/checkpoints/*"))) == (number != signal.SIGKILL)


@pytest.mark.parametrize("output", ["terminal", pytest.param("pipe", marks=pytest.mark.full)])
def test_a_job_whose_output_has_gone_saves_and_stops(tmp_path, output):
    """So it is when ssh drops. The system sends SIGHUP, and every write to the terminal fails."""
    job = write_job(tmp_path, plain(), 10**6, checkpoint={"every_steps": 10**6})
    ours, theirs = os.openpty() if output == "terminal" else os.pipe()
    streams = {"stdin": theirs if output == "terminal" else None, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen(["setsid", *["--ctty"] * (output == "terminal"), *STAGEWARD, "run", job], **streams) as run:
        os.close(theirs)
        printed = b""
        while b"step 1/" not in printed:
            printed += os.read(ours, 1 << 16)
        os.close(ours)
        assert run.wait(60) == 0
    last = json.loads((tmp_path / "out/metrics.jsonl").read_text().splitlines()[-1])["step"]
    assert os.listdir(tmp_path / "out/checkpoints") == [f"step-{last:08}"]


@pytest.mark.full
def test_a_stop_that_could_save_nothing_exits_with_1(tmp_path):
    with subprocess.Popen([*STAGEWARD, "run", write_job(tmp_path, plain(), 10**6)], stdout=subprocess.PIPE) as run:
        wait_until(lambda: (metrics := tmp_path / "out/metrics.jsonl").exists() and metrics.stat().st_size)
        (tmp_path / "out/checkpoints").touch()
        run.terminate()
        assert run.wait(60) == 1
        assert re.search(rb"Nothing could be saved\..* lost\.", run.stdout.read())


@pytest.mark.full
def test_the_drill_scores_itself():
    result = stageward("drill", "--faults", 3, "--kind", "rank_died", "--kind", "deadlock", "--device", "cpu", "--json")
    score = json.loads(result.stdout)
    counts = [score[key] for key in ("culprits_right", "weights_equal", "false_restarts", "false_alarms")]
    assert (result.returncode, counts) == (0, [3, 3, 0, 0])


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.full)])
def test_it_runs_when_installed_outside_the_checkout(tmp_path, source):
    """The new environment borrows the dependencies, but not the `.pth` file that points at the checkout."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    packages = next(tmp_path.glob("env/lib/*/site-packages"))
    target = f"git+file://{ROOT}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT], check=True)
        target = next(tmp_path.glob("*.whl"))
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", tmp_path / "env/bin/python", "install", "--no-deps", target],
        check=True,
    )
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    where = [tmp_path / "env/bin/python", "-c", "import stageward_worker; print(stageward_worker.__file__)"]
    assert subprocess.check_output(where, cwd=tmp_path, text=True).startswith(str(packages))
    job = write_job(tmp_path, {"python": f"{ROOT}/examples/tiny_gpt.py:TinyGPT"}, 2)
    assert subprocess.run([tmp_path / "env/bin/stageward", "run", job], cwd=tmp_path, timeout=120).returncode == 0
