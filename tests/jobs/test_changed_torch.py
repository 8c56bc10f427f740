"""On a torch whose private parts have changed, a job goes without a speed-up and says so, or is refused."""

import pytest
import torch

from stageward_worker import private_torch
from stageward_worker.agent.checks import first_problem
from tests.jobs.test_captured_layers import workload as captured
from tests.jobs.test_speed_ups import large, reference
from tests.support.changed_torch import environment_with
from tests.support.harness import assert_close, assert_same_bits, model

pytestmark = pytest.mark.full  # Each starts a fork server of its own.


def assert_warns_of(result, names):
    told = sorted(warning.rpartition("). So ")[2] for warning in result.warnings)
    assert told == sorted(f"{getattr(private_torch, name).consequence}." for name in names)
    assert result.incidents == []


def test_without_its_speed_ups_a_job_gives_the_same_bits_and_says_warnings_about_torch(jobs, tmp_path):
    names = ["forward_hooks", "cheap_hooks", "split_backward", "shared_casts", "compiling", "compile_callbacks"]
    names += ["many_at_once"] if jobs.device == "cpu" else []  # A GPU's kernel for many tensors sums in another order.
    options = {"schedule": "zero_bubble", "precision": "bf16", "clip_grad_norm": 0.01}
    result = jobs.run(model("Mlp"), env=environment_with(tmp_path, *names), compile=True, **options)
    assert_same_bits(result.weights, jobs.run(model("Mlp"), **options).weights)
    assert_warns_of(result, names)


@pytest.mark.parametrize("name", ["in_place_gradients", "onednn"])
def test_without_our_products_a_job_gives_the_reference(jobs, tmp_path, name):
    layout = {"schedule": "zero_bubble", "tensor_parallel": {"ranks": 2, "backward_stream": "side"}}
    result = jobs.run(large(), env=environment_with(tmp_path, name), **layout)
    assert_close(result.weights, reference(large()))
    assert_warns_of(result, [name])


def test_without_an_essential_part_a_job_is_refused_and_the_node_fails_its_check(jobs, tmp_path, monkeypatch):
    environment = environment_with(tmp_path, "trees")
    complaint = f"cannot use torch.utils._pytree in torch {torch.__version__}"
    assert complaint in jobs.run(model("Mlp"), env=environment).refusal
    monkeypatch.setenv("PYTHONPATH", environment["PYTHONPATH"])
    assert first_problem(gpus=0).startswith(f"torch: Stageward {complaint}")


def test_without_torchscripts_parts_only_a_job_with_a_scripted_layer_is_refused(jobs, tmp_path):
    environment = environment_with(tmp_path, "torchscript")
    assert "cannot save the state of a TorchScript" in jobs.run(captured("scripted state"), 1, env=environment).refusal
    result = jobs.run(model("Mlp"), 1, env=environment)
    assert (result.record["state"], result.warnings) == ("succeeded", [])
