"""What a whole model does to its weights has a plain loop's effect, and the runs before step 1 leave none of it."""

import pytest

from tests.support.harness import ROOT, assert_close
from tests.support.matrices import sampled
from tests.support.odd_weights import OddWeights
from tests.support.reference import train_whole_model

DEEDS = ["hooks_late", "hooks_at_once", "freezes_late", "clamps", "maps", "substitutes", "masks_its_sum"]
DEEDS += ["freezes_at_once", "freezes_for_a_while"]


def workload(deed, **args):
    return {"python": f"{ROOT}/tests/support/odd_weights.py:OddWeights", "args": {"deed": deed, **args}}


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
