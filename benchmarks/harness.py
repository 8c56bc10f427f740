"""Runs a job under Stageward, or under a peer, and returns one line of metrics for each step."""

import json
import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from stageward_cli.local import local_cluster

os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Stageward sets this for its ranks, so every peer gets it too.
logging.getLogger("stageward_coordinator").setLevel(logging.ERROR)

ROOT = Path(__file__).parents[1]


def workload(name, **args):
    return {"python": f"{ROOT}/benchmarks/workloads.py:{name}", "args": args}


def read_lines(path):
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text[: text.rfind("\n") + 1].splitlines()]


@contextmanager
def bench(slots=2):
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // slots)))
    with tempfile.TemporaryDirectory() as folder, local_cluster(slots) as cluster:
        yield Bench(cluster.client, Path(folder))


class Bench:
    def __init__(self, client, folder):
        self.client, self._folder = client, folder

    def scratch(self):
        return Path(tempfile.mkdtemp(dir=self._folder))

    def submit(self, job):
        return self.client.submit({"checkpoint": {"every_steps": 10**9}} | job | {"output": str(self.scratch())})["id"]

    def stageward(self, job):
        self.record = self.client.wait(self.submit(job), poll_s=1)
        assert self.record["state"] == "succeeded", self.record["reason"]
        lines = read_lines(Path(self.record["output"], "metrics.jsonl"))
        shutil.rmtree(self.record["output"])
        return lines

    def torchrun(self, module, job, ranks, *flags, **environment):
        folder = self.scratch()
        (folder / "job.json").write_text(json.dumps(job))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        where = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *where, *flags]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | environment
        with (folder / "log").open("w") as log:
            return subprocess.Popen([*command, "-m", module, folder], cwd=ROOT, env=environment, stderr=log), folder

    def peer(self, module, job, ranks=2, **environment):
        process, folder = self.torchrun(module, job, ranks, **environment)
        assert process.wait() == 0, (folder / "log").read_text()
        return json.loads((folder / "metrics.json").read_text())
