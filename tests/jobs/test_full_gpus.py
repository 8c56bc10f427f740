"""A GPU that runs out of memory: the job plans again with less and goes on, or says what would help."""

import json

import pytest

from tests.support.harness import assert_close, assert_same_bits
from tests.support.hungry import hungry

EVEN = {"layers_per_stage": [2, 2]}


def outcomes(result):
    assert {(incident["kind"], incident["cause"]) for incident in result.incidents} == {
        ("workload_error", "gpu_memory")
    }
    return [incident["outcome"] for incident in result.incidents]


def test_it_recomputes_and_goes_on_to_the_same_bits_without_a_recovery(jobs):
    options = {"schedule": "gpipe", "pipeline": EVEN, "max_recoveries": 0}
    result = jobs.run(hungry(activations=2), **options)
    (outcome,) = outcomes(result)
    assert "recomputation on stage 0. Equal bits hold" in outcome
    assert result.incidents[0]["steps_lost"] == 0
    for figure in ("asked for 20 MiB", "has 79.15 GiB", "allocated 70 GiB", "other processes held 8.64 GiB"):
        assert figure in result.incidents[0]["finding"]
    assert result.record["plan"]["recomputed_stages"] == [0]
    assert json.loads((result.output / "plan.json").read_text())["recomputed_stages"] == [0]
    assert_same_bits(result.weights, jobs.run(hungry(), **options).weights)


@pytest.mark.full
def test_layers_that_would_change_are_not_recomputed_and_fewer_micro_batches_are_in_flight(jobs):
    options = {"schedule": "gpipe", "pipeline": EVEN}
    result = jobs.run(hungry(activations=2, is_recomputable=False), **options)
    first, second = outcomes(result)
    assert "in flight on stage 0 (at most 2, down from 4). Equal bits hold" in first
    assert "(at most 1, down from 2)" in second
    assert_same_bits(result.weights, jobs.run(hungry(is_recomputable=False), **options).weights)


@pytest.mark.full
@pytest.mark.parametrize("more", [{}, {"data_parallel": {"ranks": 2, "sharding": "allgather"}}])
def test_last_of_all_it_moves_layers_to_another_rank(jobs, more):
    result = jobs.run(hungry(layers=2, num_layers=8), **more)
    recomputation, fewer, *cuts = outcomes(result)
    assert "recomputation" in recomputation
    assert "in flight" in fewer
    assert cuts
    assert all("another cut" in cut and "no longer guaranteed" in cut for cut in cuts)
    assert result.record["plan"]["layers_per_stage"][0] <= 2
    assert [line["step"] for line in result.metrics] == [1, 2, 3, 4, 5]
    assert_close(result.weights, jobs.run(hungry(num_layers=8), **more).weights)


@pytest.mark.full
def test_with_nothing_left_to_try_it_saves_and_says_what_would_help(jobs):
    result = jobs.run(hungry(layers=1), pipeline=EVEN)
    assert [incident["action"] for incident in result.incidents] == ["restart"] * 3 + ["fail"]
    assert "Without pipeline.layers_per_stage" in outcomes(result)[-1]
    assert "Mend the workload" not in result.record["reason"]
    assert result.saved_steps == [2]
    assert not any(node["quarantine"] for node in jobs.client.nodes())


@pytest.mark.full
def test_in_the_rehearsal_it_is_no_refusal_and_no_plan_is_said_to_help(jobs):
    result = jobs.run(hungry(activations=0, from_step=0))
    assert "one layer at a time" in outcomes(result)[-1]
    assert (result.record["state"], result.record["refused"]) == ("failed", False)


@pytest.mark.full
@pytest.mark.parametrize("schedule", ["auto", "gpipe"])
def test_under_a_memory_limit_the_planner_recomputes_and_its_plan_can_be_run_again(jobs, schedule):
    work = hungry("LargeActivations", activation_mb=4, num_layers=12)
    microbatches = 4 if schedule == "auto" else 2
    result = jobs.run(work, schedule=schedule, microbatches=microbatches, pipeline={"memory_limit_mb": 20})
    assert result.record["plan"]["recomputed_stages"], result.record["reason"]
    again = jobs.run(work, microbatches=microbatches, pipeline={"plan": str(result.output / "plan.json")})
    assert again.record["plan"]["recomputed_stages"] == result.record["plan"]["recomputed_stages"]
    assert_same_bits(again.weights, result.weights)


LAYOUTS = {
    "gpipe": ("models", "Language", {"schedule": "gpipe"}),
    "bf16": ("models", "Language", {"schedule": "gpipe", "precision": "bf16"}),
    "zero_bubble": ("models", "Language", {"schedule": "zero_bubble"}),
    "zbv": ("models", "Language", {"schedule": "zbv"}),
    "interleaved": ("models", "Mlp", {"schedule": "interleaved"}),
    "dualpipev": ("models", "Mlp", {"schedule": "dualpipev"}),
    "tensor": ("models", "Language", {"schedule": "gpipe", "tensor_parallel": {"ranks": 2}}),
    "replicas": ("models", "Language", {"schedule": "gpipe", "data_parallel": {"ranks": 2}}),
    "whole gpt": ("whole_models", "Gpt", {"schedule": "gpipe"}),
    "whole t5": ("whole_models", "T5", {"schedule": "gpipe"}),
    "whole unet": ("whole_models", "UNet", {"schedule": "gpipe"}),
}


@pytest.mark.full
@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_an_incident_says_of_equal_bits_is_true(jobs, findings, tmp_path, layout):
    module, name, options = LAYOUTS[layout]

    def run(times, **more):
        folder = tmp_path / f"markers-{times}"
        folder.mkdir()
        work = hungry("running_out", module=module, name=name, folder=str(folder), times=times)
        return jobs.run(work, **options, **more)

    calm = run(0)
    for times, change in ((1, "recomputation"), (2, "in flight")):
        result = run(times, pipeline={"layers_per_stage": calm.record["plan"]["layers_per_stage"]})
        # Labels that an aborted receive has left as garbage may cost a GPU its context.
        assert all("device-side assert" in line for line in findings.take())
        assert change in outcomes(result)[-1]
        if all("Equal bits hold" in outcome for outcome in outcomes(result)):
            assert_same_bits(result.weights, calm.weights)
        assert_close(result.weights, calm.weights)
