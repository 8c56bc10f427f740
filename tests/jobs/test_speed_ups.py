"""Gradients that are added in place, a loss in chunks, shared all-reduces and compiled layers change no result."""

import json

import pytest

from tests.support import large_models
from tests.support.harness import assert_close, assert_same_bits, model
from tests.support.matrices import sampled
from tests.support.reference import train_in_one_process
from tests.support.tiny_models import CONVERSATIONS, save_tiny_model


def large(name="Wide", **args):
    return {"python": f"{large_models.__file__}:{name}", "args": args}


def reference(workload):
    return dict(train_in_one_process(workload, module=large_models)[0])


LAYOUTS = {
    "zbv": {"schedule": "zbv"},
    "replicas": {"schedule": "zero_bubble", "microbatches": 2, "data_parallel": {"ranks": 2, "bucket_mb": 1}},
    "tensor": {"schedule": "zero_bubble", "tensor_parallel": {"ranks": 2, "backward_stream": "side"}},
    "recompute": {"schedule": "gpipe", "recompute": True, "eval": {"every_steps": 2}},
}


@pytest.mark.parametrize(
    ("layout", "chunk"),
    sampled([(layout, chunk) for layout in LAYOUTS for chunk in (4, None)], every=2, spread=True),
)
def test_each_layout_gives_the_reference(jobs, layout, chunk):
    result = jobs.run(large(loss_chunk_tokens=chunk), **LAYOUTS[layout])
    assert_close(result.weights, reference(large()))
    assert (result.incidents, result.warnings) == ([], [])


@pytest.mark.parametrize("tensor_ranks", [1, 2])
def test_under_bf16_gradients_that_are_added_in_place_move_the_weights_as_autocasts_do(jobs, tensor_ranks):
    split = {"ranks": tensor_ranks}
    result = jobs.run(large(), steps=2, schedule="zero_bubble", precision="bf16", tensor_parallel=split)
    start = dict(train_in_one_process(large(), module=large_models, steps=0)[0])
    expected = dict(train_in_one_process(large(), module=large_models, steps=2)[0])
    for name, weight in result.weights.items():
        assert (weight - expected[name]).norm() <= 0.05 * (expected[name] - start[name]).norm(), name
    assert (result.incidents, result.warnings) == ([], [])


def test_a_reroute_and_a_killed_rank_change_no_bit(jobs):
    options = {"schedule": "zero_bubble", "pipeline": {"layers_per_stage": [2, 2]}}
    disturbed = jobs.run_through_a_kill(large(loss_chunk_tokens=4), **options)
    assert_same_bits(disturbed.weights, jobs.run(large(loss_chunk_tokens=4), **options).weights)


@pytest.mark.parametrize("flaw", sampled(["node hook", "side channel", "shifted"], every=2))
def test_a_layer_that_would_give_another_result_runs_the_plain_way(jobs, flaw):
    workload = large(loss_chunk_tokens=4, flaw=flaw)
    result = jobs.run(workload, 1)
    assert_close(result.weights, reference(workload))
    assert any("despite loss_chunk_tokens" in warning for warning in result.warnings) == (flaw != "node hook")


@pytest.mark.parametrize("flaw", sampled(["metric", "shifted"], every=2))
def test_a_count_that_depends_on_the_chunks_rules_them_out_even_under_bf16(jobs, flaw):
    result = jobs.run(large(loss_chunk_tokens=4, flaw=flaw), 1, steps=1, precision="bf16")
    assert any("despite loss_chunk_tokens" in warning for warning in result.warnings)


@pytest.mark.full
def test_a_chunk_that_is_no_number_is_refused(jobs):
    assert "loss_chunk_tokens should be a number" in jobs.run(large(loss_chunk_tokens="many"), 1).refusal


@pytest.mark.parametrize("family", sampled(["mixtral", "gemma2", "gpt2"], every=3))
def test_a_language_model_trains_the_same_in_chunks(jobs, chat, tmp_path, family):
    save_tiny_model(family, tmp_path / "model")
    whole, chunked = (jobs.run(chat(loss_chunk_tokens=tokens)) for tokens in (0, 5))
    assert chunked.warnings == whole.warnings
    assert_close(chunked.weights, whole.weights)
    assert [line["loss"] for line in chunked.metrics] == pytest.approx([line["loss"] for line in whole.metrics], 1e-5)


def test_a_llama_block_has_two_all_reduces_in_its_backward(jobs, tiny, tmp_path):
    save_tiny_model("llama", tmp_path / "model", config={"num_hidden_layers": 1})
    result = jobs.run(tiny(), 1, steps=1, microbatches=1, tensor_parallel={"ranks": 2}, trace={"steps": [1]})
    events = json.loads((result.output / "trace-step-1.json").read_text())["traceEvents"]
    assert sum("backward all-reduce" in event["name"] for event in events) == 2 * 2  # On each of the two ranks.


@pytest.mark.full
def test_compiling_in_a_later_step_is_not_taken_for_a_hang(jobs):
    result = jobs.run(large("SlowToCompile", seconds=4), timeouts={"compute_s": 2})
    assert result.incidents == []
    assert_close(result.weights, reference(large("SlowToCompile")))


@pytest.mark.full
def test_compiled_layers_give_the_reference_and_a_replaced_rank_compiles_nothing_anew(jobs, tmp_path):
    cache, workload = tmp_path / "cache", model("Language", layers=3)
    options = {"compile": True, "schedule": "zero_bubble", "env": {"TORCHINDUCTOR_CACHE_DIR": str(cache)}}
    options["pipeline"] = {"layers_per_stage": [2, 1]}
    result = jobs.run(workload, **options)
    assert_close(result.weights, dict(train_in_one_process(workload)[0]))
    kernels = sorted(cache.rglob("*.so"))
    assert_same_bits(jobs.run_through_a_kill(workload, **options).weights, result.weights)
    assert sorted(cache.rglob("*.so")) == kernels != []


@pytest.mark.full
def test_a_compiled_language_model_trains_like_a_plain_one_and_survives_a_kill(jobs, chat, tmp_path):
    save_tiny_model("llama", tmp_path / "model", config={"num_hidden_layers": 1})
    workload = chat(packing=True, microbatch_size=1, sequence_length=16)
    # Rows of 7, 9 and 8 tokens. They pack into one shape in three ways, and each further shape would take a minute.
    rows = [CONVERSATIONS[number] for number in (0, 1, 1, 0, 2, 2) * 3]
    (tmp_path / "chat.jsonl").write_text("\n".join(json.dumps({"messages": turns}) for turns in rows))
    options = {"steps": 4, "microbatches": 2, "pipeline": {"layers_per_stage": [2, 1]}}
    compiled = jobs.run(workload, compile=True, **options)
    assert_close(compiled.weights, jobs.run(workload, **options).weights)
    assert_same_bits(jobs.run_through_a_kill(workload, compile=True, **options).weights, compiled.weights)


@pytest.mark.full
@pytest.mark.parametrize("layout", ["replicas", "recompute"])
def test_compiled_layers_with_large_weights_give_the_reference_and_survive_a_kill(jobs, layout):
    options = LAYOUTS[layout] | {"compile": True, "pipeline": {"layers_per_stage": [2, 2]}}
    result = jobs.run(large(), **options)
    assert_close(result.weights, reference(large()))
    assert (result.incidents, result.warnings) == ([], [])
    assert_same_bits(jobs.run_through_a_kill(large(), **options).weights, result.weights)
