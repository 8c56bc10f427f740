"""Each format, however it was saved, gives the same documents."""

import csv
import gzip
import io
import json
import tracemalloc

import datasets
import pyarrow.parquet
import pytest
from transformers import ByT5Tokenizer

from stageward.errors import BadInput
from stageward.spec.finetuning import Arguments
from stageward.spec.job import Job
from stageward_worker.workloads.huggingface.hub import Hub
from stageward_worker.workloads.huggingface.text.data import find_data
from stageward_worker.workloads.huggingface.text.documents import Documents, Reading
from stageward_worker.workloads.huggingface.text.sources import SourceFinder
from stageward_worker.workloads.start import Start
from tests.support.tiny_models import TEXT

TEXTS = ["007", "NA", 'a "rank", or; a\tstage', "two\nlines", "größer 🙂", "null"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def table(rows, separator=",", header=None, first=""):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([header or rows[0], *(row.values() for row in rows)])
    return (first + text.getvalue()).encode()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data := io.BytesIO(), row_group_size=100)
    return data.getvalue()


def texts_of(*entries, split="train", held_out=()):
    sources = SourceFinder("text", None, split, Hub(Start()), held_out).find([str(entry) for entry in entries])
    return [passage.text for passage in Documents(sources, Reading("text", True), None).passages()]


FILES = {
    "lines.jsonl": json_lines(ROWS),
    "lines.json": json_lines(ROWS),
    "lines.jsonl.gz": gzip.compress(json_lines(ROWS)),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "marked array.JSON": ("\ufeff\r\n" + json.dumps(ROWS, ensure_ascii=False)).encode(),
    "plain.csv": table(ROWS),
    "spreadsheet.CSV": table(ROWS, ";", ["ID", "Text "], "\ufeff") + b";\r\n\r\n",
    "with its separator.csv": table(ROWS, ";", first="sep=;\r\n"),
    "with a title.csv": table(ROWS, ";", first='Texts, as of 2024;\r\n;\r\n"Exported; by us"\r\n'),
    "with [a] title.csv": table(ROWS, first="Our texts\n\n"),
    "one column.csv": table([{"text": text} for text in TEXTS]),
    "tabs.tsv": table(ROWS, "\t"),
    "tabs.csv.gz": gzip.compress(table(ROWS, "\t")),
    "columns.parquet": parquet(ROWS),
}


@pytest.mark.parametrize("name", FILES)
def test_text_stays_as_it_was_written(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert texts_of(tmp_path / name) == TEXTS


def test_patterns_and_folders_give_their_files_in_the_order_of_their_numbers(tmp_path):
    (folder := tmp_path / "data [1]/deep").mkdir(parents=True)
    for number in (10, 2, 1):
        (folder / f"part-{number}.txt").write_text(str(number))
    (folder / "README.md").write_text("About this data")
    for entry in (folder / "part-*.txt", folder.parent / "**/*.txt", folder.parent):
        assert texts_of(entry) == ["1", "2", "10"]
    with pytest.raises(BadInput, match="no file matches"):
        texts_of(folder / "*.csv")


def test_a_folder_with_splits_gives_only_the_one_asked_for(tmp_path):
    (files := tmp_path / "files").mkdir()
    splits = {name: [{"text": name}] for name in ("train", "test")}
    for name, rows in splits.items():
        (files / f"{name}-00000.parquet").write_bytes(parquet(rows))
    saved = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()})
    saved.save_to_disk(tmp_path / "saved")
    for folder in (files, tmp_path / "saved"):
        assert [texts_of(folder, split=name) for name in splits] == [["train"], ["test"]]
        with pytest.raises(BadInput, match="has no split 'validation'"):
            texts_of(folder, split="validation")


@pytest.mark.parametrize(("suffix", "save"), [(".jsonl", json_lines), (".csv", table), (".parquet", parquet)])
def test_a_missing_column_lists_those_that_exist(load, suffix, save):
    with pytest.raises(BadInput, match="Its columns are: title, body"):
        load(save([{"title": "a", "body": "b"}]), suffix)


