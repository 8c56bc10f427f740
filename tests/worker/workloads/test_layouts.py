"""Every column and turn of a row is trained on as meant, or the row is refused."""

import json

import pytest
from transformers import ByT5Tokenizer

from stageward.errors import BadInput
from stageward_worker.workloads.huggingface.hub import Hub
from stageward_worker.workloads.huggingface.text.chat import ChatTemplate, prints_the_day
from stageward_worker.workloads.start import Start
from tests.worker.workloads.test_chat import counted
from tests.worker.workloads.test_data_formats import parquet

USER, ANSWER = {"role": "user", "content": "Add\n\n1 2"}, {"role": "assistant", "content": "3"}
PAIR = {"prompt": USER["content"], "completion": "3"}
TURNS = "{% for m in messages %}<{{ m.role }}>BODY<end>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
CALLS = "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}(ARGUMENTS){% endfor %}"


def tokenizer_with(body="{{ m.content }}"):
    tokenizer = ByT5Tokenizer(extra_ids=0, additional_special_tokens=["<end>"])
    tokenizer.chat_template = TURNS.replace("BODY", body)
    return tokenizer


@pytest.fixture
def read(load):
    def read(*rows, body="{{ m.content }}", **columns):
        return load("\n".join(map(json.dumps, rows)), ".jsonl", tokenizer=tokenizer_with(body), **columns)

    return read


def calling(*arguments):
    calls = [{"id": "c", "type": "function", "function": {"name": "add", "arguments": each}} for each in arguments]
    return {"role": "assistant", "content": None, "tool_calls": calls}


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"instruction": "Add", "input": "1 2", "output": "3"}, {}),
        ({"Instruction": "Add\n\n1 2", "Input": "", "Output": 3}, {}),
        ({"instruction": "Add", "context": "1 2", "response": "3", "category": "sums"}, {}),
        ({"conversations": [{"from": "human", "value": "Add\n\n1 2"}, {"from": "gpt", "value": "3"}]}, {}),
        ({"messages": [USER, ANSWER | {"role": "Model"}], "prompt": USER["content"]}, {}),
        ({"Task": "Add", "Terms": "1 2", "Sum": "3"}, {"prompt": ["task", "Terms"], "completion": "Sum"}),
        ({"talk": [USER, ANSWER], "text": "other"}, {"messages": "talk"}),
        ({"prompt": json.dumps([USER]), "completion": json.dumps([ANSWER])}, {}),
        ({"instruction": "Add\n\n1 2", "input": float("nan"), "output": "3", "prompt_id": "a", "n_choices": 2}, {}),
        (PAIR | {"context": "other", "weight": 1}, {"ignore": "context"}),
        ({"instruction": "Add", "input": "1 2", "output": "3", "text": "Add 1 2: 3"}, {"prompt": "instruction"}),
    ],
)
def test_other_layouts_give_the_tokens_of_messages(read, row, columns):
    assert read(row, **columns).digest == read({"messages": [USER, ANSWER]}).digest


