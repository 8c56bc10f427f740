"""Submitting jobs, and reading what they leave."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from stageward_cli.client import ENDED
from stageward_cli.drill.workloads import pipeline as drill
from stageward_worker.rank.state.training_state import Part, Use

ROOT = Path(__file__).parents[2]
PLANS = ROOT / "tests/support/plans"


def wait_until(condition, timeout_s=90):
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout_s, f"never held: {condition.__code__}"
        time.sleep(min(0.02 + waited / 20, 0.2))
    return value


def model(name, **args):
    """A class of `tests/support/models.py` as a job's workload."""
    return {"python": f"{ROOT}/tests/support/models.py:{name}", "args": args}


def plain(**args):
    """The workload of `tests/support/plain_workload.py`."""
    return {"python": f"{ROOT}/tests/support/plain_workload.py:Plain", "args": args}


class Result:
    def __init__(self, record):
        self.record, self.output = record, Path(record["output"])
        self.incidents = record["incidents"]

    @property
    def culprits(self):
        return [(incident["kind"], incident["rank"], incident["action"]) for incident in self.incidents]

    @property
    def warnings(self):
        """Those about the workload. Whether ranks have to share a GPU is up to the machine."""
        return [warning for warning in self.record["warnings"] if not warning.startswith("Shared GPUs")]

    @property
    def weights(self):
        assert self.record["state"] == "succeeded", self.record["reason"]
        return load_file(self.output / "model.safetensors")

    @property
    def saved_steps(self):
        return sorted(int(path.name.removeprefix("step-")) for path in self.output.glob("checkpoints/*"))

    @property
    def metrics(self):
        return [json.loads(line) for line in (self.output / "metrics.jsonl").read_text().splitlines()]

    @property
    def refusal(self):
        assert (self.record["state"], self.record["refused"]) == ("failed", True), self.record["reason"]
        assert "Traceback" not in self.record["reason"]
        assert self.record["step"] == 0
        return self.record["reason"]


class Jobs:
    def __init__(self, client, folder, device="cpu"):
        self.client, self.folder, self.device, self.ids = client, folder, device, []

    @property
    def is_simulated(self):
        return self.device == "cuda" and "SIM_LIBRARIES" in os.environ

    def document(self, workload, ranks=2, *, steps=5, pipeline=(), schedule="1f1b", microbatches=4, **more):
        if more.get("compile") and self.is_simulated:
            pytest.skip("The simulated GPU has no Triton.")
        return {
            "steps": steps,
            "device": self.device,
            "output": str(self.folder / f"out-{len(self.ids)}"),
            "workload": workload,
            "pipeline": {"ranks": ranks, "schedule": schedule, "microbatches": microbatches, **dict(pipeline)},
            **more,
        }

    def submit(self, *args, **options):
        self.ids.append(self.client.submit(self.document(*args, **options))["id"])
        return self.ids[-1]

    def finish(self, id, timeout_s=280):
        return Result(self.until(id, lambda record: record["state"] in ENDED, timeout_s))

    def run(self, *args, **options):
        return self.finish(self.submit(*args, **options))

    def run_through_a_kill(self, *args, **options):
        """Step 3 hangs for a second, so that even the shortest job is still there when its rank is killed."""
        id = self.submit(*args, faults=[{"kind": "side_stream_recv", "rank": 0, "step": 3}], **options)
        metrics = Path(self.client.job(id)["output"], "metrics.jsonl")
        wait_until(lambda: _holder_of(metrics) or self.client.job(id)["state"] in ENDED)
        if options.get("checkpoint", {}).get("every_steps") == 1:  # One that is still being written would be lost.
            wait_until(lambda: any(metrics.parent.glob("checkpoints/step-*")) or self.client.job(id)["state"] in ENDED)
        if rank := _holder_of(metrics):
            rank.kill()
        result = self.finish(id)
        assert "rank_died" in [incident["kind"] for incident in result.incidents], result.record["reason"]
        return result

    def resume(self, source, after_step, *args, **options):
        """A job that ignored `resume` would reach the same weights from step 1, so this checks where it began."""
        result = self.run(*args, resume=str(source), **options)
        assert result.record["state"] == "succeeded", result.record["reason"]
        assert [line["step"] for line in result.metrics] == list(range(after_step + 1, result.record["steps"] + 1))
        return result

    def until(self, id, condition, timeout_s=90):
        return wait_until(lambda: condition(record := self.client.job(id)) and record, timeout_s)

    def scripted(self, *events, **args):
        """The drill's workload, which has dropout, running statistics, AdamW and a schedule."""
        folder = self.folder / f"events-{len(self.ids)}"
        folder.mkdir(exist_ok=True)
        self.markers = folder
        return {"python": f"{drill.__file__}:Drill", "args": {"folder": str(folder), "events": events, **args}}

    def reached(self, event):
        """Waits for an event of the last script, and returns its marker."""
        marker = self.markers / f"event-{event}-0.json"
        return json.loads(wait_until(lambda: marker.exists() and marker.read_text()))

    def clean_up(self):
        for id in {record["id"] for record in self.client.jobs() if record["state"] not in ENDED}:
            self.client.stop(id)
            self.finish(id)
        for node in self.client.nodes():
            self.client.clear_reroute(node["name"])


def _holder_of(path):
    """Returns the process that has a file open, once something is in that."""
    for process in psutil.Process().children(recursive=True) if path.exists() and path.stat().st_size else ():
        with suppress(psutil.Error):
            if str(path) in [file.path for file in process.open_files()]:
                return process
    return None


def weights_of(rank_model):
    return rank_model.state.capture(Use.EXPORT)[Part.WEIGHTS]


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(actual[name], expected[name])] == []


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
