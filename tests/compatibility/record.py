"""Records what a release stores and offers, for the tests beside this file to hold later releases against.

To add a release, copy `model.py`, `script.py` and `jobs/` from the last folder into a new one. Give the job files the
keys that are new, and the model any new kind of state. Then run this from the repository's root, with that release's
own code on the path:

    python -m tests.compatibility.record release_3

A folder never changes once its release is out. When a test fails on one, it is the code that has to change.
"""

import json
import os
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import httpx

from stageward.spec.files import read_job
from tests.compatibility import surface
from tests.compatibility.releases import Release
from tests.support.harness import wait_until
from tests.support.processes import TOKEN, Daemons

SAVED_STEP, STEPS = 3, 6
PIPELINE = {"pipeline": {"ranks": 2, "microbatches": 2, "schedule": "zero_bubble", "layers_per_stage": [2, 1]}}
PLANNED = {"pipeline": {"ranks": 2, "plan": "plan.json"}}
SHARDED = {
    "pipeline": {"ranks": 1, "microbatches": 2, "schedule": "1f1b"},
    "tensor_parallel": {"ranks": 2},
    "data_parallel": {"ranks": 2, "sharding": "allgather"},
    "waive": ["order"],  # The block's output depends on its state, which replicas cannot keep as one process would.
}
WITH_DATASET = PIPELINE | {"workload": {"python": "model.py:WithDataset"}}
CHECKPOINTS = {"pipeline": PIPELINE, "sharded": SHARDED, "dataset": WITH_DATASET}
RESUMES = {
    "pipeline-as-pipeline": ("pipeline", PLANNED),
    "pipeline-as-sharded": ("pipeline", SHARDED),
    "sharded-as-sharded": ("sharded", SHARDED),
    "sharded-as-pipeline": ("sharded", PIPELINE),
    "dataset-as-dataset": ("dataset", WITH_DATASET),
}


class Recorder:
    """Works in the release's neutral folder, which is the current one, and copies the results out of it."""

    def __init__(self, release, daemons):
        self.release, self.daemons, self.client = release, daemons, daemons.client

    def write(self, name, document):
        (self.release.folder / name).write_text(json_lines(document) + "\n")

    def keep(self, source, name):
        target = self.release.folder / name
        target.parent.mkdir(exist_ok=True)
        shutil.copytree(source, target) if Path(source).is_dir() else shutil.copyfile(source, target)

    def job(self, name, layout, args=(), **more):
        workload = {"python": "model.py:Workload", "args": dict(args)}
        common = {"name": name, "steps": STEPS, "device": "cpu", "output": f"outputs/{name}", "workload": workload}
        return common | layout | more

    def script_job(self, name, *arguments):
        return {"name": name, "device": "cpu", "script": {"command": ["script.py", *arguments]}}

    def run(self, job, state="succeeded"):
        record = self.client.wait(self.client.submit(job)["id"])
        assert record["state"] == state, record["reason"]
        return record["id"]

    def ask(self, method, route, **options):
        url, headers = f"http://{self.daemons.http}/api/v1/{route}", {"Authorization": f"Bearer {TOKEN}"}
        answer = httpx.request(method, url, headers=headers | options.pop("headers", {}), trust_env=False, **options)
        return answer.raise_for_status().json()

    def record_surface(self):
        self.write("openapi.json", surface.openapi())
        self.write("commands.json", surface.commands())
        self.write("client.json", surface.methods())
        jobs = {path.name: read_job(path).model_dump(mode="json") for path in sorted(Path("jobs").iterdir())}
        self.write("jobs-as-read.json", jobs)

    def record_checkpoints(self):
        for name, layout in CHECKPOINTS.items():
            self.client.delete(self.run(self.job(name, layout, steps=SAVED_STEP)))
            self.keep(*Path("outputs", name, "checkpoints").iterdir(), f"checkpoints/{name}")
        self.keep(shutil.copy("outputs/pipeline/plan.json", "plan.json"), "plan.json")
        resumes = {}
        for name, (checkpoint, layout) in RESUMES.items():
            job = self.job(name, layout, resume=str(self.release.folder / "checkpoints" / checkpoint))
            self.client.delete(self.run(job))
            self.keep(f"outputs/{name}/model.safetensors", f"weights/{name}.safetensors")
            resumes[name] = {"job": job | {"resume": f"checkpoints/{checkpoint}"}, "first_step": SAVED_STEP + 1}
        self.write("resumes.json", resumes)

    def record_ended_jobs(self):
        self.run(self.job("failed", PIPELINE, {"fail_at": 2}, max_recoveries=0), "failed")
        faults = [{"kind": "side_stream_recv", "rank": 1, "step": 3}]
        id = self.run(self.job("rerouted", PIPELINE, steps=4, faults=faults, eval={"microbatches": 1}))
        self.client.acknowledge(self.client.alerts(job=id)[0]["id"])
        self.write("costs.json", self.ask("GET", f"jobs/{id}/incidents/0/report")["costs"])
        self.run(self.script_job("restarted-script", "--fail-once"))

    def record_open_jobs(self):
        """One job waits in the second step after its checkpoint, and three others wait for its slots."""
        Path("hold").touch()
        options = {"checkpoint": {"every_steps": SAVED_STEP}, "timeouts": {"node_s": 600}}
        id = self.client.submit(self.job("interrupted", PIPELINE, {"hold_at": SAVED_STEP + 2}, **options))["id"]
        self.client.submit(self.job("uploaded", PLANNED), upload=True)
        self.client.submit(self.script_job("queued-script"), upload=True)
        request = {
            "json": self.job("queued", PIPELINE),
            "params": {"folder": str(self.release.origin)},
            "headers": {"Idempotency-Key": "once"},
        }
        self.write("submission.json", {"request": request, "id": self.ask("POST", "jobs", **request)["id"]})

        def stored(kind):
            with closing(sqlite3.connect(self.store)) as database:
                row = database.execute("SELECT value FROM records WHERE kind = ? AND id = ?", (kind, id)).fetchone()
            return json.loads(row[0])["record"] if row else {}

        wait_until(lambda: stored("job")["step"] == len(stored("journal").get("steps", ())) == SAVED_STEP + 1)
        wait_until(lambda: list(Path("outputs/interrupted/checkpoints").glob("*/stageward.json")))

    @property
    def store(self):
        (path,) = (self.daemons.folder / "state").glob("*.sqlite")
        return path

    def record_store(self):
        """Stacks name the files of the installed code. Their folders are all that is changed in the records."""
        with closing(sqlite3.connect(self.store)) as database:
            dump = "\n".join(database.iterdump()) + "\n"
        for folder in sorted(filter(os.path.isabs, sys.path), key=len, reverse=True):
            dump = dump.replace(f"{folder}/", f"{self.release.origin}/lib/")
        (self.release.folder / "store.sql").write_text(dump)
        self.keep("outputs/interrupted", "outputs/interrupted")
        self.store.unlink()

    def record_answers(self):
        """They are those of a coordinator that has just started on the recorded store, with no agent."""
        self.release.restore_sqlite(self.daemons)
        self.daemons.coordinator()
        routes = ["jobs", "nodes", "alerts"]
        for record in self.client.jobs():
            routes += [f"jobs/{record['id']}/{part}" for part in parts_worth_recording(record)]
        self.write("answers.json", {route: self.ask("GET", route) for route in routes})


