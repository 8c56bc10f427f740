"""Conversations, adapters and mixtures of experts, against a plain loop."""

import json

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from stageward.errors import BadInput
from stageward_worker.offline.export import export_checkpoint
from tests.support.harness import assert_close, assert_same_bits
from tests.support.matrices import sampled
from tests.support.plain_tuning import tune
from tests.support.tiny_models import CONVERSATIONS, MIXTURES, TEXT, save_tiny_model

IN_PAIRS = [CONVERSATIONS[at : at + 2] for at in range(0, 40, 2)]
FIVE_STEPS = [IN_PAIRS[at : at + 4] for at in range(0, 20, 4)]
REPLICAS = {"microbatches": 2, "data_parallel": {"ranks": 2}}
LORA = {"rank": 4, "alpha": 8}


def assert_tuned_alike(result, model, steps=FIVE_STEPS, tolerance=1e-4):
    assert result.record["state"] == "succeeded", result.record["reason"]
    losses = tune(model.train(), AutoTokenizer.from_pretrained(result.output), steps, 0.1)
    assert [line["loss"] for line in result.metrics] == pytest.approx(losses, rel=tolerance)


def with_first_adapter(folder, result, dtype=torch.float32):
    """The job's own start: its A matrices, which one step does not move while the B matrices are still zero."""
    export_checkpoint(result.output / "checkpoints/step-00000001", folder / "first", merge=False)
    base = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=dtype)
    model = PeftModel.from_pretrained(base, folder / "first", is_trainable=True)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.zeros_(parameter)
    return model


EVERY_STEP = {"checkpoint": {"every_steps": 1, "keep": 5}}


@pytest.mark.parametrize("family", sampled(MIXTURES, 3))
def test_a_mixture_of_experts_with_its_routers_loss(jobs, chat, tmp_path, family):
    model = save_tiny_model(family, tmp_path / "model")
    result = jobs.run_through_a_kill(chat(), **REPLICAS)
    assert_tuned_alike(result, model)
    assert all(0 < line["router_loss"] < line["loss"] for line in result.metrics)
    assert result.weights.keys() == load_file(tmp_path / "model/model.safetensors").keys()
    assert_close(AutoModelForCausalLM.from_pretrained(result.output).state_dict(), model.state_dict())


@pytest.mark.parametrize("family", sampled(["mistral", "gpt2", "gemma3_text", "qwen3_moe", "gpt_oss"], 5))
def test_packed_conversations_train_as_they_do_apart(jobs, chat, tmp_path, family):
    no_router_loss = {"output_router_logits": False} if family in MIXTURES else {}
    model = save_tiny_model(family, tmp_path / "model", config=no_router_loss)
    result = jobs.run(chat(packing=True, microbatch_size=3), steps=None, epochs=1, microbatches=8)
    assert_tuned_alike(result, model, [[CONVERSATIONS]])
    assert_close(AutoModelForCausalLM.from_pretrained(result.output).state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3", REPLICAS),
        pytest.param("gpt2", {"schedule": "zbv", "recompute": True}, marks=pytest.mark.full),
        pytest.param("llama", {"tensor_parallel": {"ranks": 2}}, marks=pytest.mark.full),
        pytest.param("mixtral", {"schedule": "zero_bubble"}, marks=pytest.mark.full),
        pytest.param(
            "gpt_oss", {**REPLICAS, "data_parallel": {"ranks": 2, "sharding": "allgather"}}, marks=pytest.mark.full
        ),
    ],
)
def test_an_adapter_trains_is_saved_alone_and_merges(jobs, chat, tmp_path, family, layout):
    save_tiny_model(family, tmp_path / "model")
    result = jobs.run_through_a_kill(chat(lora=LORA), tensorboard=True, **EVERY_STEP, **layout)
    assert_tuned_alike(result, model := with_first_adapter(tmp_path, result))
    saved = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), result.output)
    assert_close(get_peft_model_state_dict(saved), get_peft_model_state_dict(model))
    assert not (result.output / "model.safetensors").exists()
    stored = torch.distributed.checkpoint.FileSystemReader(result.output / "checkpoints/step-00000005").read_metadata()
    assert [name for name in stored.state_dict_metadata if ".weight" in name and ".lora_" not in name] == []

    export_checkpoint(result.output, tmp_path / "merged", merge=True)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_close(merged.state_dict(), model.merge_and_unload().state_dict())

    events = EventAccumulator(str(result.output / "tensorboard")).Reload()
    for key in ("loss", "learning_rate", "tokens_per_s"):
        expected = [(line["step"], pytest.approx(line[key], rel=1e-6)) for line in result.metrics]
        assert [(event.step, event.value) for event in events.Scalars(key)] == expected


