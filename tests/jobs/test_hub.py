"""Models and datasets by name, from a hub that comes and goes."""

import json
import shutil
import time
from pathlib import Path

import pytest

from stageward.errors import BadInput
from stageward_worker.workloads.huggingface.hub import Hub as Repositories
from stageward_worker.workloads.start import Start
from tests.support.harness import assert_same_bits, wait_until
from tests.support.hub import COMMIT, Hub
from tests.support.tiny_models import CONVERSATIONS, save_tiny_model, save_tokenizer


@pytest.fixture
def hub(tmp_path):
    save_tiny_model("llama", model := tmp_path / "hub/someone/model")
    save_tokenizer(model)
    (data := tmp_path / "hub/someone/talks").mkdir()
    (data / "train.jsonl").write_text("\n".join(json.dumps({"messages": each}) for each in CONVERSATIONS))
    with Hub(tmp_path / "hub") as hub:
        hub.environment = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        yield hub
        hub.shutdown()


def named(model="someone/model", text="someone/talks"):
    return {"huggingface": model, "args": {"text": text, "sequence_length": 32}}


@pytest.mark.full
def test_an_outage_is_sat_out_and_does_not_matter_once_the_files_are_cached(jobs, hub):
    hub.is_down = True
    id = jobs.submit(named(), steps=2, env=hub.environment)
    wait_until(lambda: "hub is out of reach" in str(jobs.client.logs(id)))
    hub.is_down = False
    fetched = jobs.finish(id)
    hub.is_down = True
    cached = jobs.run(named(), steps=2, env=hub.environment)
    assert_same_bits(cached.weights, fetched.weights)
    assert cached.incidents == []


@pytest.mark.full
def test_a_name_that_the_hub_does_not_know(jobs, hub):
    assert "Nor does the hub offer a dataset" in jobs.run(named(text="someone/else"), env=hub.environment).refusal


@pytest.fixture
def repositories(hub, tmp_path, monkeypatch):
    """Makes what one process of a job has of the hub."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return lambda **start: Repositories(Start(**start))


def push_another_model(hub):
    shutil.copytree(model := hub.root / "someone/model", hub.root / f"someone/model@{COMMIT}")
    save_tiny_model("llama", model, config={"initializer_range": 0.2})
    hub.head = "d" * 40


def test_all_processes_of_a_job_and_its_resumes_read_one_commit(hub, repositories, tmp_path):
    def weights(process, **options):
        return Path(process.repository("model", "someone/model", **options).file("model.safetensors")).read_bytes()

    old = (hub.root / "someone/model/model.safetensors").read_bytes()
    first = repositories(shared=tmp_path / "job")
    assert first.repository("model", "someone/model").commit == COMMIT
    push_another_model(hub)
    assert weights(repositories(shared=tmp_path / "another job")) != old
    assert weights(first) == weights(repositories(shared=tmp_path / "job")) == old
    assert weights(repositories(position={"decided": first.decided})) == weights(repositories(), revision=COMMIT) == old


def test_a_gated_model_and_an_unknown_revision_are_named(hub, repositories):
    with pytest.raises(BadInput, match="has no revision 'other'"):
        repositories().repository("model", "someone/model", revision="other").file("config.json")
    hub.gated.add("someone/model")
    with pytest.raises(BadInput, match="Accept its licence"):
        repositories().repository("model", "someone/model").file("config.json")


@pytest.mark.full
def test_a_resume_after_a_push_goes_on_with_the_checkpoints_commit(jobs, hub, tmp_path):
    (data := tmp_path / "a.jsonl").write_bytes((hub.root / "someone/talks/train.jsonl").read_bytes())
    workload = named(text=str(data))
    workload["args"]["lora"] = {}
    first = jobs.run(workload, steps=1, env=hub.environment)
    push_another_model(hub)
    jobs.resume(first.output, 1, workload, steps=2, env=hub.environment)


@pytest.mark.full
def test_a_download_may_outlast_the_time_to_start_and_shows_how_far_it_is(jobs, hub):
    save_tiny_model("llama", hub.root / "someone/model", config={"vocab_size": 2_500_000})
    hub.may_finish.clear()
    id = jobs.submit(named(), 1, steps=1, microbatches=1, env=hub.environment, timeouts={"startup_s": 60})
    seen_at = {}

    def has_downloaded(record):
        share = record["downloaded"]
        if share and share < 1:
            seen_at.setdefault(share, time.monotonic())
        return record["incidents"] or (share or 0) > 0.9

    assert jobs.until(id, has_downloaded, 280)["incidents"] == []
    assert len(seen_at) > 5
    assert max(seen_at.values()) - min(seen_at.values()) > 60


@pytest.mark.parametrize("name", ["models/tiny-lama", "model/tiny-llama", "models/Tiny-Llama/", "models/a/b"])
def test_a_mistyped_folder_is_a_missing_folder_even_while_the_hub_is_away(tmp_path, monkeypatch, hub, name):
    def load(offline):
        raise OSError("It is not in the cache.")

    (tmp_path / "models/tiny-llama").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/{filename}")
    hub.is_down = True
    with pytest.raises(BadInput, match="there is no folder" + ".*Did you mean models/tiny-llama" * ("tiny" in name)):
        Repositories(Start()).repository("model", name).load(load)