def parts_worth_recording(record):
    has_succeeded = record["state"] == "succeeded"
    if record["kind"] == "script":
        return ["logs", "incidents/0/report"] if has_succeeded else []
    if has_succeeded:
        return ["logs", "metrics", "timeline", "incidents/0/report"]
    return ["logs", "metrics"] if record["step"] else []


def json_lines(value, indent=""):
    """JSON in which all that fits on a long line stays on one, which keeps it both small and readable."""
    if len(text := json.dumps(value)) <= 400 or not isinstance(value, dict | list):
        return text
    inner = indent + " "
    if isinstance(value, dict):
        lines = [f"{inner}{json.dumps(key)}: {json_lines(item, inner)}" for key, item in value.items()]
    else:
        lines = [inner + json_lines(item, inner) for item in value]
    return text[0] + "\n" + ",\n".join(lines) + "\n" + indent + text[-1]


def main(name):
    release = Release(Path(__file__).resolve().with_name(name))
    assert not (release.folder / "store.sql").exists(), f"{name} has been recorded already."
    for variable in [variable for variable in os.environ if variable.startswith(("STAGEWARD_", "NCCL_"))]:
        del os.environ[variable]
    os.environ["OMP_NUM_THREADS"] = "1"
    os.chdir(shutil.copytree(release.folder, release.origin))
    daemons = Daemons(release.origin)
    recorder = Recorder(release, daemons)
    try:
        recorder.record_surface()
        daemons.coordinator()
        daemons.agents(b=4)
        recorder.record_checkpoints()
        recorder.record_ended_jobs()
        daemons.client.drain("b")
        daemons.agents(a=2)
        recorder.record_open_jobs()
        daemons.end_all()  # The coordinator is killed first, so it learns nothing of the agents' end.
        recorder.record_store()
        recorder.record_answers()
    finally:
        daemons.end_all()
        shutil.rmtree(release.origin)


if __name__ == "__main__":
    main(*sys.argv[1:])
