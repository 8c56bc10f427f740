"""Against transformers' own model, loss and attention mask, in one process."""

import json
import math

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.harness import assert_close, assert_same_bits
from tests.support.matrices import sampled
from tests.support.tiny_models import FAMILIES, TEXT, save_tiny_model, save_tokenizer

PLAIN_SGD = {"optimizer": "sgd", "weight_decay": 0, "shuffle": False, "packing": False, "microbatch_size": 2}


def train_whole(model, tokenizer, rate, steps, rows_each_step):
    """One line to a row, padded on the left and masked, which Stageward never does."""
    optimizer, losses = torch.optim.SGD(model.parameters(), rate), []
    rows = [torch.tensor([*tokenizer(line).input_ids, tokenizer.eos_token_id]) for line in TEXT.splitlines()]
    for step in range(steps):
        labels = pad_sequence(rows[step * rows_each_step : (step + 1) * rows_each_step], True, -100, "left")
        mask = labels >= 0
        positions = (mask.cumsum(1) - 1).clamp(0)
        labels_after_first = labels.where(positions > 0, -100)
        loss = model(
            labels.clamp(0), attention_mask=mask.long(), position_ids=positions, labels=labels_after_first
        ).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def assert_trains_like_the_whole(result, model, tokenizer, rate, steps, rows_each_step):
    assert result.record["state"] == "succeeded", result.record["reason"]
    assert result.warnings == []
    losses = train_whole(model, tokenizer, rate, steps, rows_each_step)
    assert [line["loss"] for line in result.metrics] == pytest.approx(losses, rel=1e-4)
    trained, report = AutoModelForCausalLM.from_pretrained(result.output, output_loading_info=True)
    assert not any(report.values())
    assert_close(trained.state_dict(), model.state_dict())
    assert AutoTokenizer.from_pretrained(result.output).eos_token_id == tokenizer.eos_token_id


@pytest.mark.parametrize("family", sampled(FAMILIES, every=2))
def test_each_family_trains_like_the_whole_model_from_sharded_files(jobs, tiny, tmp_path, family):
    model = save_tiny_model(family, tmp_path / "model", max_shard_size="8KB")
    assert len(list((tmp_path / "model").glob("*.safetensors"))) > 2
    layout = [("1f1b", [4, 1]), ("zbv", [1, 1, 2, 1]), ("interleaved", [2, 1, 1, 1])][FAMILIES.index(family) % 3]
    workload = tiny(learning_rate=0.1, **PLAIN_SGD)
    result = jobs.run(workload, schedule=layout[0], pipeline={"layers_per_stage": layout[1]}, clip_grad_norm=1)
    assert_trains_like_the_whole(result, model, save_tokenizer(tmp_path / "tokenizer"), 0.1, 5, 8)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("distilbert/distilgpt2", {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {}),
    ],
    ids=["distilgpt2", "smollm2"],
)
def test_real_models_by_name(jobs, tmp_path, name, config):
    (tmp_path / "text.txt").write_text(TEXT)
    args = {"text": str(tmp_path / "text.txt"), "config": config, "learning_rate": 0.01, **PLAIN_SGD}
    args["dtype"] = "float32"
    result = jobs.run({"huggingface": name, "args": args}, steps=2, microbatches=2, clip_grad_norm=1)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **config).train()
    assert_trains_like_the_whole(result, model, AutoTokenizer.from_pretrained(name), 0.01, 2, 4)


@pytest.mark.parametrize("family", sampled(["gpt2", "gemma3_text"], every=2))
def test_training_from_a_config_learns_and_starts_alike_on_any_cut(jobs, tiny, tmp_path, family):
    reference = save_tiny_model(family, tmp_path / "model").state_dict()
    (tmp_path / "model/model.safetensors").unlink()
    alone, cut = (jobs.run(tiny(from_scratch=True, learning_rate=0), ranks, steps=1).weights for ranks in (1, 3))
    assert_same_bits(cut, alone)
    for name, tensor in alone.items():
        assert_close(torch.std_mean(tensor), torch.std_mean(reference[name]), 0.03)
    schedule = {"learning_rate": 0.02, "warmup_steps": 3, "decay": "cosine"}
    options = {"eval": {"every_steps": 5}, "precision": "bf16", "recompute": True, "schedule": "zero_bubble"}
    metrics = jobs.run(tiny(from_scratch=True, **schedule), steps=20, **options).metrics
    assert metrics[19]["eval_loss"] < metrics[4]["eval_loss"] < math.log(32)
    assert all(line["tokens_per_s"] > 0 and 0 <= line["idle_share"] < 1 < line["peak_memory_mb"] for line in metrics)


@pytest.mark.full
def test_weight_decay_spares_norms_and_biases(jobs, tiny, tmp_path):
    save_tiny_model("gpt2", tmp_path / "model")
    without, decayed = (jobs.run(tiny(weight_decay=decay, learning_rate=0.01), steps=1).weights for decay in (0, 0.5))
    assert all(torch.equal(without[name], decayed[name]) == (without[name].ndim == 1) for name in without)


def test_a_model_that_the_cut_would_get_wrong_is_refused(jobs, tiny, tmp_path):
    """Bloom normalises its embeddings before the blocks, where the cut expects norms only after them."""
    save_tiny_model("bloom", tmp_path / "model")
    assert "BloomForCausalLM cannot be cut into stages" in jobs.run(tiny()).refusal


def test_bad_settings_and_data_are_named(jobs, tiny, tmp_path):
    assert "workload.huggingface: there is no folder" in jobs.run(tiny()).refusal
    save_tiny_model("llama", tmp_path / "model")
    (tmp_path / "empty.txt").write_text("\n \n")
    (tmp_path / "bad.jsonl").write_text(json.dumps({"text": "a rank"}) + "\n\n{oops\n")
    for args, cause in [
        ({"learning_rat": 1}, "workload.args: unknown key 'learning_rat'. Did you mean 'learning_rate'?"),
        ({"sequence_length": 65}, "workload.args.sequence_length: this model takes at most 64"),
        ({"text": str(tmp_path / "none.txt")}, "workload.args.text: there is no file"),
        ({"text": str(tmp_path / "empty.txt")}, "empty.txt holds no text"),
        ({"text": str(tmp_path / "bad.jsonl")}, "line 3 of"),
        ({"config": {"num_hidden_layers": 4}}, "its files hold no tensor model.layers.3."),
    ]:
        assert cause in jobs.run(tiny(**args)).refusal


@pytest.mark.parametrize("family", sampled(["llama", "qwen3", "gemma3_text"], every=3))
def test_llama_style_models_split_over_a_tensor_group(jobs, tiny, tmp_path, family):
    model = save_tiny_model(family, tmp_path / "model")
    sizes = {"tensor_parallel": {"ranks": 2}, "data_parallel": {"ranks": 2, "sharding": "allgather"}}
    result = jobs.run(tiny(learning_rate=0.1, **PLAIN_SGD), 1, microbatches=2, clip_grad_norm=1, **sizes)
    assert_trains_like_the_whole(result, model, save_tokenizer(tmp_path / "tokenizer"), 0.1, 5, 8)
    assert "num_key_value_heads of 2" in jobs.run(tiny(), 1, tensor_parallel={"ranks": 4}).refusal
