"""Real jobs go on from the checkpoints of every release."""

import json

from safetensors.torch import load_file

from stageward_worker.offline.export import export_checkpoint
from tests.compatibility.growth import lost_values
from tests.compatibility.releases import every_release_and
from tests.support.harness import assert_close

MOST_TELLING = {
    "release_1-pipeline-as-sharded",
    "release_1-sharded-as-pipeline",
    "release_2-sharded-as-sharded",
    "release_2-dataset-as-dataset",
}
"""`test_store.py` resumes each release's pipeline as a pipeline too."""


@every_release_and("name", lambda release: release.read("resumes.json"), in_every_run=MOST_TELLING)
def test_a_checkpoint_resumes_under_any_layout_to_the_weights_that_its_release_reached(
    release, name, jobs, tmp_path, monkeypatch
):
    monkeypatch.chdir(release.copy_into(tmp_path))
    case = release.read("resumes.json")[name]
    # Its block's output depends on its buffers, which replicas cannot keep as one process would.
    job = case["job"] | {"device": jobs.device, "waive": ["order"] * ("data_parallel" in case["job"])}
    result = jobs.finish(jobs.client.submit(job)["id"])
    assert_close(result.weights, load_file(f"weights/{name}.safetensors"), 1e-9)
    assert [line["step"] for line in result.metrics] == list(range(case["first_step"], job["steps"] + 1))
    if plan := job["pipeline"].get("plan"):
        assert lost_values(release.read(plan), json.loads((result.output / "plan.json").read_text())) == []


@every_release_and("name", lambda release: ["pipeline", "sharded"])
def test_a_checkpoint_exports_all_its_weights(release, name, tmp_path):
    folder = release.copy_into(tmp_path)
    export_checkpoint(
        folder / release.read("resumes.json")[f"{name}-as-pipeline"]["job"]["resume"], tmp_path / "model", merge=False
    )
    exported, later = (
        load_file(tmp_path / "model/model.safetensors"),
        load_file(folder / f"weights/{name}-as-pipeline.safetensors"),
    )
    assert {key: value.shape for key, value in exported.items()} == {key: value.shape for key, value in later.items()}
