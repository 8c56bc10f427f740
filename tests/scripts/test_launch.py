"""`stageward launch` as a whole process, beside torchrun itself."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import psutil
import pytest

from stageward_worker.interprocess.entry_points import PRELOADED_PACKAGES
from tests.support.harness import wait_until
from tests.support.processes import STAGEWARD, all_gone, free_port, stageward
from tests.support.scripts import CASES, HEALTHY, script_job

pytestmark = pytest.mark.processes

DESCRIBE = """
import json, os, sys
facts = {"argv": sys.argv, "first": sys.path[0], "name": __name__, "file": __file__, "folder": os.getcwd()}
os.write(1, (json.dumps(facts | {"env": dict(os.environ)}) + "\\n").encode())
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return lambda text, name="train.py": (tmp_path / name).write_text(text)


@contextmanager
def start(*words, program=STAGEWARD):
    command = [*program, "launch", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def descriptions(output):
    found = [json.loads(line) for line in output.splitlines() if line.startswith('{"argv"')]
    return sorted(found, key=lambda each: (each["env"]["TORCHELASTIC_RESTART_COUNT"], each["env"]["RANK"]))


def test_a_script_finds_what_torchrun_would_give_it(write, monkeypatch):
    write(DESCRIBE)
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("PET_NPROC_PER_NODE", "2")
    words = ["--master_port", str(free_port()), "--rdzv-id=run", "--max_restarts", "3", "--role", "trainer"]
    words += ["train.py", "--json", "--lr", "3e-4", "two words", "", "--", "-m", "gpu${local_rank}", "$$5 $HOME"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *words]
    theirs = descriptions(subprocess.run(torchrun, capture_output=True, text=True, check=True).stdout)
    ours = descriptions(stageward("launch", *words).stdout)
    assert len(ours) == len(theirs) == 2
    for mine, peers in zip(ours, theirs, strict=True):
        assert mine | {"env": None} == peers | {"env": None}
        differing = {name for name, value in peers["env"].items() if mine["env"].get(name) != value}
        differing.remove("STAGEWARD_STATE")
        assert differing <= {"TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_USE_AGENT_STORE", "MASTER_ADDR", "PYTHONPATH"}
        assert not any(name.startswith("STAGEWARD_") for name in mine["env"])


def test_output_input_and_the_exit_code_pass_through_and_json_stays_json(write):
    write("import sys\nprint(input().upper(), end='')\nprint('to stderr', file=sys.stderr)\nsys.exit(7)")
    plain, as_json = (stageward("launch", *flags, "train.py", input="typed") for flags in ([], ["--json"]))
    assert (plain.returncode, plain.stdout, "to stderr" in plain.stderr) == (7, "TYPED", True)
    (incident,) = json.loads(as_json.stdout)["incidents"]
    assert (incident["kind"], incident["exit_code"], "TYPED" in as_json.stderr) == ("rank_died", 7, True)
    assert "to stderr" in incident["log_tail"]


def test_tee_redirects_and_the_filter_work_on_any_program(write, tmp_path):
    flags = ["--nproc-per-node", 3, "--tee", "0:1,2:1", "-r", 2, "--local-ranks-filter", "0,1", "--log-dir", "logs"]
    result = stageward("launch", *flags, "--no-python", "sh", "-c", "echo out $RANK; echo err $RANK >&2")
    assert (result.returncode, sorted(result.stdout.splitlines())) == (0, ["[default0]:out 0", "out 1"])
    assert "err " not in result.stderr
    files = {"/".join(path.parts[-3:]): path.read_text() for path in tmp_path.glob("logs/*/*/*/*.log")}
    assert files == {f"attempt_0/{r}/stderr.log": f"err {r}\n" for r in range(3)} | {
        f"attempt_0/{r}/stdout.log": f"out {r}\n" for r in (0, 2)
    }


@pytest.mark.full
def test_the_template_gives_each_teed_line_its_prefix(write):
    template = "${hostname} ${role_name} ${rank} ${local_rank} ${other}: "
    flags = ["--nproc-per-node", 2, "--tee", 1, "--role", "trainer", "--log-line-prefix-template", template]
    result = stageward("launch", *flags, "--log-dir", "logs", "--no-python", "echo", "hello")
    expected = [f"{socket.gethostname()} trainer {rank} {rank} ${{other}}: hello" for rank in range(2)]
    assert sorted(result.stdout.splitlines()) == expected


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL])
def test_a_signal_reaches_the_script_and_nothing_outlives_the_launcher(write, number):
    write(
        "import signal, subprocess, sys, time\n"
        "signal.signal(signal.SIGHUP, lambda *_: sys.exit(print('saved')))\n"
        "subprocess.Popen(['sleep', '1000'], start_new_session=True)\n"
        "print('ready')\ntime.sleep(1000)"
    )
    with start("train.py") as process:
        assert process.stdout.readline() == "ready\n"
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        output, _ = process.communicate(timeout=60)
    assert (process.returncode, output) == ((129, "saved\n") if number == signal.SIGHUP else (-9, ""))
    wait_until(lambda: all_gone(family))


