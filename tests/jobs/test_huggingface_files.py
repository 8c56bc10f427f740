"""A model's folder gives what `from_pretrained` makes of it, or is refused."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.jobs.test_huggingface import PLAIN_SGD, assert_trains_like_the_whole
from tests.support.harness import assert_close
from tests.support.matrices import sampled
from tests.support.tiny_models import save_tiny_model, save_tokenizer

QUERY = "model.layers.0.self_attn.q_proj"


def edit(folder, config=(), tensors=lambda stored: {}):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | dict(config)))
    stored = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(stored | tensors(stored), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("equal", [False, True])
def test_two_stored_matrices_are_tied_only_if_they_are_equal(jobs, tiny, tmp_path, equal):
    save_tiny_model("llama", folder := tmp_path / "model")
    head = "model.embed_tokens.weight" if equal else "lm_head.weight"
    edit(folder, {"tie_word_embeddings": True}, lambda stored: {"lm_head.weight": stored[head].clone()})
    model = AutoModelForCausalLM.from_pretrained(folder).train()
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == equal
    result = jobs.run(tiny(learning_rate=0.1, **PLAIN_SGD), clip_grad_norm=1)
    assert_trains_like_the_whole(result, model, save_tokenizer(tmp_path / "tokenizer"), 0.1, 5, 8)


@pytest.mark.parametrize(
    ("config", "tensors", "check", "cause"),
    sampled(
        [
            ({"quantization_config": {"quant_method": "fp8"}}, {}, "weights", "is quantised"),
            (
                {},
                {f"{QUERY}.weight": torch.ones(16, 16, dtype=torch.float8_e4m3fn)},
                "weights",
                "as torch.float8_e4m3fn",
            ),
            ({}, {f"{QUERY}.weight": torch.ones(16, 16, dtype=torch.int8)}, "weights", "quantised, as torch.int8"),
            ({}, {f"{QUERY}.weight_scale": torch.ones(1)}, "weights", f"holds {QUERY}.weight_scale"),
            ({}, {f"{QUERY}.bias": torch.ones(16)}, "weights", f"holds {QUERY}.bias"),
            ({}, {f"{QUERY}.lora_A.weight": torch.ones(2, 16)}, "weights", f"holds {QUERY}.lora_A.weight"),
            (
                {"architectures": ["LlamaForSequenceClassification"]},
                {},
                "architecture",
                "is LlamaForSequenceClassification",
            ),
            ({"architectures": ["LlamaForTokenClassification"]}, {}, "architecture", "is LlamaForTokenClassification"),
        ],
        every=3,
        spread=True,
    ),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_folder_that_would_be_misread_is_refused_unless_that_is_waived(
    jobs, tiny, tmp_path, config, tensors, check, cause
):
    save_tiny_model("llama", tmp_path / "model")
    edit(tmp_path / "model", config, lambda _: tensors)
    assert cause in jobs.run(tiny()).refusal
    assert len(jobs.run(tiny(), steps=1, waive=[check]).metrics) == 1


def test_an_adapter_beside_the_weights_is_not_left_out(jobs, tiny, tmp_path):
    save_tiny_model("llama", tmp_path / "model")
    (tmp_path / "model/adapter_config.json").write_text("{}")
    assert "has an adapter" in jobs.run(tiny()).refusal


def test_other_unused_tensors_are_named_in_a_warning_but_old_constants_are_not(jobs, tiny, tmp_path):
    save_tiny_model("llama", tmp_path / "model")
    extras = "v_head.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"
    edit(tmp_path / "model", tensors=lambda _: {name: torch.ones(2) for name in extras})
    (warning,) = jobs.run(tiny(), steps=1).warnings
    assert warning.endswith("holds tensors that LlamaForCausalLM does not use: v_head.weight.")


@pytest.mark.parametrize(
    "options",
    [pytest.param({}, marks=pytest.mark.full), {"eval": {"microbatches": 1}}],
    ids=["plain", "with examples held out"],
)
def test_resumes_with_other_replicas_read_each_example_once_in_the_same_order(jobs, tiny, tmp_path, options):
    """One replica with four micro-batches reads what two with two do. So these jobs differ only in their replicas."""
    save_tiny_model("llama", tmp_path / "model")
    workload, output, weights = tiny(optimizer="sgd", learning_rate=0.1, packing=False), {}, []
    for way, layouts in enumerate([[(1, 2), (1, 4), (1, 1)], [(1, 2), (2, 2), (1, 1)]]):
        for step, (replicas, microbatches) in enumerate(layouts, start=1):
            sizes = {"steps": step, "microbatches": microbatches, "data_parallel": {"ranks": replicas}}
            result = jobs.run(workload, 1, resume=output.get(way), **sizes, **options)
            output[way] = str(result.output)
        weights.append(result.weights)
    assert_close(*weights)
    one_by_one = jobs.run(workload, 1, steps=7, microbatches=1, **options)
    assert result.metrics[0]["tokens"] == one_by_one.metrics[6]["tokens"]
    manifest = json.loads((result.output / "checkpoints/step-00000003/stageward.json").read_text())
    assert manifest["data"]["read"] == 7
