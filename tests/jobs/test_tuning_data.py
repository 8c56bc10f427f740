"""A fine-tune trains on what was meant, from what was meant, or is refused."""

import json
import zlib

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from stageward_worker.offline.export import export_checkpoint
from tests.jobs.test_fine_tuning import assert_tuned_alike
from tests.support.harness import assert_close, assert_same_bits
from tests.support.tiny_models import CONVERSATIONS, save_tiny_model

ONE_EPOCH = {"steps": None, "epochs": 1}


def write_long_talks(folder, words):
    rows = [{"prompt": "the plan", "completion": "op " * count} for count in words]
    (folder / "chat.jsonl").write_text("\n".join(map(json.dumps, rows)))


def test_the_length_fits_the_conversations_or_the_job_is_refused(jobs, chat, tmp_path):
    save_tiny_model("llama", tmp_path / "model", config={"max_position_embeddings": 400})
    write_long_talks(tmp_path, [300, 200, 10])
    whole = jobs.run(chat(sequence_length=None), **ONE_EPOCH)
    assert (sum(line["tokens"] for line in whole.metrics), whole.warnings) == (513, [])
    assert "513 of their 528 tokens count" in str(jobs.client.logs(whole.record["id"]))
    assert "2 of 3 conversations have an answer that is cut off" in jobs.run(chat(sequence_length=128)).refusal
    cut = jobs.run(chat(sequence_length=250), steps=1, microbatches=1)
    assert "1 of 3 conversations have an answer that is cut off" in cut.warnings[0]
    write_long_talks(tmp_path, [500, 10])
    assert "longer than the 400 tokens" in jobs.run(chat(sequence_length=None)).refusal


@pytest.mark.full
def test_a_checkpoint_that_does_not_note_its_length_goes_on_with_the_usual_one(jobs, chat, tmp_path):
    save_tiny_model("llama", tmp_path / "model", config={"max_position_embeddings": 400})
    write_long_talks(tmp_path, [300] * 3 + [100] * 13)
    first = jobs.run(chat(sequence_length=128), steps=1)
    manifest = json.loads((path := first.output / "checkpoints/step-00000001/stageward.json").read_text())
    older = {key: manifest[key] for key in ("version", "step", "files")}
    older["data"] = {key: manifest["data"][key] for key in ("step", "read", "examples", "in_epoch")}
    path.write_text(json.dumps(older | {"checksum": zlib.crc32(json.dumps(older).encode())}))
    resumed = jobs.resume(first.output, 1, chat(sequence_length=None), steps=3)
    assert_same_bits(resumed.weights, jobs.run(chat(sequence_length=128), steps=3).weights)


def test_a_resume_on_other_data_or_with_new_examples_held_out_is_refused(jobs, chat, tmp_path):
    save_tiny_model("llama", tmp_path / "model")
    resume = {"resume": str(jobs.run(chat(), steps=1).output)}
    assert "'eval' would hold out data" in jobs.run(chat(), eval={"microbatches": 1}, **resume).refusal
    lines = (tmp_path / "chat.jsonl").read_text().splitlines()
    (tmp_path / "chat.jsonl").write_text("\n".join([*lines[:-2], lines[-1], lines[-2]]))
    refusal = jobs.run(chat(learning_rate=1), steps=1, **resume).refusal
    assert "gives other tokens" in refusal
    assert "workload.args.learning_rate" in refusal


def test_a_row_that_is_held_out_and_trained_on_too_is_refused(jobs, chat, tmp_path):
    save_tiny_model("llama", tmp_path / "model")
    write_long_talks(tmp_path, range(1, 9))
    rows = [{"prompt": prompt, "completion": "op " * 3} for prompt in ("the rank", "the plan")]
    (tmp_path / "held.jsonl").write_text("\n".join(map(json.dumps, rows)))
    work, options = chat(eval_text=str(tmp_path / "held.jsonl")), {"steps": 1, "eval": {"microbatches": 1}}
    assert "1 of its rows, first row 2, are under text too" in jobs.run(work, **options).refusal
    assert jobs.run(work, waive=["overlap"], **options).record["state"] == "succeeded"


@pytest.mark.parametrize("saved_by", ["peft", pytest.param("a job", marks=pytest.mark.full)])
def test_an_adapter_is_tuned_further(jobs, chat, tmp_path, saved_by):
    save_tiny_model("llama", tmp_path / "model")
    first = tmp_path / "first"
    if saved_by == "peft":
        options = {"r": 2, "lora_alpha": 5, "use_rslora": True, "init_lora_weights": False}
        config = peft.LoraConfig(target_modules=r".*\.1\..*(q|up)_proj", **options)
        peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), config).save_pretrained(first)
    else:
        jobs.run(chat(lora={"rank": 2}), output=str(first))
    second = jobs.run(chat(lora={"start_from": str(first)}))
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert_tuned_alike(second, model := peft.PeftModel.from_pretrained(base, first, is_trainable=True))
    saved = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), second.output)
    assert_close(peft.get_peft_model_state_dict(saved), peft.get_peft_model_state_dict(model))
    export_checkpoint(second.output, tmp_path / "merged", merge=True)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_close(merged.state_dict(), model.merge_and_unload().state_dict())
    assert "lora.rank" in jobs.run(chat(lora={"start_from": str(first), "rank": 4})).refusal


@pytest.mark.parametrize("family", ["llama", pytest.param("gpt2", marks=pytest.mark.full)])
def test_added_tokens_get_embeddings_and_weights_may_be_in_torchs_format(jobs, chat, tmp_path, family):
    """The tokenizer's marks of the roles lie beyond this model's vocabulary."""
    model = save_tiny_model(family, tmp_path / "model", config={"vocab_size": 14})
    (tmp_path / "model/model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "model/pytorch_model.bin")
    result = jobs.run(chat(), steps=1, microbatches=1)
    model.resize_token_embeddings(len(AutoTokenizer.from_pretrained(result.output)), mean_resizing=False)
    for words in (model.get_input_embeddings(), model.get_output_embeddings()):
        words.weight.data[14:] = words.weight.data[:14].mean(0)
    assert_tuned_alike(result, model, [[CONVERSATIONS[:2]]])
    assert_close(AutoModelForCausalLM.from_pretrained(result.output).state_dict(), model.state_dict())
    export_checkpoint(result.output, tmp_path / "exported", merge=False)
    assert_same_bits(load_file(tmp_path / "exported/model.safetensors"), result.weights)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "exported").config.vocab_size == 17
    assert "an adapter trains no embeddings" in jobs.run(chat(lora={})).refusal