@pytest.mark.parametrize(
    ("row", "columns", "cause"),
    [
        ({"text": "Add 1 2: 3", "messages": [USER, ANSWER]}, {}, "both 'text' and a conversation"),
        ({"text": "3", "prompt": "Add"}, {}, "under 'prompt'"),
        ({"prompt": "Add", "chosen": "3", "rejected": "4"}, {}, "preference data"),
        ({"prompt": "Add", "chosen": "3", "rejected": "4"}, {"text": "chosen"}, "preference data"),
        ({"chosen": [USER, ANSWER], "rejected": [USER, ANSWER]}, {"messages": "chosen"}, "preference data"),
        (PAIR | {"label": False}, {}, "preference data"),
        (PAIR | {"label": 0}, {}, "preference data"),
        ({"messages": [USER, ANSWER], "kto_tag": False}, {}, "preference data"),
        ({"prompt": str([USER]), "completion": str([ANSWER])}, {}, "write the list as JSON"),
        (PAIR | {"Extra Instructions": "Be brief."}, {}, "under 'extra_instructions'"),
        (PAIR | {"choices": ["3", "4"]}, {}, "under 'choices'"),
        ({"text": "Add 1 2", "answer": "3"}, {}, "under 'answer'"),
        ({"text": "3", "role": "assistant"}, {}, "under 'role'"),
        (PAIR | {"split": "ood"}, {}, "the split 'ood'"),
        (PAIR | {"completion": "3<end>"}, {}, "ends in '<end>'"),
        ({"messages": [USER, ANSWER | {"train_on_turn": False}]}, {}, "the key 'train_on_turn'"),
        ({"messages": [USER, ANSWER | {"channel": "analysis"}]}, {}, "goes to 'analysis'"),
        ({"messages": [USER, ANSWER | {"weight": 0}]}, {}, "weight 0 on all"),
        (PAIR, {"text": "completion"}, "under 'prompt'"),
        (PAIR | {"context": "other"}, {}, "under 'context'"),
        (PAIR | {"history": [["a", "b"]]}, {}, "under 'history'"),
        (PAIR | {"weight": 0}, {}, "weigh the same"),
        (PAIR | {"images": ["a.png"]}, {}, "no image"),
        (PAIR, {"prompt": "question", "completion": "completion"}, "no column 'question'"),
        (PAIR | {"ruel": "Be brief."}, {"system": "rule"}, "no row has the column 'rule'"),
        (PAIR | {"completion": ""}, {}, "nothing under 'completion'"),
        ({"messages": [USER | {"content": [{"type": "image"}]}, ANSWER]}, {}, "no image"),
        ({"messages": [USER, ANSWER, USER, ANSWER | {"role": "tutor"}]}, {}, "the role 'tutor'"),
        ({"messages": [USER, ANSWER | {"weight": 0.5}]}, {}, "the weight 0.5"),
        ({"messages": [USER, ANSWER | {"train": False}]}, {}, "the key 'train'"),
        ({"messages": [USER, ANSWER | {"content": " "}]}, {}, "empty answer"),
        ({"system": "Be brief.", "messages": [{"role": "system", "content": "No."}, USER, ANSWER]}, {}, "'system'"),
        ({"messages": [USER, calling("{")]}, {}, "the arguments '{'"),
    ],
)
def test_what_would_change_a_rows_meaning_is_refused(read, row, columns, cause):
    with pytest.raises(BadInput, match=cause):
        read(row, **columns)


@pytest.mark.parametrize(
    ("row", "body", "dropped"),
    [
        ({"messages": [USER, calling({})]}, "{{ m.content }}", "the tool_calls"),
        ({"messages": [USER, calling({"a": 1})]}, CALLS.replace("ARGUMENTS", ""), "the arguments"),
        (
            {"messages": [USER, calling({}, {})]},
            CALLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]"),
            "tool_calls",
        ),
        ({"messages": [USER, ANSWER | {"reasoning_content": "Hm."}]}, "{{ m.content }}", "the reasoning_content"),
        ({"messages": [USER, ANSWER], "tools": [{"name": "add"}]}, "{{ m.content }}", "its tools"),
        (PAIR | {"system": "Be brief."}, "{{ m.content if m.role != 'system' }}", "the role 'system'"),
        (PAIR | {"chat_template_kwargs": {"rules": "Be brief."}}, "{{ m.content }}", "without 'rules'"),
        (PAIR | {"completion": "<t>Hm.</t>3"}, "{{ m.content.split('</t>')[-1] }}", "only a part"),
    ],
)
def test_what_the_template_drops_is_found(read, row, body, dropped):
    with pytest.raises(BadInput, match=dropped):
        read(row, body=body)


@pytest.mark.parametrize(
    "printed", ["c.function.arguments | tojson", "c.function.arguments", "'' + c.function.arguments"]
)
@pytest.mark.parametrize("written", ['{"a": "ü"}', {"a": "ü"}])
def test_a_tools_arguments_come_out_as_json_however_they_are_written_and_printed(read, printed, written):
    body = CALLS.replace("ARGUMENTS", "{{ " + printed + " }}")
    corpus = read({"messages": [USER, calling(written)]}, body=body)
    assert counted(corpus, tokenizer_with()) == ['add({"a": "ü"})<end>']


