"""A job gives the weights of one process."""

import pytest
import torch

from stageward.plans.builtin_schedules import SCHEDULES
from tests.support.harness import PLANS, ROOT, assert_close, assert_same_bits, model
from tests.support.matrices import sampled
from tests.support.models import ODDITIES
from tests.support.reference import train_in_one_process

REFUSED = {
    "overlapping views changed in place": "layer 1 returns tensors that share memory",
    "sparse tensor": "layer 1 returns a sparse",
    "object": "layer 1 returns a range",
}


def schedules(*usual):
    """CI runs the usual ones, and `make test-full` all."""
    marked = [pytest.param(name, marks=() if name in usual else pytest.mark.full) for name in ("auto", *SCHEDULES)]
    return pytest.mark.parametrize("schedule", marked)


def assert_reference(jobs, workload, ranks=2, *, microbatches=4, clip=None, **options):
    result = jobs.run(workload, ranks, microbatches=microbatches, clip_grad_norm=clip, **options)
    weights, history = train_in_one_process(workload, microbatches=microbatches, clip=clip)
    assert_close(result.weights, dict(weights), 1e-9 if workload["args"].get("adam") else 1e-5)
    assert [line["step"] for line in result.metrics] == [1, 2, 3, 4, 5]
    for line, (loss, norm) in zip(result.metrics, history, strict=True):
        assert (line["loss"] or 0, line["grad_norm"]) == pytest.approx((loss or 0, norm), rel=1e-4)
    assert result.incidents == []
    return result


@pytest.mark.parametrize("schedule", sampled(["auto", *SCHEDULES], every=4))
def test_every_schedule_and_stream_policy_gives_the_reference_with_ties_padding_and_clipping(jobs, schedule):
    results = [
        assert_reference(jobs, model("Language"), schedule=schedule, clip=0.5, pipeline={"streams": streams})
        for streams in ("overlap", "recv_on_default", "default")
    ]
    for result in results:
        assert torch.equal(result.weights["0.weight"], result.weights["7.weight"])
        assert result.metrics[0]["grad_norm"] > 0.5
        if schedule != "auto":  # Which may tie the weights on one rank in one job and on two in the next.
            assert_same_bits(result.weights, results[0].weights)


@schedules("zbv")
def test_adamw_in_float64_on_three_ranks(jobs, schedule):
    assert_reference(jobs, model("Language", adam=True), 3, schedule=schedule, microbatches=7, clip=0.5)


@schedules("interleaved")
@pytest.mark.parametrize("lengths", [[[3, 5, 7, 9]], [[8], [9], [5], [40, 3, 4]]], ids=["within", "between"])
def test_shapes_may_change_within_a_step_between_steps_and_in_evaluation(jobs, schedule, lengths):
    assert_reference(jobs, model("Language", lengths=lengths), schedule=schedule, eval={"every_steps": 2})


@schedules("1f1b", "dualpipev")
@pytest.mark.parametrize(("ranks", "microbatches"), [(2, 1), (4, 3), (2, 5)])
def test_any_count_of_microbatches(jobs, schedule, ranks, microbatches):
    assert_reference(jobs, model("Mlp"), ranks, schedule=schedule, microbatches=microbatches)


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_layers_that_the_ranks_do_not_divide(jobs, ranks):
    assert sum(assert_reference(jobs, model("Mlp", layers=5), ranks).record["plan"]["layers_per_stage"]) == 5