RESTARTING = f"""
import os, sys
{{first}}
was_loaded = "torch" in sys.modules
import torch
os.environ["WAS_LOADED"], os.environ["DRAWN"] = str(was_loaded), str(torch.rand(1).item())
torch.distributed.init_process_group("gloo")
{DESCRIBE}
torch.distributed.barrier()
if os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] != "2":
    raise ValueError("once") if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" else KeyError("again")
"""


@pytest.mark.parametrize(
    ("first", "words", "is_warm"),
    [
        ("", ["train.py", "x"], True),
        pytest.param("", ["-m", "train", "x"], True, marks=pytest.mark.full),
        pytest.param("os.environ['MKL_NUM_THREADS'] = '1'", ["train.py", "x"], False, marks=pytest.mark.full),
    ],
)
def test_a_restart_is_warm_only_where_the_script_cannot_tell(write, first, words, is_warm):
    write(RESTARTING.replace("{first}", first))
    result = stageward("launch", "--json", "--nproc-per-node=2", "--max-restarts=2", *words)
    record, ranks = json.loads(result.stdout), descriptions(result.stderr)
    assert (result.returncode, record["warnings"]) == (0, [])
    assert [(each["kind"], each["rank"]) for each in record["incidents"]] == [("workload_error", 1)] * 2
    assert [each["env"]["TORCHELASTIC_RESTART_COUNT"] for each in ranks] == list("001122")
    assert [each["env"]["WAS_LOADED"] for each in ranks] == ["False"] * 2 + [str(is_warm)] * 4
    assert len({each["env"]["DRAWN"] for each in ranks}) == 6
    assert all(each | {"env": None} == ranks[0] | {"env": None} for each in ranks)


@pytest.mark.parametrize(
    ("change", "restarted"),
    [
        ("sys.path.insert(0, 'vendor')", "vendored cold"),
        ("sys.path.append('vendor')", "installed warm"),
    ],
)
@pytest.mark.full
def test_a_restart_gets_the_copy_of_a_library_that_the_script_has_put_on_its_path(write, tmp_path, change, restarted):
    """The script takes the folder off its path again, and dies before any report could tell of it."""
    (tmp_path / "vendor").mkdir()
    write("COPY = 'vendored'", "vendor/psutil.py")
    write(
        "import os, sys, time\nstart = 'warm' if 'torch' in sys.modules else 'cold'\nimport torch\ntime.sleep(0.5)\n"
        f"{change}\nimport psutil\nsys.path.remove('vendor')\nprint(getattr(psutil, 'COPY', 'installed'), start)\n"
        "os._exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')"
    )
    result = stageward("launch", "--max-restarts=1", "train.py")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, restarted)


@pytest.mark.parametrize(
    "case",
    [
        "fails_while_torch_writes",
        *(
            pytest.param(case, marks=pytest.mark.full)
            for case in ("fails_while_a_file_is_written", "fails_while_a_thread_writes", "fails_and_writes_on_sigterm")
        ),
    ],
)
def test_a_job_that_fails_lets_a_save_finish(write, tmp_path, case):
    result = stageward("launch", "--nproc-per-node=2", "--set", f"env.SAVED={tmp_path}/saved", CASES, case)
    assert (result.returncode, "Rank died" in result.stderr, (tmp_path / "saved").exists()) == (1, True, True)


