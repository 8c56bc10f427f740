"""Models and datasets by name, from a hub that comes and goes."""

import json

import pytest

from stageward.errors import BadInput
from stageward_worker.workloads.huggingface.hub import Repository
from tests.support.harness import assert_same_bits, wait_until
from tests.support.hub import Hub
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


@pytest.mark.parametrize("name", ["models/tiny-lama", "model/tiny-llama", "models/Tiny-Llama/", "models/a/b"])
def test_a_mistyped_folder_is_a_missing_folder_even_while_the_hub_is_away(tmp_path, monkeypatch, hub, name):
    def load(offline):
        raise OSError("It is not in the cache.")

    (tmp_path / "models/tiny-llama").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/{filename}")
    hub.is_down = True
    with pytest.raises(BadInput, match="there is no folder" + ".*Did you mean models/tiny-llama" * ("tiny" in name)):
        Repository("model", name).load(load)
