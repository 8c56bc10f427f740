"""Runs trials on a cluster of its own, and compares each job with an undisturbed one."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from stageward.plans.plan import dump_plan
from stageward_cli.client import ENDED, Record
from stageward_cli.drill.trials import Shape, Trial
from stageward_cli.local import LocalCluster

_PATIENCE_S = 120
_UNBUFFERED_MB = 64
"""The size of a deadlock trial's messages on CUDA. NCCL buffers a smaller send, which then cannot deadlock."""


@dataclass(frozen=True)
class Outcome:
    """The score of one trial: whether its fault was blamed rightly, how soon it was mended, and at what cost."""

    kind: str
    moment: str
    ranks: int
    culprit_right: bool
    false_restarts: int
    false_alarms: int
    """Incidents that no injected fault accounts for, whether or not anything was done about them."""
    weights_equal: bool
    detect_s: float | None
    """The time from the start of the fault to its incident."""
    resume_s: float | None
    """The time from the incident until training went on."""
    steps_lost: int
    incidents: list[str]

    @property
    def passed(self) -> bool:
        return self.culprit_right and self.weights_equal and not self.false_alarms


class Runner:
    """Runs one trial at a time on a local cluster, and scores the incidents and the final weights of its job.

    The weights to expect come from an undisturbed job, which runs once for each `Shape`.
    """

    def __init__(self, cluster: LocalCluster, folder: Path, device: str) -> None:
        self._cluster, self._client, self._folder, self._device = cluster, cluster.client, folder, device
        self._undisturbed = cache(self._run_undisturbed)

    def run(self, trial: Trial) -> Outcome:
        expected_weights = self._undisturbed(trial.shape)
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        message_mb = _UNBUFFERED_MB if trial.kind == "deadlock" and self._device == "cuda" else trial.message_mb
        job = trial.shape.job(folder, self._device, trial.events, message_mb)
        job["faults"] = trial.faults
        if trial.plan:
            (folder / "plan.json").write_text(dump_plan(trial.plan))
            job["pipeline"] |= {"plan": str(folder / "plan.json"), "allow_unsafe": True}
        marker = folder / "event-0-0.json"
        if trial.kind == "node_lost":
            record, lost = self._lose_a_node(job, trial, marker)
        else:
            record, lost = self._finish(self._client.submit(job)["id"]), None
        for node in self._client.nodes():
            self._client.clear_reroute(node["name"])

        incidents = record["incidents"]
        kinds = [trial.preceded_by, trial.kind] if trial.preceded_by else [trial.kind]
        found = [(i["kind"], i["node"] if lost else i["rank"]) for i in incidents[: len(kinds)]]
        right = found == [(kind, lost or trial.rank) for kind in kinds]
        incident = incidents[len(kinds) - 1] if right else {}
        unfounded = incidents[len(kinds) if right else 0 :]
        detected_at, resumed_at = (_seconds(incident.get(key)) for key in ("detected_at", "resumed_at"))
        outcome = Outcome(
            kind=trial.kind,
            moment=trial.moment,
            ranks=trial.shape.ranks,
            culprit_right=right,
            false_restarts=sum(i["action"] != "none" for i in unfounded),
            false_alarms=len(unfounded),
            weights_equal=record["state"] == "succeeded" and _weights(record) == expected_weights,
            detect_s=detected_at and detected_at - json.loads(marker.read_text())["time"],
            resume_s=detected_at and resumed_at and resumed_at - detected_at,
            steps_lost=sum(i["steps_lost"] for i in incidents),
            incidents=[i["explanation"] for i in incidents],
        )
        shutil.rmtree(folder, ignore_errors=True)
        return outcome

    def _run_undisturbed(self, shape: Shape) -> str:
        job = shape.job(Path(tempfile.mkdtemp(dir=self._folder)), self._device, [])
        record = self._finish(self._client.submit(job)["id"])
        if record["state"] != "succeeded":
            raise ChildProcessError(f"An undisturbed job did not succeed: {record['reason']}")
        return _weights(record)

    def _finish(self, id: str) -> Record:
        if not self._wait(lambda: self._client.job(id)["state"] in ENDED):
            self._client.stop(id)
        return self._client.wait(id)

    def _lose_a_node(self, job: dict[str, Any], trial: Trial, marker: Path) -> tuple[Record, str]:
        """Run the job on two new agents, kill one, and return the job's final record and the lost node's name.

        The drill's usual node is drained until the kill, so that it is free to serve as the spare.
        """
        self._wait(lambda: any(node["state"] == "ready" for node in self._client.nodes()))
        spare = next(node["name"] for node in self._client.nodes() if node["state"] == "ready")
        self._client.drain(spare)
        slots = {f"{marker.parent.name}-a": 1, f"{marker.parent.name}-b": trial.shape.ranks - 1}
        lost = list(slots)[bool(trial.rank)]
        with ExitStack() as stack:
            agents = {name: stack.enter_context(self._agent(name, count)) for name, count in slots.items()}
            id = self._client.submit(job)["id"]
            self._wait(marker.exists)
            agents[lost].kill()
            self._client.drain(spare, undo=True)
            return self._finish(id), lost

    @contextmanager
    def _agent(self, name: str, slots: int) -> Iterator[subprocess.Popen[bytes]]:
        command = ["worker", "--coordinator", str(self._cluster.grpc), "--name", name, "--slots", str(slots)]
        # The drill's nodes have the same GPUs, which NCCL allows only if it takes them for different hosts.
        environment = os.environ | {"STAGEWARD_TOKEN": self._cluster.token, "NCCL_HOSTID": name}
        with subprocess.Popen(
            [sys.executable, "-m", "stageward_cli", *command], env=environment, stderr=subprocess.DEVNULL
        ) as agent:
            try:
                yield agent
            finally:
                agent.terminate()

    def _wait(self, condition: Callable[[], bool]) -> bool:
        deadline = time.monotonic() + _PATIENCE_S
        while not (met := condition()) and time.monotonic() < deadline:
            self._cluster.check()
            time.sleep(0.1)
        return met


def _weights(record: Record) -> str:
    return hashlib.sha256(Path(record["output"], "model.safetensors").read_bytes()).hexdigest()


def _seconds(timestamp: str | None) -> float | None:
    return datetime.fromisoformat(timestamp).timestamp() if timestamp else None