MISSES_THE_END = """
import runpy
from stageward_worker.agent.agent import Agent
reconcile = Agent._reconcile
Agent._reconcile = lambda agent, told: reconcile(agent, told) if told.processes or not agent._processes else None
runpy.run_module("stageward_cli", run_name="__main__")
"""


@pytest.mark.full
@pytest.mark.parametrize("program", [STAGEWARD, [sys.executable, "-c", MISSES_THE_END]], ids=["agent", "launcher"])
def test_a_save_on_another_node_may_finish_too_whoever_hears_of_the_end_first(write, tmp_path, program):
    words = ["--nnodes=2", "--master-port", free_port(), "--set", f"env.SAVED={tmp_path}/saved", "--set", "env.DYING=0"]
    case = CASES, "fails_while_torch_writes"
    with start(*words, *case) as first, start(*words, "--node-rank=1", *case, program=program) as second:
        first.communicate(timeout=90)
        second.communicate(timeout=60)
    assert (first.returncode, second.returncode, (tmp_path / "saved").exists()) == (1, 1, True)


def test_a_log_gets_a_link_that_can_change_nothing(write):
    write("input()")
    command = [*STAGEWARD, "launch", "train.py"]
    options = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "env": os.environ | {"FORCE_COLOR": "1"}}
    with subprocess.Popen(command, text=True, **options) as process:
        url, job, token = re.search(r"(http://\S+)/jobs/(\w+)#token=(\S+)", process.stderr.readline()).groups()
        with httpx.Client(headers={"Authorization": f"Bearer {token}"}, trust_env=False) as http:
            answers = http.get(f"{url}/api/v1/jobs/{job}"), http.post(f"{url}/api/v1/jobs/{job}/stop")
        process.communicate("\n", timeout=60)
    assert ([answer.status_code for answer in answers], process.returncode) == ([200, 403], 0)


@pytest.mark.full
@pytest.mark.parametrize("silent", ["first", "other"])
def test_a_launcher_that_is_suspended_for_long_ends_nothing(write, tmp_path, silent):
    words = ["--nnodes=2", "--master-port", free_port(), HEALTHY, "works_until_told", tmp_path / "told"]
    with start(*words) as first, start("--node-rank=1", *words) as other:
        assert first.stdout.readline() == other.stdout.readline() == "ready\n"
        suspended, telling = (first, other) if silent == "first" else (other, first)
        suspended.send_signal(signal.SIGSTOP)
        assert any("has been silent" in line for line in telling.stderr)
        with pytest.raises(subprocess.TimeoutExpired):
            telling.wait(35)
        suspended.send_signal(signal.SIGCONT)
        (tmp_path / "told").touch()
        said = [process.communicate(timeout=60)[1] for process in (first, other)]
    assert (first.returncode, other.returncode) == (0, 0), said


@pytest.mark.full
def test_a_node_that_is_done_outlasts_the_exit_barrier_only_while_the_first_node_answers(write):
    flags = ["--nnodes=2", "--master-port", free_port(), "--exit-barrier-timeout", 0.5, "--no-python"]
    with start(*flags, "sleep", 1000) as first, start("--node-rank=1", *flags, "echo", "done") as other:
        assert other.stdout.readline() == "done\n"
        with pytest.raises(subprocess.TimeoutExpired):
            other.wait(3)
        first.send_signal(signal.SIGSTOP)
        _, said = other.communicate(timeout=25)
    assert (other.returncode, "first node is lost" in said) == (1, True)


@pytest.mark.full
def test_what_is_preloaded_does_not_ask_for_its_rank():
    probe = f"""
import os
asked, look_up = set(), type(os.environ).__getitem__
type(os.environ).__getitem__ = lambda self, name: asked.add(name) or look_up(self, name)
import {", ".join(PRELOADED_PACKAGES)}, torch._dynamo, torch.distributed.fsdp, transformers.trainer
print(*sorted(name for name in asked if name.startswith(("RANK", "LOCAL_", "GROUP_", "MASTER_", "TORCHELASTIC_RES"))))
"""
    assert subprocess.check_output([sys.executable, "-c", probe], text=True).split() == []


