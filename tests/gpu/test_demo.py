"""The demo, on a GPU."""

import json
from pathlib import Path

import pytest

from stageward.spec.files import read_job
from tests.gpu.offline import MODEL
from tests.support.harness import ROOT, assert_same_bits


@pytest.mark.full
@pytest.mark.timeout(1500)
def test_the_demo_ends_with_the_bits_of_an_undisturbed_run(jobs, tmp_path):
    demo = read_job(ROOT / "examples/demo.yaml").anchored(str(ROOT / "examples"), lambda path: Path(path).exists())
    job = json.loads(demo.model_dump_json(exclude_defaults=True)) | {"device": "cuda"}
    arguments = job["workload"]["args"]
    arguments["config"] = {"_attn_implementation": "eager"}  # The fused kernels' backward is not deterministic.
    if MODEL.exists():
        job["workload"]["huggingface"] = str(MODEL)
        arguments["from_scratch"] = not (MODEL / "model.safetensors").exists()

    def run(name, **changes):
        return jobs.finish(jobs.client.submit(job | changes | {"output": str(tmp_path / name)})["id"], timeout_s=700)

    disturbed = run("disturbed")
    assert disturbed.culprits == [("stuck_transfer", 1, "reroute")], disturbed.record["reason"]
    calm = run("calm", faults=[], pipeline={"ranks": 2, "plan": str(disturbed.output / "plan.json")})
    assert calm.incidents == []
    assert_same_bits(disturbed.weights, calm.weights)

    evaluations = [line["eval_loss"] for line in disturbed.metrics if "eval_loss" in line]
    assert evaluations[-1] < evaluations[0]
    start = "random weights" if arguments.get("from_scratch") else "its published weights"
    print(f"\ndistilgpt2 from {start}: the evaluation's loss went from {evaluations[0]:.3f} to {evaluations[-1]:.3f}.")
    print(disturbed.incidents[0]["explanation"])
    print("The weights have the bits of an undisturbed run.")
