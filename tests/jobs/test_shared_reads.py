"""A read that begins in training and meets no stand-in fails the job, and harmless sharing leaves it as it was."""

import re
from itertools import product

import pytest

from tests.support import late_sharers
from tests.support.harness import ROOT, assert_close
from tests.support.matrices import sampled
from tests.support.reference import train_in_one_process, train_whole_model

STEPS = 6
HALVES = {"layers_per_stage": [2, 2]}
KINDS = ["SharingChain", "SharingModel"]
EVALUATIONS = {"every_steps": 2, "microbatches": 1}
READS = [
    ("leaves_a_penalty", False, "penalties"),
    ("adds_the_last_input", False, "last"),
    ("adds_the_last_input", True, "last"),
    ("keeps_and_adds_it_late", False, "last"),
    ("keeps_and_adds_it_late", True, "last"),
    ("adds_a_large_one", True, "last"),
    ("scales_in_one_step", False, "total"),
    ("adds_the_last_note", True, "last"),
    ("looks_in_a_large_bank", False, "bank"),
    ("sums_by_module", False, "by_layer"),
    ("counts_in_an_array", False, "counts"),
    ("balances_a_load", False, "load"),
    ("asks_if_it_is_true", False, "is_warm"),
    ("asks_for_the_mode", False, "mode"),
    # These leave the autograd graph as it was.
    ("scales_by_a_total", False, "total"),
    ("scales_in_a_window", False, "total"),
    ("skips_a_reset_in_a_window", False, "total"),
    ("begins_both_in_a_window", False, "total"),
    ("ramps_up_in_a_window", False, "total"),
    ("scales_one_microbatch", False, "total"),
    ("uses_a_calibration", False, "peak"),
    ("uses_a_late_calibration", False, "load"),
    ("looks_up_the_previous_entry", False, "by_layer"),
    ("looks_up_an_old_entry", False, "by_layer"),
    ("asks_in_a_window", False, "is_warm"),
    ("scales_the_first_by_a_count", False, "calls"),
]
IDLE_READS = [
    ("weighs_a_total", "total"),
    ("weighs_the_last_input", "load"),
    ("weighs_a_count_in_the_first", "calls"),
    ("weighs_an_array", "counts"),
    ("waits_for_a_peak", "peak"),
]
HARMLESS = ["fills_a_cache", "only_logs", "uses_its_own_parts", "logs_objects", "keeps_its_own_entries"]
HARMLESS += ["logs_by_module", "shares_a_table", "keeps_its_own_input", "makes_a_table_for_all", "grows_a_mask"]
HARMLESS += ["updates_its_own_entry_at_times", "dumps_its_notes"]
LAYOUTS = {
    "interleaved": {"pipeline": {"schedule": "interleaved", "layers_per_stage": [1, 1, 1, 1]}},
    "replicas": {"pipeline": HALVES, "data_parallel": {"ranks": 2}},
    "recomputed": {"pipeline": HALVES, "recompute": True},
}


def workload(kind, deed, **args):
    return {"python": f"{ROOT}/tests/support/late_sharers.py:{kind}", "args": {"deed": deed, **args}}


def assert_fails(result, name):
    assert result.record["state"] == "failed"
    assert f"by step {late_sharers.LATE_STEP}, one stage's result has come to depend on" in result.record["reason"]
    assert f"BOARD.{name}" in result.record["reason"]
    assert not (result.output / "model.safetensors").exists()


def assert_reference(result, work, steps=STEPS, replicas=1, **options):
    assert result.record["state"] == "succeeded", result.record["reason"]
    weights, _ = train_in_one_process(work, steps, 4 * replicas, module=late_sharers, **options)
    assert_close(result.weights, weights, 1e-10)


@pytest.mark.parametrize(("deed", "resets", "name"), sampled(READS, every=26, spread=True))
def test_it_fails_the_job_before_any_weights_are_exported(jobs, deed, resets, name):
    assert_fails(jobs.run(workload("SharingChain", deed, resets=resets), steps=STEPS, pipeline=HALVES), name)


@pytest.mark.full
@pytest.mark.parametrize(("deed", "resets", "name"), READS)
def test_so_it_does_in_a_whole_model(jobs, deed, resets, name):
    assert_fails(jobs.run(workload("SharingModel", deed, resets=resets), steps=STEPS, pipeline=HALVES), name)


@pytest.mark.full
@pytest.mark.parametrize("layout", ["replicas", "recomputed"])
def test_and_in_other_layouts(jobs, layout):
    work = workload("SharingChain", "adds_a_large_one", resets=True)
    assert_fails(jobs.run(work, steps=STEPS, **LAYOUTS[layout]), "last")


@pytest.mark.full
@pytest.mark.parametrize("deed", ["skips_a_layer", "skips_back", "adds_a_large_one"])
def test_and_between_two_stages_of_one_rank(jobs, deed):
    assert_fails(jobs.run(workload("SharingChain", deed), steps=STEPS, **LAYOUTS["interleaved"]), "last")


@pytest.mark.full
def test_what_cannot_be_pickled_gets_a_stand_in(jobs):
    result = jobs.run(workload("SharingChain", "calls_the_last_function", resets=True), steps=STEPS, pipeline=HALVES)
    assert result.record["state"] == "failed"
    assert "BOARD.last, which stage 0 sets" in result.record["reason"]


