"""Which tokens count in the loss, beside TRL's `SFTTrainer` on the same rows under real chat templates.

pip install -e ".[benchmarks]" && python -m benchmarks.counted_tokens

TRL ships each family's template, and a copy in which the answers are marked. Stageward gets the first, and TRL the
second. Both use SmolLM2's tokenizer, with the family's special tokens added.
"""

import json
import re
import sys
import tempfile
from importlib.resources import files
from itertools import compress
from pathlib import Path

from datasets import Dataset, disable_progress_bars
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from trl import SFTConfig, SFTTrainer

from benchmarks.harness import ROOT
from stageward.errors import BadInput
from stageward_worker.workloads.huggingface.text.documents import Reading
from stageward_worker.workloads.huggingface.text.tokens import load_corpus

END_TOKENS = {
    "smollm2": "<|im_end|>",
    "qwen2_5": "<|im_end|>",
    "qwen3_instruct_2507": "<|im_end|>",
    "llama3_1": "<|eot_id|>",
    "gemma3": "<end_of_turn>",
    "phi4": "<|im_end|>",
    "mistral_nemo": "</s>",
}
TALKS = [json.loads(line)["messages"] for line in (ROOT / "examples/chat.jsonl").read_text().splitlines()]
TOOL = {"name": "look_up", "description": "Finds a word.", "parameters": {"type": "object", "properties": {}}}


def with_a_call(talk, arguments):
    call = {"id": "call00001", "type": "function", "function": {"name": "look_up", "arguments": arguments}}
    result = {"role": "tool", "content": "Found.", "tool_call_id": "call00001"}
    turns = [talk[0], {"role": "assistant", "content": "", "tool_calls": [call]}, result, talk[1]]
    return {"messages": turns, "tools": json.dumps([{"type": "function", "function": TOOL}])}


def rows_of(kind, *, for_trl):
    """Stageward gets a tool's arguments as OpenAI writes them, and TRL gets the object that it needs."""
    if kind == "one answer":
        return [{"messages": talk} for talk in TALKS]
    if kind == "three answers":
        return [{"messages": TALKS[at] + TALKS[at + 1] + TALKS[at + 2]} for at in range(0, 39, 3)]
    arguments = {"word": "rank"}
    return [with_a_call(talk, arguments if for_trl else json.dumps(arguments)) for talk in TALKS[:10]]


def tokenizer_with(template, end_token):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template = files("trl").joinpath(f"chat_templates/{template}.jinja").read_text()
    marks = re.findall(r"<\|\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]", tokenizer.chat_template)
    tokenizer.add_tokens(sorted({*marks, end_token}), special_tokens=True)
    tokenizer.eos_token = end_token
    return tokenizer


def ours(rows, tokenizer, folder):
    (file := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    corpus = load_corpus([file], Reading("text", by_line=True), tokenizer)
    return tokenizer.convert_ids_to_tokens(corpus.tokens[corpus.counted].tolist())


def trls(rows, tokenizer, folder):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    config = SFTConfig(str(folder), assistant_only_loss=True, use_cpu=True, bf16=False, report_to="none")
    dataset = Dataset.from_list(rows, on_mixed_types="use_json")
    trainer = SFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer)
    batches = (trainer.data_collator([row]) for row in trainer.train_dataset)
    labels = [label for batch in batches for label in batch["labels"][0].tolist()]
    return tokenizer.convert_ids_to_tokens([label for label in labels if label != -100])


def without_trailing_newlines(tokens, end_token):
    """Under some templates, TRL counts the line break after an end token. No model writes that, as it has stopped."""
    return list(compress(tokens, [pair != (end_token, "Ċ") for pair in zip(["", *tokens], tokens, strict=False)]))


def compare(family, kind, folder):
    end_token = END_TOKENS[family]
    try:
        own = ours(rows_of(kind, for_trl=False), tokenizer_with(family, end_token), folder)
    except BadInput as refusal:
        return True, f"refused: {str(refusal).partition('.jsonl ')[2][:100]}"
    theirs = trls(rows_of(kind, for_trl=True), tokenizer_with(f"{family}_training", end_token), folder)
    is_same = own == without_trailing_newlines(theirs, end_token)
    return is_same, f"{len(own):5} against {len(theirs):5}, {'the same' if is_same else 'DIFFERENT'}"


if __name__ == "__main__":
    disable_progress_bars()
    verdicts = []
    for family in END_TOKENS:
        for kind in ("one answer", "three answers", "a tool call"):
            with tempfile.TemporaryDirectory() as scratch:
                is_same, text = compare(family, kind, Path(scratch))
            verdicts.append(is_same)
            print(f"{family:20} {kind:14} {text}", flush=True)
    sys.exit(not all(verdicts))
