"""What `stageward launch` prints last, and when it gives up on a script."""

import json
import os
import re
import subprocess

import pytest

from tests.support.processes import STAGEWARD, free_port, stageward

pytestmark = pytest.mark.processes

RESUMING = """
import os, sys, torch, torch.distributed as dist
backend = os.environ.get("BACKEND", "gloo")
rank = int(os.environ["RANK"])
device = torch.device("cuda", rank % torch.cuda.device_count()) if backend == "nccl" else "cpu"
if backend == "nccl":
    torch.cuda.set_device(device)
dist.init_process_group(backend)
weight = torch.nn.Parameter(torch.ones(2, device=device))
optimizer = torch.optim.Adam([weight])
first = 1
if os.path.exists("saved"):
    optimizer.load_state_dict(torch.load("saved", map_location="cpu"))
    first = 3
for step in range(first, 9):
    weight.grad = torch.ones(2, device=device)
    if (step, rank) == (5, 1):
        if sys.argv[1] == "raises":
            raise ValueError("bad batch")
        dist.broadcast(weight.grad, 0)
    dist.all_reduce(weight.grad)
    weight.grad.sum().item()
    optimizer.step()
    if (step, rank) == (2, 0):
        torch.save(optimizer.state_dict(), "saved")
"""


def test_a_diagnosis_begins_a_line_after_a_progress_bar_and_comes_last():
    bars = "printf '\\r 50%%|##  |'; [ $RANK = 1 ] && exit 3; trap 'printf reset >&2; exit 1' TERM; sleep 99 & wait"
    command = [*STAGEWARD, "launch", "--nproc-per-node=2", "--max-restarts=1", "--no-python", "sh", "-c", bars]
    said = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=120).stdout.decode()
    assert re.findall(r"(?s)(.)Rank died", said) == ["\n", "\n"]
    assert said.splitlines()[-1].startswith("The job has failed")


@pytest.mark.parametrize(
    ("how", "kind"),
    [("raises", "workload_error"), pytest.param("differs", "collective_mismatch", marks=pytest.mark.full)],
)
def test_the_same_fault_at_the_same_step_uses_no_more_restarts(tmp_path, how, kind):
    (tmp_path / "train.py").write_text(RESUMING)
    words = ["--json", "--nproc-per-node=2", "--max-restarts=5", "train.py", how]
    result = stageward("launch", *words, cwd=tmp_path, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    incidents = [(each["kind"], each["step"], each["action"]) for each in json.loads(result.stdout)["incidents"]]
    assert incidents == [(kind, 5, "restart"), (kind, 5, "fail")]
    assert "bug in the script" in result.stderr.splitlines()[-1]


@pytest.mark.full
def test_every_node_ends_with_the_diagnosis():
    bars = "printf '\\r 50%%|##  |' >&2; [ $RANK = 0 ] && exit 3; trap 'printf reset >&2; exit 1' TERM; sleep 99 & wait"
    flags = ["--nnodes=2", f"--master-port={free_port()}", "--no-python"]
    commands = [[*STAGEWARD, "launch", f"--node-rank={node}", *flags, "sh", "-c", bars] for node in range(2)]
    launchers = [subprocess.Popen(command, stderr=subprocess.PIPE) for command in commands]
    for launcher in launchers:
        said = launcher.communicate(timeout=120)[1].decode()
        assert "\nRank died" in said
        assert said.splitlines()[-1].startswith("The job has failed")
