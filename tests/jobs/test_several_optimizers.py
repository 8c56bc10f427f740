"""Jobs whose workload returns Muon and AdamW give the result of a plain loop, or are refused."""

import pytest

from tests.support.harness import ROOT, assert_close, assert_same_bits
from tests.support.several_optimizers import train_plainly

ONLY_MATRICES_FIRST = {"layers_per_stage": [2, 3]}
NO_MATRICES_LAST = {"layers_per_stage": [3, 2]}


def muon(form="natural"):
    return {"python": f"{ROOT}/tests/support/several_optimizers.py:MuonWithAdamW", "args": {"form": form}}


def assert_as_in_a_plain_loop(jobs, result):
    # Muon works in bfloat16, in which a GPU rounds otherwise than the plain loop's CPU.
    assert_close(result.weights, train_plainly(), 1e-9 if jobs.device == "cpu" else 5e-3)


def test_a_rank_may_have_no_parameter_for_one_of_the_optimizers(jobs):
    result = jobs.run(muon(), pipeline=NO_MATRICES_LAST)
    assert_as_in_a_plain_loop(jobs, result)
    assert [line["learning_rate"] for line in result.metrics] == pytest.approx([0.02 * 0.9**n for n in range(5)])


@pytest.mark.full
def test_a_killed_rank_recovers_to_the_same_bits(jobs):
    options = {"steps": 8, "pipeline": ONLY_MATRICES_FIRST}
    assert_same_bits(jobs.run_through_a_kill(muon(), **options).weights, jobs.run(muon(), **options).weights)


@pytest.mark.full
@pytest.mark.parametrize("form", ["natural", "with None", "shorter"])
def test_a_job_resumes_under_another_cut(jobs, form):
    first = jobs.run(muon(form), steps=3, pipeline=ONLY_MATRICES_FIRST)
    assert_as_in_a_plain_loop(jobs, jobs.resume(first.output, 3, muon(form), pipeline=NO_MATRICES_LAST))


@pytest.mark.full
def test_the_planner_probes_layers_that_have_parameters_of_one_kind(jobs):
    assert_as_in_a_plain_loop(jobs, jobs.run(muon(), schedule="auto"))


@pytest.mark.full
def test_replicas_may_share_out_whole_parameters_but_not_pieces(jobs):
    whole = jobs.run(muon(), 1, microbatches=2, data_parallel={"ranks": 2, "sharding": "broadcast"})
    assert_as_in_a_plain_loop(jobs, whole)
    pieces = jobs.run(muon(), 1, microbatches=2, data_parallel={"ranks": 2, "sharding": "allgather"})
    assert "not element-wise" in pieces.refusal
