"""Losses and gradients that are not finite: who is blamed, what is saved, and which steps may be skipped."""

import pytest

from tests.support.harness import assert_same_bits
from tests.support.matrices import sampled


def run(jobs, *events, steps=8, **options):
    return jobs.run(jobs.scripted(*events, layers=3), 3, steps=steps, clip_grad_norm=1, **options)


@pytest.mark.parametrize(
    ("moment", "rank", "where"),
    sampled(
        [
            ("forward", 0, "output of layer 0"),
            ("forward", 1, "output of layer 1"),
            ("backward", 1, "backward of layer 1"),
        ],
        every=2,
        spread=True,
    ),
)
@pytest.mark.parametrize(
    ("waive", "kind", "action"), [([], "silent_corruption", "rerun"), (["corruption"], "workload_error", "restart")]
)
def test_the_first_rank_and_layer_are_named_and_no_weight_is_touched(jobs, moment, rank, where, waive, kind, action):
    result = run(jobs, {"at": moment, "do": "nan", "rank": rank, "step": 4}, waive=waive)
    assert result.culprits == [(kind, rank, action)]
    assert where in result.incidents[0]["explanation"]
    assert result.incidents[0]["layer"] == rank
    assert_same_bits(result.weights, run(jobs).weights)


def test_of_replicas_that_sum_their_gradients_the_one_that_spoiled_them_is_named(jobs):
    workload = jobs.scripted({"at": "backward", "do": "nan", "rank": 1, "step": 3}, layers=1)
    result = jobs.run(workload, 1, data_parallel={"ranks": 2}, waive=["corruption"])
    assert result.culprits == [("workload_error", 1, "restart")]


def test_a_job_that_fails_of_it_has_saved_its_last_good_state(jobs):
    failed = run(jobs, {"at": "forward", "do": "nan", "rank": 1, "step": 4, "times": 0})
    assert [action for *_, action in failed.culprits] == ["restart", "fail"]
    resumed = jobs.resume(failed.output, 3, jobs.scripted(layers=3), 3, steps=8, clip_grad_norm=1)
    assert_same_bits(resumed.weights, run(jobs).weights)


def test_a_skipped_step_changes_nothing_and_their_number_is_bounded(jobs):
    spoiled = {"at": "forward", "do": "nan", "rank": 1, "step": 4, "times": 0}
    skipping = run(jobs, spoiled, steps=5, skip_non_finite=2)
    assert [(i["step"], i["rank"], i["action"]) for i in skipping.incidents] == [(4, 1, "none"), (5, 1, "none")]
    assert [line["loss"] is None for line in skipping.metrics] == [False] * 3 + [True] * 2
    assert_same_bits(skipping.weights, run(jobs, steps=3).weights)
    failed = run(jobs, spoiled, skip_non_finite=2)
    assert (failed.record["state"], failed.incidents[-1]["step"]) == ("failed", 6)
