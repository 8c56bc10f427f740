import json
import os
import shutil
import signal

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.support.harness import assert_close, assert_same_bits, model
from tests.support.reference import train_in_one_process


def kept(result):
    return sorted(path.name for path in (result.output / "checkpoints").iterdir())


@pytest.mark.parametrize(("ranks", "schedule"), [(1, "1f1b"), (3, "zbv"), (4, "gpipe")])
def test_a_job_resumes_under_another_layout(jobs, ranks, schedule):
    workload = model("Language", adam=True)
    first = jobs.run(workload, steps=3, clip_grad_norm=0.5)
    second = jobs.resume(first.output, 3, workload, ranks, schedule=schedule, clip_grad_norm=0.5)
    assert_close(second.weights, dict(train_in_one_process(workload, clip=0.5)[0]), 1e-9)


def test_the_last_few_are_kept_and_any_of_them_resumes_to_the_same_bits(jobs):
    whole = jobs.run(jobs.scripted(), steps=9, checkpoint={"every_steps": 2})
    assert kept(whole) == ["step-00000006", "step-00000008", "step-00000009"]
    resumed = jobs.resume(whole.output / "checkpoints/step-00000006", 6, jobs.scripted(), steps=9)
    assert_same_bits(resumed.weights, whole.weights)


SPREAD = {"tensor_parallel": {"ranks": 2}, "data_parallel": {"ranks": 2, "sharding": "allgather", "bucket_mb": 0.002}}


@pytest.mark.parametrize("layout", [{}, SPREAD], ids=["a pipeline", "split and sharded"])
def test_torchs_own_tools_read_a_checkpoint_whole(jobs, tmp_path, layout):
    result = jobs.run(model("Language", adam=True), **layout)
    dcp_to_torch_save(result.output / "checkpoints/step-00000005", tmp_path / "whole.pt")
    state = torch.load(tmp_path / "whole.pt")
    assert_same_bits({name: state[f"model.{name}"] for name in result.weights}, result.weights)
    assert state["optimizer.6.up.weight/step"] == 5
    assert state["optimizer.6.up.weight/exp_avg"].shape == result.weights["6.up.weight"].shape


@pytest.mark.parametrize("by", ["request", "SIGTERM to one rank"])
def test_stop_saves_first(jobs, by):
    script = jobs.scripted({"at": "forward", "do": "sleep", "seconds": 0, "rank": 1, "step": 3})
    id = jobs.submit(script, steps=100_000, checkpoint={"every_steps": 100_000})
    pid = jobs.reached(0)["pid"]
    if by == "request":
        jobs.client.stop(id)
    else:
        os.kill(pid, signal.SIGTERM)
    stopped = jobs.finish(id)
    last = stopped.metrics[-1]["step"]
    assert (stopped.record["state"], stopped.record["step"], kept(stopped)) == ("stopped", last, [f"step-{last:08}"])
    resumed = jobs.resume(stopped.output, last, jobs.scripted(), steps=last + 2)
    assert_same_bits(resumed.weights, jobs.run(jobs.scripted(), steps=last + 2).weights)


def test_a_checkpoint_that_does_not_fit_is_refused(jobs, tmp_path):
    saved = jobs.run(model("Mlp"), steps=3).output / "checkpoints/step-00000003"
    assert "already at step 3" in jobs.run(model("Mlp"), steps=2, resume=str(saved)).refusal
    assert "more layers" in jobs.run(model("Mlp", layers=4), resume=str(saved)).refusal
    assert "another model" in jobs.run(model("Language"), resume=str(saved)).refusal
    damaged = shutil.copytree(saved, tmp_path / "damaged")
    (damaged / "rank-1/__0_0.distcp").write_bytes(b"")
    assert "cannot read" in jobs.run(model("Mlp"), resume=str(damaged)).refusal
    (damaged / "stageward.json").write_text(json.dumps({"version": 2, "step": 3}))
    assert "newer Stageward" in jobs.run(model("Mlp"), resume=str(damaged)).refusal


def test_other_generators_and_state_of_another_dtype_resume_to_the_same_bits(jobs):
    resumed = jobs.resume(jobs.run(model("Unusual"), steps=2).output, 2, model("Unusual"))
    assert_same_bits(resumed.weights, jobs.run(model("Unusual")).weights)
