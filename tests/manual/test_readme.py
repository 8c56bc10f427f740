"""Runs the README's two examples."""

import json

import pytest

from tests.support.harness import ROOT
from tests.support.processes import stageward
from tests.support.tiny_models import CONVERSATIONS, save_tiny_model, save_tokenizer

pytestmark = pytest.mark.processes
README = (ROOT / "README.md").read_text()


def test_the_script_hangs_as_it_shows():
    shown = README.partition("examples/hangs.py\n")[2].partition("\n...")[0]
    assert len(shown.splitlines()) > 2

    result = stageward("launch", "--nproc-per-node", 3, ROOT / "examples/hangs.py")

    assert result.returncode == 1
    assert shown in result.stderr


def test_the_job_file_trains_an_adapter(tmp_path):
    """A tiny Llama stands in for the model on the hub."""
    (tmp_path / "job.yaml").write_text(README.partition("```yaml\n")[2].partition("```")[0])
    (tmp_path / "chats.jsonl").write_text("\n".join(json.dumps({"messages": turns}) for turns in CONVERSATIONS))
    save_tiny_model("llama", tmp_path / "model")
    save_tokenizer(tmp_path / "model")
    smaller = ["--set", "steps=2", "--set", f"workload.huggingface={tmp_path}/model", "--set", "output=out"]

    result = stageward("run", tmp_path / "job.yaml", "--json", *smaller, cwd=tmp_path)

    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["step"] == 2
    assert list(tmp_path.glob("out/**/adapter_model.safetensors"))
