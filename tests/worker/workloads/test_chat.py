"""Which tokens of a conversation count in the loss."""

import json
from itertools import groupby

import pytest
import torch
from transformers import AutoTokenizer, ByT5Tokenizer

from stageward.errors import BadInput
from stageward_worker.workloads.huggingface.text.batches import Examples
from tests.support.tiny_models import CONVERSATIONS

TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say assistant"},
    {"role": "assistant", "content": "assistant"},
    {"role": "user", "content": "Größer?"},
    {"role": "assistant", "content": "Ja 🙂"},
]
EACH = "{% for m in messages %}"
TEMPLATES = {
    "turns in tags": (
        EACH + "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}",
        ["assistant<|im_end|>", "Ja 🙂<|im_end|>"],
    ),
    "no header for answers": (
        EACH + "{% if m.role == 'assistant' %}{{ m.content | trim }}<|im_end|>"
        "{% else %}[INST]{{ m.content }}[/INST]\n{% endif %}{% endfor %}",
        ["assistant<|im_end|>", "Ja 🙂<|im_end|>"],
    ),
    "the last answer written otherwise": (
        EACH + "<|im_start|>{{ m.role }}\n{% if loop.last %}<think></think>\n{% endif %}{{ m.content }}"
        "{{ '<|endoftext|>' if loop.last else '<|im_end|>' }}{% endfor %}",
        ["assistant<|im_end|>", "Ja 🙂<|endoftext|>"],
    ),
}


@pytest.fixture(params=["smollm2", "bytes"])
def tokenizer(request):
    if request.param == "smollm2":
        return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    return ByT5Tokenizer(extra_ids=0, additional_special_tokens=["<|im_start|>", "<|im_end|>", "<|endoftext|>"])


def counted(corpus, tokenizer):
    runs = groupby(zip(corpus.tokens.tolist(), corpus.counted.tolist(), strict=True), lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for counts, run in runs if counts]


def test_answers_and_their_end_tokens_count_under_templates_that_do_not_mark_them(load, tokenizer):
    for name, (tokenizer.chat_template, expected) in TEMPLATES.items():
        corpus = load(json.dumps({"messages": TALK}), ".jsonl", tokenizer=tokenizer)
        assert corpus.tokens.tolist() == tokenizer.apply_chat_template(TALK, return_dict=False), name
        assert counted(corpus, tokenizer) == expected, name


@pytest.mark.parametrize(
    ("data", "suffix"),
    [
        (json.dumps({"prompt": "Größer?", "completion": "Ja 🙂"}), ".jsonl"),
        (json.dumps({"prompt": TALK[:4], "completion": TALK[4:]}), ".jsonl"),
        ("Prompt;Completion\r\nGrößer?;Ja 🙂\r\n", ".csv"),
        ("messages\n" + '"' + json.dumps(TALK[3:]).replace('"', '""') + '"', ".csv"),
    ],
)
def test_of_a_prompt_and_a_completion_only_the_completion_counts(load, data, suffix):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert counted(load(data, suffix, tokenizer=tokenizer), tokenizer) == ["Ja 🙂<|im_end|>"]


@pytest.mark.parametrize("end", ["", "\n###"])
def test_an_answer_that_the_template_closes_with_no_token_gets_the_end_token(load, tokenizer, end):
    tokenizer.chat_template = EACH + "{{ m.role }}:\n{{ m.content }}" + end + "\n{% endfor %}"
    corpus = load(json.dumps({"messages": TALK}), ".jsonl", tokenizer=tokenizer)
    assert counted(corpus, tokenizer) == [f"{text}{end}{tokenizer.eos_token}" for text in ("assistant", "Ja 🙂")]


@pytest.mark.parametrize("completion", [" is Paris", "ce"])
def test_without_a_template_a_completion_follows_its_prompt_and_ends(load, tokenizer, completion):
    tokenizer.chat_template = None
    corpus = load(json.dumps({"prompt": "Fran", "completion": completion}), ".jsonl", tokenizer=tokenizer)
    assert counted(corpus, tokenizer) == [completion + tokenizer.eos_token]
    assert corpus.tokens[~corpus.counted].tolist() == tokenizer("Fran", add_special_tokens=False).input_ids


def test_conversations_need_a_template(load):
    with pytest.raises(BadInput, match="has no chat template"):
        load(json.dumps({"messages": TALK}), ".jsonl", tokenizer=ByT5Tokenizer())


def test_packing_keeps_each_conversation_whole_and_its_targets_its_own(load):
    corpus = load("\n".join(json.dumps({"messages": each}) for each in CONVERSATIONS), ".jsonl")
    apart, packed = (Examples(corpus, 32, packed=packed) for packed in (False, True))
    assert len(packed) < len(apart) / 2
    documents = []
    for row in range(len(packed)):
        (inputs, (lengths,)), targets = packed.microbatch([row])
        assert sum(lengths) == inputs.shape[1] <= 32
        documents += zip(inputs.split(lengths, 1), targets.split(lengths, 1), strict=True)
    torch.testing.assert_close(documents, [apart.microbatch([row]) for row in range(len(apart))])


def test_answers_that_are_cut_off_are_counted(load):
    rows = [("a", "op"), ("a", "op op op op"), ("a a a a a a", "op")]
    corpus = load("\n".join(json.dumps({"prompt": one, "completion": other}) for one, other in rows), ".jsonl")
    examples = Examples(corpus, 5, packed=False)
    assert (len(examples), examples.cut_off, examples.left_out) == (2, 2, 1)


def test_a_system_column_is_read_and_an_answer_without_weight_does_not_count(load):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "No", "weight": 0}]
    turns += [{"role": "user", "content": "!"}, {"role": "assistant", "content": "Yes"}]
    corpus = load(json.dumps({"system": "Be brief.", "messages": turns}), ".jsonl", tokenizer=tokenizer)
    assert tokenizer.decode(corpus.tokens.tolist()).startswith("<|im_start|>system\nBe brief.")
    assert counted(corpus, tokenizer) == ["Yes<|im_end|>"]