@pytest.mark.full
@pytest.mark.parametrize(("kind", "deed", "name"), [(kind, *read) for kind in KINDS for read in IDLE_READS])
def test_a_read_that_has_no_effect_yet_and_needs_no_branch_is_refused_at_once(jobs, kind, deed, name):
    result = jobs.run(workload(kind, deed), steps=STEPS, pipeline=HALVES)
    assert result.record["state"] == "failed"
    assert re.search(rf"reads \S*BOARD\.{name}, which .* may be on two ranks", result.record["reason"])


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_an_evaluation_is_checked_too(jobs, kind):
    result = jobs.run(workload(kind, "evaluates_with_a_peak"), steps=STEPS, pipeline=HALVES, eval=EVALUATIONS)
    assert result.record["state"] == "failed"
    assert "by the evaluation after step 2, one stage's result" in result.record["reason"]


@pytest.mark.full
def test_a_whole_models_evaluation_may_count_on_what_training_has_left(jobs):
    result = jobs.run(workload("SharingModel", "evaluates_with_its_own_scale"), steps=STEPS, eval=EVALUATIONS)
    assert result.record["state"] == "succeeded", result.record["reason"]
    source = late_sharers.SharingModel("evaluates_with_its_own_scale")
    model, evaluations = train_whole_model(source, STEPS, eval_every=2)
    assert_close(result.weights, model.state_dict(), 1e-10)
    assert [line["eval_loss"] for line in result.metrics if line.get("eval_loss")] == pytest.approx(evaluations)


@pytest.mark.full
def test_a_library_that_rejects_a_stand_in_fails_the_job_with_the_line_and_the_name(jobs):
    result = jobs.run(workload("SharingChain", "dumps_the_first_ones_total"), steps=STEPS, pipeline=HALVES)
    assert re.search(r"late_sharers\.py:\d+ reads \S*BOARD\.total, which layer 0 sets", result.record["reason"])


@pytest.mark.full
def test_a_read_is_found_in_the_step_that_compiles_it(jobs):
    work = workload("SharingChain", "scales_in_a_compiled_window")
    assert_fails(jobs.run(work, steps=STEPS, pipeline=HALVES, compile=True), "total")


@pytest.mark.full
def test_a_step_that_cannot_be_undone_leaves_its_check_to_the_next(jobs):
    result = jobs.run(workload("SharingChain", "looks_at_its_weight_too"), steps=STEPS, pipeline=HALVES)
    assert f"by step {late_sharers.LATE_STEP + 1}, one stage's result" in result.record["reason"]


@pytest.mark.full
def test_a_read_is_found_in_the_step_that_a_recovery_goes_on_with(jobs):
    faults = [{"kind": "side_stream_recv", "step": late_sharers.LATE_STEP}]
    result = jobs.run(workload("SharingChain", "scales_in_a_window"), steps=STEPS, pipeline=HALVES, faults=faults)
    assert_fails(result, "total")


@pytest.mark.full
@pytest.mark.parametrize("deed", HARMLESS)
def test_harmless_sharing_leaves_evaluations_as_they_were(jobs, deed):
    work = workload("SharingChain", deed)
    assert_reference(jobs.run(work, steps=STEPS, pipeline=HALVES, eval=EVALUATIONS), work, eval_every=2)


@pytest.mark.parametrize(("deed", "cut"), sampled(list(product(HARMLESS, ([1, 3], [2, 2]))), every=24, spread=True))
def test_layers_may_share_logs_caches_and_containers(jobs, deed, cut):
    work = workload("SharingChain", deed)
    assert_reference(jobs.run(work, steps=12, pipeline={"layers_per_stage": cut}), work, steps=12)


@pytest.mark.full
@pytest.mark.parametrize(
    ("deed", "layout"), [*product(HARMLESS, ["interleaved"]), ("only_logs", "replicas"), ("only_logs", "recomputed")]
)
def test_they_may_in_other_layouts_too(jobs, deed, layout):
    work = workload("SharingChain", deed)
    assert_reference(jobs.run(work, steps=STEPS, **LAYOUTS[layout]), work, replicas=1 + (layout == "replicas"))


@pytest.mark.full
@pytest.mark.parametrize("deed", HARMLESS)
def test_and_so_may_the_blocks_of_a_whole_model(jobs, deed):
    divided = jobs.run(workload("SharingModel", deed), steps=STEPS, pipeline=HALVES)
    assert divided.record["state"] == "succeeded", divided.record["reason"]
    assert_close(divided.weights, jobs.run(workload("SharingModel", deed), 1, steps=STEPS).weights, 1e-10)


@pytest.mark.full
def test_a_forward_may_stash_what_passes_between_its_blocks_and_still_recover(jobs):
    work = workload("StashingModel", "fills_a_cache")
    whole = jobs.run(work, 1, steps=STEPS).weights
    faults = [{"kind": "side_stream_recv", "step": 3}]
    divided = jobs.run(work, steps=STEPS, pipeline=HALVES, faults=faults, checkpoint={"every_steps": 2})
    assert_close(divided.weights, whole, 1e-10)
    resumed = jobs.run(work, steps=STEPS, pipeline=HALVES, resume=str(divided.output / "checkpoints/step-00000002"))
    assert_close(resumed.weights, whole, 1e-10)


@pytest.mark.full
def test_a_hook_may_begin_to_keep_the_gradient_that_its_stage_has_received(jobs):
    work = workload("SmoothingChain", deed=None)
    assert_reference(jobs.run(work, steps=STEPS, pipeline=HALVES), work, in_turn=True)
