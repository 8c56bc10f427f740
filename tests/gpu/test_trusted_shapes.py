"""Receivers trust that shapes which have repeated will do so again. When they don't, the result is still right."""

import pytest

from tests.gpu import workloads
from tests.gpu.traces import workload
from tests.support.harness import assert_close, assert_same_bits
from tests.support.matrices import sampled
from tests.support.reference import train_in_one_process


def assert_reference(jobs, source, *, steps=8, replicas=1, **options):
    result = jobs.run(source, steps=steps, microbatches=4 // replicas, **options)
    weights, history = train_in_one_process(source, steps, module=workloads)
    assert (result.incidents, [line["step"] for line in result.metrics]) == ([], list(range(1, steps + 1)))
    assert [line["loss"] for line in result.metrics] == pytest.approx([loss for loss, _ in history])
    assert_close(result.weights, dict(weights), 1e-9)
    return result


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ([4, 4, 4, 9, 9, 9, 9, 2], {"eval": {"every_steps": 3}}),
        ([[3, 5], [3, 5], [3, 5], [3, 5, 3, 40]], {"ranks": 4, "schedule": "zero_bubble"}),
        ([4, 4, 4, 1], {"schedule": "interleaved", "pipeline": {"streams": "default"}}),
        ([4, 4, 4, 6], {"schedule": "zbv", "tensor_parallel": {"ranks": 2}}),
    ],
    ids=["longer and then shorter", "only the last micro-batch", "one that the loss broadcasts", "split layers"],
)
def test_a_shape_may_change_after_steady_steps(jobs, lengths, options):
    assert_reference(jobs, workload("Lengths", lengths=lengths, counts="tensor_parallel" not in options), **options)


@pytest.mark.parametrize(
    "sharding", ["allgather", *(pytest.param(s, marks=pytest.mark.full) for s in ("none", "broadcast"))]
)
def test_it_may_change_for_one_replica_alone(jobs, sharding):
    source = workload("LateBranch")
    assert_reference(jobs, source, replicas=2, data_parallel={"ranks": 2, "sharding": sharding, "bucket_mb": 0.0005})


@pytest.mark.parametrize("how", ["in place", "through data", "an attribute"])
def test_a_layer_with_state_that_no_replay_restores_never_runs_a_step_twice(jobs, how):
    assert assert_reference(jobs, workload("Stateful", how=how)).warnings == []


@pytest.mark.parametrize("where", sampled(["a list", "a field", "an iterator", "a global", "a tensor"], every=5))
def test_state_that_first_changes_in_a_dropped_step_sees_that_step_once(jobs, where):
    assert_reference(jobs, workload("LateState", where=where))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (workload("Stateful", how="in place, in step 4 alone"), "a layer had changed 0.linear.bias"),
        (workload("Positions"), "a kernel failed"),
    ],
    ids=["changed weights", "a failed kernel"],
)
def test_a_void_step_that_cannot_be_dropped_costs_a_return_to_the_snapshot_and_blames_nobody(
    jobs, findings, source, cause
):
    (warning,) = assert_reference(jobs, source, max_recoveries=0).warnings
    assert "shape changed in step 4" in warning
    assert cause in warning
    assert all("device-side assert" in line for line in findings.take())


def test_an_exception_in_a_trusted_step_that_is_not_void_is_the_workloads(jobs):
    result = jobs.run(workload("BadData"), max_recoveries=0)
    assert result.culprits == [("workload_error", 1, "fail")]
    assert "The file has gone." in result.record["reason"]


def test_a_hang_in_a_trusted_step_is_rerouted_to_the_same_bits(jobs):
    source, options = workload("Lengths", lengths=[4, 4, 4, 6]), {"pipeline": {"layers_per_stage": [2, 2]}}
    result = jobs.run(source, faults=[{"kind": "side_stream_recv", "rank": 1, "step": 4}], **options)
    assert result.culprits == [("stuck_transfer", 1, "reroute")]
    assert_same_bits(result.weights, jobs.run(source, **options).weights)
