"""What the records say of real jobs: their stacks, their recoveries and their checkpoints."""

import shutil

import httpx
import pytest

from stageward_coordinator.records import Incident
from tests.support.harness import ROOT, model, wait_until
from tests.support.scripts import run_script, script_job

STALLS_BESIDE_A_THREAD = """
import threading, time, torch.distributed as dist
def upload_now_and_then():
    time.sleep(600)
threading.Thread(target=upload_now_and_then, daemon=True).start()
dist.init_process_group("gloo")
if dist.get_rank():
    time.sleep(500)
dist.barrier()
"""
BEGINS_AGAIN = """
import os, sys, time, torch
weight = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.Adam([weight])
for step in range(1, 9):
    if step == 6 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os._exit(3)
    while step == 3 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "1" and not os.path.exists(sys.argv[1]):
        time.sleep(0.05)
    weight.sum().backward()
    optimizer.step()
while not os.path.exists(sys.argv[2]):
    time.sleep(0.05)
"""


def stalled_line(group):
    (thread,) = [thread for thread in group["threads"] if thread["is_stalled"]]
    frame = [frame for frame in thread["frames"] if frame["is_users"]][-1]
    return frame["file"], frame["source"]


@pytest.mark.full
def test_a_scripts_stalled_line_is_not_that_of_its_background_thread(jobs, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(STALLS_BESIDE_A_THREAD)
    (incident,) = run_script(jobs, script, compute_s=4, checkpoint_s=4).incidents
    assert "saving" not in incident["finding"]
    assert "is busy at train.py:8" in incident["finding"]
    assert [(group["ranks"], len(group["threads"]), stalled_line(group)) for group in incident["stacks"]] == [
        ([1], 2, (str(script), "time.sleep(500)")),
        ([0], 2, (str(script), "dist.barrier()")),
    ]


@pytest.mark.full
def test_a_script_that_begins_again_has_lost_steps_and_is_healed_only_past_its_failure(jobs, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(BEGINS_AGAIN)
    id = jobs.client.submit(script_job(script, tmp_path / "go", tmp_path / "end", ranks=1, restarts=1))["id"]
    record = jobs.until(id, lambda job: job["incidents"] and job["incidents"][0]["resumed_at"] and job["step"] == 2)
    assert (record["incidents"][0]["steps_lost"], record["incidents"][0]["healed_at"]) == (5, None)
    assert jobs.client.metrics(id)[-1]["step"] == 2
    (tmp_path / "go").touch()
    jobs.until(id, lambda job: job["incidents"][0]["healed_at"])
    (tmp_path / "end").touch()
    assert jobs.finish(id).record["state"] == "succeeded"


def test_an_uploaded_workload_that_always_raises_never_heals_and_is_named_by_its_own_path(jobs, tmp_path):
    own_file = shutil.copy(ROOT / "tests/support/plain_workload.py", tmp_path)
    workload = {"python": f"{own_file}:Plain", "args": {"fault": own_file, "kind": "raises", "at": 4}}
    result = jobs.finish(jobs.client.submit(jobs.document(workload), upload=True)["id"])
    assert [(each["action"], each["healed_at"]) for each in result.incidents] == [("restart", None), ("fail", None)]
    (group,) = result.incidents[-1]["stacks"]
    assert stalled_line(group) == (own_file, 'raise ValueError("This step is too much.")')
    assert f'File "{own_file}"' in result.record["reason"]


def test_a_warning_names_an_uploaded_workload_by_its_own_path(jobs, tmp_path):
    own_file = shutil.copy(ROOT / "tests/support/late_keepers.py", tmp_path)
    result = jobs.finish(
        jobs.client.submit(jobs.document({"python": f"{own_file}:LoggingScheduler"}), upload=True)["id"]
    )
    assert any(f"Host synchronisation at {own_file}:" in warning for warning in result.record["warnings"])


def test_a_job_that_ends_last_heads_the_ended_ones_and_loses_the_checkpoints_that_its_successor_deletes(jobs, cluster):
    def listed(**params):
        headers = {"Authorization": f"Bearer {cluster.token}"}
        return [
            job["id"] for job in httpx.get(f"{cluster.client.url}/api/v1/jobs", params=params, headers=headers).json()
        ]

    saving = {"checkpoint": {"every_steps": 10**6, "keep": 1}}
    long = jobs.submit(model("Mlp"), 1, name="long-one", steps=10**6, **saving)
    short = jobs.run(model("Mlp"), 1, name="short-one", steps=1).record["id"]
    jobs.until(long, lambda record: record["time_left_s"])
    jobs.client.stop(long)
    stopped = jobs.finish(long).record
    assert listed(ended=True)[:2] == [long, short]
    assert (listed(search="STOPPED long-one"), listed(search="stopped short-one")) == ([long], [])
    assert (stopped["checkpoints"], stopped["time_left_s"]) == ([stopped["step"]], None)

    successor = jobs.run(model("Mlp"), 1, steps=stopped["step"] + 1, output=stopped["output"], resume=True, **saving)
    assert successor.saved_steps == [stopped["step"] + 1]
    wait_until(lambda: jobs.client.job(long)["checkpoints"] == [])
    assert f"checkpoint of step {stopped['step']} is gone" in jobs.client.job(long)["reason"]


def test_an_ended_job_lists_only_the_checkpoints_that_are_there(jobs, tmp_path):
    result = jobs.run(model("Mlp"), 1, steps=4, checkpoint={"every_steps": 2})

    def listed():
        return jobs.client.job(result.record["id"])["checkpoints"]

    assert listed() == [2, 4]
    checkpoint = result.output / "checkpoints/step-00000002"
    checkpoint.rename(tmp_path / "moved")
    assert listed() == [4]
    (tmp_path / "moved").rename(checkpoint)
    assert listed() == [2, 4]
    shutil.rmtree(result.output)
    assert listed() == []


def test_an_incident_of_an_earlier_release_keeps_its_text_and_counts_as_healed_once_resumed():
    old = Incident.model_validate_json(
        '{"kind": "rank_died", "finding": "It died.", "stack": "A stack.", "resumed_at": "2026-01-01T00:00:00Z"}'
    )
    assert (old.stack, old.stacks, old.healed_at) == ("A stack.", [], old.resumed_at)
    unhealed = old.model_copy(update={"healed_at": None})
    assert Incident.model_validate_json(unhealed.model_dump_json()).healed_at is None
