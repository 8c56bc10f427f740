"""What a whole model does to its weights has a plain loop's effect, and the runs before step 1 leave none of it."""

import re

import pytest

from tests.support.harness import ROOT, assert_close
from tests.support.matrices import sampled
from tests.support.odd_weights import DeedsBetween, OddWeights
from tests.support.reference import train_whole_model

DEEDS = ["hooks_late", "hooks_at_once", "freezes_late", "clamps", "maps", "substitutes", "masks_its_sum"]
DEEDS += ["freezes_at_once", "freezes_for_a_while"]
BETWEEN = {"replaces": "sets a parameter's data", "freezes": "freezes or thaws", "differentiates": "takes a gradient"}


def workload(deed, name="OddWeights", **args):
    return {"python": f"{ROOT}/tests/support/odd_weights.py:{name}", "args": {"deed": deed, **args}}


def assert_plain_loop(result, deed, **args):
    model, _ = train_whole_model(OddWeights(deed, **args))
    assert_close(result.weights, model.state_dict(), 1e-9)


@pytest.mark.parametrize("deed", sampled(DEEDS, every=3))
def test_it_gives_the_plain_loop(jobs, deed):
    assert_plain_loop(jobs.run(workload(deed)), deed)


@pytest.mark.full
def test_blocks_that_all_use_vmap_are_cut_apart(jobs):
    assert_plain_loop(jobs.run(workload("maps", others="maps"), 3), "maps", others="maps")


@pytest.mark.full
def test_a_hook_that_would_not_last_fails_the_job(jobs):
    assert "0 has begun to leave a hook on 0.linear" in jobs.run(workload("hooks_a_module")).record["reason"]


def test_a_resume_that_has_lost_a_hook_fails_the_job(jobs):
    first = jobs.run(workload("hooks_late"), checkpoint={"every_steps": 3})
    resumed = jobs.run(workload("hooks_late"), resume=str(first.output / "checkpoints/step-00000003"))
    assert "had added a hook in training" in resumed.record["reason"]


@pytest.mark.full
def test_one_whose_layer_adds_it_again_goes_on(jobs, tmp_path):
    assert_plain_loop(jobs.run(workload("hooks_at_once", kill=str(tmp_path / "killed"))), "hooks_at_once")


def test_the_forward_may_flatten_a_recurrent_blocks_weights(jobs):
    if jobs.is_simulated:
        pytest.skip("The simulated GPU has no kernel for an LSTM.")
    model, _ = train_whole_model(DeedsBetween("flattens"))
    assert_close(jobs.run(workload("flattens", "DeedsBetween"), 3).weights, model.state_dict(), 1e-9)


@pytest.mark.parametrize(("deed", "words"), sampled(BETWEEN.items(), every=3, spread=True))
def test_what_other_stages_would_not_follow_is_refused_with_its_line(jobs, deed, words):
    result = jobs.run(workload(deed, "DeedsBetween"))
    assert result.record["refused"]
    assert re.search(rf"odd_weights\.py:\d+ {words}", result.record["reason"])