def test_the_script_runs_on_with_a_warning_if_the_watcher_cannot(write, monkeypatch, tmp_path):
    """It meets a torch that it does not know, and the user's own `sitecustomize` still runs."""
    write("__version__ = '9.0'", "torch.py")
    (tmp_path / "site").mkdir()
    write("import builtins\nbuiltins.customized = 'yes'", "site/sitecustomize.py")
    write("import torch\nprint(customized)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    result = stageward("launch", "train.py")
    assert (result.returncode, result.stdout) == (0, "yes\n")
    assert "no longer watched for hangs, but runs on. With torch 9.0" in result.stderr


def test_two_nodes_meet_on_the_master_port_and_a_stranger_gets_nothing(write):
    port = free_port()
    flags = ["--json", "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    wrapped = ["--no-python", "sh", "-c", f"echo $GROUP_RANK $MASTER_PORT; {sys.executable} {CASES} ring_of_sends"]
    with start(*flags, "--node-rank", 0, *wrapped) as first:
        stranger = stageward(
            "launch", *flags, "--node-rank", 1, *wrapped, env=os.environ | {"STAGEWARD_TOKEN": "other"}
        )
        assert (stranger.returncode, "refused the token" in stranger.stderr) == (3, True)
        with socket.create_connection(("127.0.0.1", port)) as raw:
            raw.sendall(b"GET / HTTP/1.1\r\n\r\n")
            assert json.loads(raw.makefile().read()) == {"refused_token": True}
        second = stageward("launch", *flags, "--node-rank", 1, *wrapped)
        output, said = first.communicate(timeout=60)
    assert (first.returncode, second.returncode, json.loads(output)) == (1, 1, json.loads(second.stdout))
    assert (f"0 {port}\n" in said, f"1 {port}\n" in second.stderr) == (True, True)
    assert [each["kind"] for each in json.loads(output)["incidents"]] == ["deadlock"]


@pytest.mark.full
@pytest.mark.parametrize("victim", ["first", "other"])
def test_under_c10d_the_same_command_runs_everywhere_and_a_lost_node_ends_the_job(write, victim):
    write("import os, time\nprint(os.environ['RANK'])\ntime.sleep(1000)")
    words = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{free_port()}", "train.py"]
    with start(*words) as one, start(*words) as other:
        by_rank = {process.stdout.readline(): process for process in (one, other)}
        dying, surviving = (by_rank[rank] for rank in (("0\n", "1\n") if victim == "first" else ("1\n", "0\n")))
        dying.kill()
        _, said = surviving.communicate(timeout=60)
    assert (surviving.returncode, " lost" in said) == (1, True)


@pytest.mark.full
def test_a_submitted_script_travels_to_its_nodes_and_takes_one_node_for_each_group(daemons, write, tmp_path):
    daemons.coordinator()
    write("import helper\nhelper.main()")
    write("import os\ndef main(): print(*map(os.environ.get, ('GROUP_RANK', 'LOCAL_RANK', 'X')))", "helper.py")
    write(json.dumps(script_job("train.py", nodes=2) | {"output": "logs"}), "job.json")
    id = daemons.cli("submit", "job.json", "--detach", "--set", "env.X=007").stdout.strip()
    for name in ("train.py", "helper.py"):
        (tmp_path / name).unlink()
    daemons.agents(a=4, b=2)
    assert daemons.client.wait(id, 0.1)["state"] == "succeeded"
    assert sorted(line["text"] for line in daemons.client.logs(id)) == ["0 0 007", "0 1 007", "1 0 007", "1 1 007"]
    assert len(list(tmp_path.glob("logs/*/attempt_0/*/stdout.log"))) == 4
    missing = daemons.cli("submit", "job.json", "--no-upload", "--set", "output=null")
    assert (missing.returncode, "cannot run train.py: No such file" in missing.stderr) == (2, True)
