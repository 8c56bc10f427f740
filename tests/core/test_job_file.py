import json

import pytest

from stageward.errors import BadInput
from stageward.spec.files import read_job
from stageward.spec.job import Job, Timeouts

CLEAN = "steps: 3\nworkload:\n  python: train.py:W\n  args: {rate: 1e-4}\npipeline:\n  ranks: 2\n  schedule: 1f1b\n"


@pytest.fixture
def read(tmp_path):
    def read(data, suffix=".yaml"):
        path = tmp_path / f"job{suffix}"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_job(path)

    return read


def test_paths_start_at_the_file_and_numbers_are_numbers(read, tmp_path):
    job = read(CLEAN + "output: out/a\n")
    assert (job.output, job.workload.python) == (f"{tmp_path}/out/a", f"{tmp_path}/train.py:W")
    assert job.workload.args == {"rate": 0.0001}
    assert (job.name, job.pipeline.streams, job.max_recoveries, job.timeouts.node_s) == ("job", "overlap", None, 10)


def test_a_model_is_a_folder_only_if_there_is_one(read, tmp_path):
    text = "steps: 1\npipeline: {ranks: 1}\nworkload: {huggingface: a/b, args: {text: [x.txt]}}"
    assert read(text).workload.huggingface == "a/b"
    (tmp_path / "a/b").mkdir(parents=True)
    assert read(text).workload.huggingface == f"{tmp_path}/a/b"
    assert read(text).workload.args["text"] == [f"{tmp_path}/x.txt"]


@pytest.mark.parametrize(
    "data",
    [
        ("\ufeff" + CLEAN).replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("steps", "Steps").replace("1f1b", "1F1B"),
        CLEAN.replace("\n", "\n\n") + "eval:\n",
    ],
)
def test_it_reads_the_same_as_people_save_it(read, data):
    assert read(data) == read(CLEAN)


def test_a_digest_tells_requests_apart_and_outlasts_a_new_key():
    class LaterTimeouts(Timeouts):
        new_s: float = 5

    class LaterJob(Job):
        new_key: bool = False
        timeouts: LaterTimeouts = LaterTimeouts()

    document = {"steps": 1, "workload": {"python": "a.py:A"}, "pipeline": {"ranks": 1}, "timeouts": {"node_s": 3}}
    digest = Job.parse(document).digest("/")
    assert LaterJob.parse(document).digest("/") == digest
    assert Job.parse(document | {"seed": 0}).digest("/") == digest
    assert Job.parse(document).digest("/elsewhere") != digest
    for change in ({"seed": 1}, {"eval": {}}, {"max_recoveries": 5}, {"timeouts": {"node_s": 4}}):
        assert Job.parse(document | change).digest("/") != digest


def test_json_is_read_too(read):
    job = read(CLEAN)
    assert read(json.dumps(job.model_dump(mode="json"), indent="\t"), ".json") == job


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN + "stepz: 1", "unknown key 'stepz'. Did you mean 'steps'"),
        (CLEAN + "  microbatchs: 1", "pipeline: unknown key 'microbatchs'. Did you mean 'microbatches'"),
        (CLEAN.replace("3", "many"), "steps: should be a valid integer"),
        (CLEAN.replace("3", "true"), "steps: should be a number"),
        (CLEAN.replace("steps: 3", ""), "steps: is required"),
        (CLEAN.replace("ranks: 2", "ranks: 0"), "pipeline.ranks: should be greater than or equal to 1"),
        (CLEAN.replace("1f1b", "gpip"), "pipeline.schedule: .* Did you mean 'gpipe'"),
        (CLEAN.replace(":W", ""), "workload.python: should be FILE.py:Class"),
        (CLEAN + "steps: 4", "'steps' appears twice"),
        (CLEAN + "faults: [{kind: one_queue, rank: 2}]", r"faults\[0\].rank: the ranks are 0 to 1"),
        (CLEAN + "clip_grad_norm: .nan", "clip_grad_norm: should be a finite number"),
        ("steps: [", "not valid YAML"),
        ("", "should be a mapping"),
        (
            "env:\n  a: &a [1,1,1,1,1,1,1,1,1]\n"
            + "".join(f"  {b}: &{b} [{f'*{a},' * 9}]\n" for a, b in zip("abcdefg", "bcdefgh", strict=True)),
            "at most",
        ),
        ("#" * (2 << 20), "limit of 1 MiB"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_is_named_with_its_cure(read, text, cause):
    with pytest.raises(BadInput, match=cause):
        read(text)


def test_all_bad_keys_are_reported_together(read):
    args = "{text: a.txt, learning_rat: 1, lora: {r: 4}}"
    with pytest.raises(BadInput) as error:
        read(f"steps: 0\nsed: 1\npipeline: {{ranks: 2, chunk: 2}}\nworkload: {{huggingface: a, args: {args}}}")
    causes = "steps: should", "'sed'", "'chunk'", "'learning_rat'", "Use 'workload.args.lora.rank'"
    assert [sum(cause in line for line in str(error.value).splitlines()) for cause in causes] == [1] * 5


@pytest.mark.parametrize(
    ("key", "ours"),
    [
        ("gradient_checkpointing", "recompute"),
        ("gradient_accumulation_steps", "pipeline.microbatches"),
        ("per_device_train_batch_size", "workload.args.microbatch_size"),
        ("num_train_epochs", "epochs"),
        ("max_grad_norm", "clip_grad_norm"),
        ("output_dir", "output"),
        ("learning_rate", "workload.args.learning_rate"),
    ],
)
def test_a_key_of_another_trainer_points_to_ours(read, key, ours):
    with pytest.raises(BadInput, match=f"unknown key '{key}'. (Use|It belongs at) '{ours}"):
        read(f"{CLEAN}{key}: 1")