@pytest.mark.parametrize(
    ("data", "suffix", "causes"),
    [
        ('{"text": "a"}\n{oops\n{"text": 5}\n[]', ".jsonl", ["line 2 .* not JSON", "line 3 .* 5", "line 4 .* no obj"]),
        ('[{"text": 1}, {"text": "a"}, {"text": "a"}, 3]', ".json", ["row 1 ", "row 4 "]),
        ("id,text\n1,a,b\n2,a\n3,\0\n", ".csv", ["NUL"]),
        ("id,text\n1,a,b\n2,a\n3,a,,b\n", ".csv", ["row 1 .* more cells .* same goes for row 3"]),
        ('id,text\n1,a\n3,"a"b\n', ".csv", ["quotation mark twice"]),
        ("Our texts\ntext\na\n", ".csv", ["begins with 'Our texts'"]),
        ("kind,body\ntext,a\n", ".csv", ["begins with 'kind,body'"]),
        ('{"messages": [{"role": "user", "content": "a"}]}\n{"messages": [1]}', ".jsonl", ["'assistant'", "'role'"]),
    ],
)
def test_several_bad_rows_are_reported_at_once(load, data, suffix, causes):
    with pytest.raises(BadInput, match=".*\n.*".join(causes)):
        load(data, suffix)


@pytest.mark.parametrize("name", ["lines.jsonl.gz", "array.json", "columns.parquet"])
def test_a_file_that_was_cut_short_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name][:-20])
    with pytest.raises(BadInput, match=name):
        texts_of(tmp_path / name)


def test_a_tokenizer_of_bytes(load):
    corpus = load("größer\nab", tokenizer=ByT5Tokenizer())
    assert corpus.tokens.tolist() == [*(byte + 3 for byte in "größer".encode()), 1, ord("a") + 3, ord("b") + 3, 1]


@pytest.mark.full
@pytest.mark.parametrize(("suffix", "save"), [(".json", lambda rows: json.dumps(rows).encode()), (".csv", table)])
def test_ten_times_the_corpus_takes_no_more_memory(load, suffix, save):
    def peak(copies):
        data = save([{"text": line} for line in TEXT.splitlines()] * copies)
        tracemalloc.start()
        try:
            assert len(load(data, suffix).ends) == 40 * copies
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(600) < 1.5 * peak(60)


@pytest.mark.parametrize(
    ("names", "split", "taken"),
    [
        ("sales staff_training", "train", "sales staff_training"),
        ("guide testing", "all", "guide testing"),
        ("contest latest", "train", "contest latest"),
        ("chats_train chats_test", "train", "chats_train"),
        ("chats_train chats_valid", "test", None),
        ("train test notes", "train", "train"),
        ("support test", "test", "test"),
        ("valid-1 valid-2", "test", "valid-1 valid-2"),
        ("support test", "train", None),
        ("chats chats_test", "train", None),
        ("chats chatsHoldout", "train", None),
        ("chats testset", "train", None),
        ("chats_test", "train", None),
        ("train train_test", "train", None),
        ("sales staff_training dev_questions", "train", None),
    ],
)
def test_no_file_that_is_named_as_another_split_is_taken_and_none_by_a_guess(tmp_path, names, split, taken):
    for name in names.split():
        (tmp_path / f"{name}.txt").write_text(name)
    for entry in (tmp_path, tmp_path / "*.txt"):
        if taken:
            assert texts_of(entry, split=split) == taken.split()
        else:
            with pytest.raises(BadInput, match="ist the files that are meant"):
                texts_of(entry, split=split)


def chosen(text, **args):
    """Return the texts that a job with these arguments trains on."""
    args = {"text": str(text), **args}
    job = Job.parse({"steps": 1, "workload": {"huggingface": "a/b", "args": args}, "pipeline": {"ranks": 1}})
    ((sources, reading, _),) = find_data(job, Arguments.parse(args), Hub(Start()), None)
    return [passage.text for passage in Documents(sources, reading, None).passages()]