@schedules("gpipe")
def test_the_loss_is_weighted_by_tokens_however_the_data_is_split(jobs, schedule):
    expected, _ = train_in_one_process(model("Language", rows=8), microbatches=1)
    for microbatches in (1, 2, 8):
        result = jobs.run(model("Language", rows=8 // microbatches), schedule=schedule, microbatches=microbatches)
        assert_close(result.weights, dict(expected))


def test_a_step_with_no_labels_updates_nothing(jobs):
    assert assert_reference(jobs, model("Language", adam=True, empty_step=3)).metrics[2]["loss"] is None


def test_clipping_is_by_the_norm_over_all_stages(jobs):
    result = jobs.run(model("KnownNorms"), steps=1, clip_grad_norm=1)
    assert result.metrics[0]["grad_norm"] == pytest.approx(5)
    assert [result.weights[f"{n}.shift"][0] for n in (0, 1)] == pytest.approx([-0.1 * 3 / 5, -0.1 * 4 / 5], rel=1e-5)


@schedules("zero_bubble")
@pytest.mark.parametrize("kind", sampled([kind for kind in ODDITIES if kind not in REFUSED], every=2))
def test_what_works_in_one_process_crosses_a_boundary(jobs, schedule, kind):
    ranks = 2 if schedule in ("interleaved", "zbv", "dualpipev") else 4
    assert_reference(jobs, model("Odd", kind=kind, adam=True), ranks, schedule=schedule, microbatches=7)


@pytest.mark.parametrize("schedule", ["dualpipev", "1f1b"])
def test_two_tensors_of_one_message_are_not_taken_for_aliases(jobs, schedule):
    workload = model("Odd", kind="two passed on and one changed in place", adam=True)
    assert_reference(jobs, workload, 2 if schedule == "dualpipev" else 4, schedule=schedule, microbatches=7)


@pytest.mark.parametrize("kind", REFUSED)
def test_what_cannot_cross_is_refused_by_name(jobs, kind):
    assert REFUSED[kind] in jobs.run(model("Odd", kind=kind)).refusal


@schedules("1f1b", "zbv")
@pytest.mark.parametrize(
    "workload",
    [model("Sparing", adam=True), model("SparseEmbedding"), model("Prebuilt")],
    ids=lambda w: w["python"].rpartition(":")[2],
)
def test_frozen_empty_stateful_sparse_and_prebuilt_layers(jobs, schedule, workload):
    assert_reference(jobs, workload, 2 if schedule in ("interleaved", "zbv", "dualpipev") else 4, schedule=schedule)


@pytest.mark.parametrize("path", sorted(PLANS.glob("safe-*.json")), ids=lambda path: path.stem)
def test_hand_written_plans(jobs, path):
    assert_reference(jobs, model("Language"), pipeline={"plan": str(path)})


def test_a_csv_schedule_with_microbatches_out_of_order(jobs, tmp_path):
    (tmp_path / "order.csv").write_text("0F1,0F0,0B0,0I1,0W1\n1F0,1F1,1B1,1B0\n")
    assert_reference(jobs, model("Language"), schedule=str(tmp_path / "order.csv"), microbatches=2)


@schedules("zbv")
def test_initial_weights_and_dropout_do_not_depend_on_the_layout(jobs, schedule):
    workload = {"python": f"{ROOT}/examples/tiny_gpt.py:TinyGPT", "args": {"dropout": 0.2, "width": 16}}
    alone, spread = jobs.run(workload, 1, steps=2), jobs.run(workload, 3, steps=2, schedule=schedule)
    assert [line["loss"] for line in spread.metrics] == pytest.approx(
        [line["loss"] for line in alone.metrics], rel=1e-6
    )
    assert spread.metrics[0]["loss"] == alone.metrics[0]["loss"]
    assert jobs.run(workload, 1, steps=1, seed=1).metrics[0]["loss"] != alone.metrics[0]["loss"]


@schedules("interleaved")
def test_evaluation_and_recomputation_change_no_bit(jobs, schedule):
    plain = jobs.run(jobs.scripted(), schedule=schedule)
    evaluated = jobs.run(jobs.scripted(), schedule=schedule, eval={"every_steps": 2})
    assert_same_bits(evaluated.weights, plain.weights)
    assert [line["step"] for line in evaluated.metrics if "eval_loss" in line] == [2, 4, 5]
    assert_same_bits(jobs.run(jobs.scripted(), schedule=schedule, recompute=True).weights, plain.weights)


def test_bf16_computes_in_half_and_keeps_full_master_weights(jobs):
    full, mixed = (jobs.run(model("Language"), precision=precision).weights for precision in ("full", "bf16"))
    assert {tensor.dtype for tensor in mixed.values()} == {torch.float32}
    assert 1e-5 < max((mixed[name] - full[name]).abs().max() for name in full) < 0.02
    assert not torch.equal(mixed["1.up.weight"], mixed["1.up.weight"].bfloat16().float())


def test_passing_the_saved_plan_back_repeats_a_run_exactly(jobs):
    first = jobs.run(jobs.scripted(layers=6), schedule="auto", clip_grad_norm=1)
    assert "fastest found" in first.record["plan"]["reason"]
    again = jobs.run(jobs.scripted(layers=6), pipeline={"plan": str(first.output / "plan.json")}, clip_grad_norm=1)
    assert_same_bits(again.weights, first.weights)
    assert (again.output / "plan.json").read_text() == (first.output / "plan.json").read_text()
