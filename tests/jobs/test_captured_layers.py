"""Layers that TorchScript, a higher-order operator or the compiler has captured train as they do in a plain loop."""

import pytest

from tests.jobs.test_right_or_refused import killed
from tests.support import captured
from tests.support.harness import ROOT, assert_close, assert_same_bits
from tests.support.reference import train_in_one_process

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore:flex_attention called without")

STEPS = 4
STATEFUL = ["scripted state", "scripted list", "loaded", "scripted layer"]
SCRIPTED = ["scripted submodule", "scripted function", "traced layer", "traced function"]
OTHERS = ["fx", "exported", "vmap", "jacobian", "associative_scan", "compiled", "flex_attention", "map", "scan"]


def workload(*layers):
    return {"python": f"{ROOT}/tests/support/captured.py:Captured", "args": {"layers": ["plain", *layers]}}


def assert_reference(result, work, microbatches=4, eval_every=None):
    state, _ = train_in_one_process(work, STEPS, microbatches, module=captured, eval_every=eval_every, in_turn=True)
    assert_close(result.weights, dict(state), 1e-10)


@pytest.mark.parametrize(
    "kind", ["cond", *(pytest.param(kind, marks=pytest.mark.full) for kind in ("while_loop", *OTHERS))]
)
def test_a_layer_that_torch_traces_gives_the_reference(jobs, kind):
    work = workload(kind)
    result = jobs.run(work, 1, steps=STEPS, microbatches=1)
    assert_reference(result, work, microbatches=1)
    assert result.incidents == []


def test_the_state_of_a_scripted_layer_survives_a_killed_rank(jobs):
    work = workload("scripted state", "scripted submodule")
    result = jobs.run(killed(jobs, work, step=3), 1, steps=STEPS)
    assert_reference(result, work)
    assert [incident["kind"] for incident in result.incidents] == ["rank_died"]


@pytest.mark.full
def test_the_state_of_all_kinds_survives_a_killed_rank_and_a_resume_on_another_cut(jobs):
    work = workload(*STATEFUL, *SCRIPTED)
    options = {"steps": STEPS, "eval": {"every_steps": 2, "microbatches": 1}}
    result = jobs.run(killed(jobs, work, step=3), checkpoint={"every_steps": 2}, **options)
    assert_reference(result, work, eval_every=2)
    assert [incident["kind"] for incident in result.incidents] == ["rank_died"]
    checkpoint = result.output / "checkpoints/step-00000002"
    resumed = jobs.resume(checkpoint, 2, work, 3, schedule="zero_bubble", recompute=True, **options)
    assert_reference(resumed, work, eval_every=2)


@pytest.mark.full
@pytest.mark.parametrize("layers", [SCRIPTED, ["cond", "plain"]], ids=["scripted", "cond"])
def test_they_may_be_replicated_recomputed_and_split(jobs, layers):
    work = workload(*layers)
    options = {"data_parallel": {"ranks": 2, "sharding": "allgather"}, "schedule": "zero_bubble", "recompute": True}
    result = jobs.run(work, steps=STEPS, microbatches=2, eval={"every_steps": 2, "microbatches": 1}, **options)
    assert_reference(result, work)


@pytest.mark.full
@pytest.mark.parametrize("options", [{"precision": "bf16"}, {"compile": True}], ids=["bf16", "compile"])
def test_scripted_layers_give_the_same_bits_on_any_cut_under_the_speed_ups(jobs, options):
    work = workload("traced layer", "scripted submodule")
    assert_same_bits(jobs.run(work, steps=2, **options).weights, jobs.run(work, 1, steps=2, **options).weights)