def test_a_folders_card_says_which_files_are_its_subsets_and_splits(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.jsonl").write_bytes(json_lines([{"text": name}]))
    configs = [
        {"config_name": "main", "data_files": [{"split": "train", "path": "a.*"}, {"split": "test", "path": "b.*"}]},
        {"config_name": "other", "data_files": [{"split": "train", "path": "c.*"}]},
    ]
    (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert [chosen(tmp_path, subset=name) for name in ("main", "other")] == [["a"], ["c"]]
    assert chosen(tmp_path, subset="main", split="test") == ["b"]
    for args in ({}, {"subset": "none"}):
        with pytest.raises(BadInput, match=r"Set workload\.args\.subset"):
            chosen(tmp_path, **args)


@pytest.mark.parametrize("args", [{"subset": "main"}, {"split": "math"}, {"split": "train[:2]"}])
def test_a_subset_or_a_split_that_chooses_nothing_is_refused(tmp_path, args):
    (tmp_path / "a.jsonl").write_bytes(json_lines(ROWS))
    with pytest.raises(BadInput, match=r"Leave .* out"):
        chosen(tmp_path, **args)


def test_a_split_of_any_name_is_chosen_by_a_column_or_by_the_files_names(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(json_lines({"text": name, "split": name} for name in ("math", "code")))
    assert chosen(tmp_path / "a.jsonl", split="math") == ["math"]
    for name in ("train_sft", "train_gen", "test_sft"):
        (tmp_path / f"{name}-00000-of-00001.parquet").write_bytes(parquet([{"text": name}]))
    assert chosen(tmp_path / "*.parquet", split="train_sft") == ["train_sft"]
    with pytest.raises(BadInput, match="has the splits train_gen, train_sft"):
        chosen(tmp_path / "*.parquet")


def test_neither_a_title_nor_a_repeated_header_is_trained_on(tmp_path):
    (tmp_path / "a.csv").write_text("Prompt\nid,text,prompt\n1,a,\nid,text,prompt\n2,b,\n")
    assert texts_of(tmp_path / "a.csv") == ["a", "b"]


def test_the_unnamed_index_that_pandas_writes_is_only_a_column_that_is_not_used(load):
    assert load(",prompt,completion\n7,a,b\n", ".csv").digest == load("prompt,completion\na,b\n", ".csv").digest
    with pytest.raises(BadInput, match="more cells"):
        load("prompt,completion,\na,b, and more\n", ".csv")


def test_what_is_under_eval_text_is_never_trained_on(tmp_path):
    for name in ("chats", "chats_test"):
        (tmp_path / f"{name}.txt").write_text(name)
    held_out = [tmp_path / "chats_test.txt"]
    assert texts_of(tmp_path, held_out=held_out) == texts_of(tmp_path / "c*", held_out=held_out) == ["chats"]
    assert texts_of(tmp_path / "*_test.txt") == texts_of(*held_out) == ["chats_test"]
    (tmp_path / "link").symlink_to("chats_test.txt")
    with pytest.raises(BadInput, match="under eval_text too"):
        texts_of(tmp_path / "link", held_out=held_out)


@pytest.mark.parametrize(("name", "cause"), [("more.xlsx", "no known format"), ("notes.md", "holds the text notes.md")])
def test_a_folder_with_a_file_that_may_or_may_not_be_data_is_refused(tmp_path, name, cause):
    (tmp_path / "a.jsonl").write_bytes(json_lines(ROWS))
    (tmp_path / "prepare.py").write_text("pass")
    assert texts_of(tmp_path) == TEXTS
    (tmp_path / name).write_text("a")
    with pytest.raises(BadInput, match=cause):
        texts_of(tmp_path)


def test_a_fault_that_all_rows_share_is_said_once(load):
    with pytest.raises(BadInput) as refusal:
        load(json_lines({"text": number} for number in range(1, 30)), ".jsonl")
    assert str(refusal.value).count("has no text") == 1
    assert str(refusal.value).endswith("The same goes for line 2, line 3, line 4 and 25 more.")