@pytest.mark.full
def test_frozen_weights_in_bf16(jobs, chat, tmp_path):
    save_tiny_model("llama", tmp_path / "model")
    result = jobs.run(chat(lora=LORA | {"targets": ["q_proj", "v_proj"]}, dtype="bfloat16"), **EVERY_STEP)
    assert_tuned_alike(result, model := with_first_adapter(tmp_path, result, torch.bfloat16), tolerance=2e-3)
    adapter = load_file(result.output / "adapter_model.safetensors")
    assert {name.split(".")[-3] for name in adapter} == {"q_proj", "v_proj"}
    assert_close(adapter, get_peft_model_state_dict(model), 2e-3)


@pytest.mark.full
def test_an_adapter_resumes_only_on_its_own_base(jobs, chat, tmp_path):
    save_tiny_model("llama", tmp_path / "model")
    workload = chat(lora=LORA | {"dropout": 0.1}, optimizer="adamw", learning_rate=0.01)
    whole, half = (jobs.run(workload, 2, steps=steps) for steps in (4, 2))
    resumed = jobs.resume(half.output, 2, workload, 3, steps=4)
    assert_same_bits(*(load_file(each.output / "adapter_model.safetensors") for each in (resumed, whole)))
    save_tiny_model("llama", tmp_path / "model", config={"initializer_range": 0.2})
    assert "other frozen weights" in jobs.run(workload, resume=str(half.output)).refusal
    with pytest.raises(BadInput, match="other frozen weights"):
        export_checkpoint(half.output, tmp_path / "merged", merge=True)
    assert not (tmp_path / "merged").exists()


def test_a_bf16_model_is_trained_in_float32_and_saved_and_exported_as_bf16(jobs, chat, tmp_path):
    model = save_tiny_model("qwen3", tmp_path / "model", torch.bfloat16).float()
    result = jobs.run(chat(), steps=1, microbatches=1)
    assert_tuned_alike(result, model, [[CONVERSATIONS[:2]]], 1e-3)
    assert {tensor.dtype for tensor in result.weights.values()} == {torch.bfloat16}
    assert AutoModelForCausalLM.from_pretrained(result.output).dtype == torch.bfloat16
    export_checkpoint(result.output, tmp_path / "exported", merge=False)
    assert_same_bits(load_file(tmp_path / "exported/model.safetensors"), result.weights)


@pytest.mark.full
def test_experts_in_mxfp4_are_read_as_from_pretrained_reads_them(jobs, chat, tmp_path):
    folder, sizes = tmp_path / "model", {"hidden_size": 32, "intermediate_size": 32}
    save_tiny_model("gpt_oss", folder, config=sizes)
    stored = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, _, rows = stored.pop(name).shape
        stored[f"{name}_blocks"] = torch.randint(256, (experts, rows, 1, 16), dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.randint(120, 123, (experts, rows, 1), dtype=torch.uint8)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    assert_tuned_alike(jobs.run(chat()), AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).float())


@pytest.mark.full
def test_tokenising_may_outlast_the_time_to_start_and_leaves_only_its_cache(jobs, tiny, tmp_path):
    save_tiny_model("llama", tmp_path / "model")
    (tmp_path / "text.txt").write_text((TEXT + "\n") * 50_000)
    options = {"timeouts": {"startup_s": 20}, "env": {"XDG_CACHE_HOME": str(tmp_path / "cache")}}
    id = jobs.submit(tiny(packing=False), steps=1, **options)
    jobs.until(id, lambda record: 0 < (record["tokenised"] or 0) < 1)
    result = jobs.finish(id)
    assert (result.record["state"], result.incidents, result.record["tokenised"]) == ("succeeded", [], None)
    assert [path.suffix for path in sorted((tmp_path / "cache/stageward/tokens").iterdir())] in ([""], ["", ".lock"])