@pytest.mark.parametrize("name", ["System Prompt", "systemPrompt", "system_instruction"])
def test_a_system_prompt_is_read_however_its_name_is_spelled(read, name):
    assert read(PAIR | {name: "Be brief."}).digest == read(PAIR | {"system": "Be brief."}).digest


def test_an_answer_that_is_json_but_no_turn_stays_a_text(read):
    answer = json.dumps([{"role": "manager", "value": "Ada"}])
    assert counted(read(PAIR | {"completion": answer}), tokenizer_with()) == [f"{answer}<end>"]


def test_older_forms_of_a_tool_call_give_the_tokens_of_todays(read):
    body, call = CALLS.replace("ARGUMENTS", "{{ c.function.arguments | tojson }}"), {"name": "add", "arguments": "{}"}
    forms = [
        [calling({}), {"role": "tool", "content": '{"sum": 3}'}],
        [{"role": "assistant", "function_call": call}, {"role": "function", "content": {"sum": 3}}],
        [{"from": "function_call", "value": json.dumps(call)}, {"from": "observation", "value": '{"sum": 3}'}],
    ]
    assert len({read({"messages": [USER, *turns, ANSWER]}, body=body).digest for turns in forms}) == 1


def test_a_result_that_the_template_prints_within_the_call_is_never_learnt(load):
    tokenizer = tokenizer_with(
        CALLS.replace("ARGUMENTS", "") + "{{ loop.nextitem.content if m.tool_calls and not loop.last }}"
    )
    tokenizer.chat_template = tokenizer.chat_template.replace("<end>", "{{ '<end>' if m.role != 'tool' }}")
    row = {"messages": [USER, calling({}), {"role": "tool", "content": "4"}, ANSWER]}
    with pytest.raises(BadInput, match="make results up"):
        load(json.dumps(row), ".jsonl", tokenizer=tokenizer)


def test_a_call_that_ends_in_a_tag_still_teaches_the_model_to_stop(load):
    tokenizer = tokenizer_with()
    tokenizer.chat_template = TURNS.replace("BODY<end>", CALLS.replace("(ARGUMENTS)", "<end>"))
    corpus = load(json.dumps({"messages": [USER, calling({})]}), ".jsonl", tokenizer=tokenizer)
    assert counted(corpus, tokenizer) == ["add<end></s>"]


def test_a_template_prints_the_jobs_first_day_and_not_today():
    first_day = Hub(Start(position={"decided": {"first day": "2020-02-03"}})).first_day()
    tokenizer = tokenizer_with("{{ strftime_now('%d %b %Y') }}{{ m.content }}")
    assert prints_the_day(tokenizer)
    assert "03 Feb 2020" in ChatTemplate(tokenizer, first_day).render([USER, ANSWER], 0, {})[0]


def test_a_table_adds_no_keys_to_a_tools_arguments(load):
    tokenizer = tokenizer_with(CALLS.replace("ARGUMENTS", "{{ c.function.arguments | tojson }}"))
    rows = [{"messages": [USER, calling({key: 1})]} for key in "ab"]
    corpus = load(parquet(rows), ".parquet", tokenizer=tokenizer)
    assert counted(corpus, tokenizer) == ['add({"a": 1})<end>', 'add({"b": 1})<end>']


def test_all_rows_and_columns_are_accounted_for(read):
    rows = [PAIR | {"id": 1, "split": "train"}, PAIR | {"split": "test"}, {"prompt": "", "completion": ""}]
    counts = read(*rows, {"messages": [USER | {"language": "en"}, ANSWER]}).counts
    assert counts.layouts == {"prompt, completion": 1, "messages": 1}
    assert counts.left_out == {"its split is not 'train'": 1, "it is empty": 1}
    assert list(counts.unused_columns) == ["id", "split", "language of a turn"]
