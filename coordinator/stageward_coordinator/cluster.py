"""The leader's view of everything: nodes, jobs and alerts, and the queue that joins them."""

import asyncio
import hashlib
import os
import secrets
from itertools import groupby

from stageward.errors import BadInput
from stageward.job import MAX_JOB_BYTES, Job
from stageward_coordinator.alerts.registry import Alerts
from stageward_coordinator.jobs.history import History
from stageward_coordinator.jobs.stored import JobSpec, Run, StoredJob
from stageward_coordinator.jobs.supervisor import Supervisor
from stageward_coordinator.nodes.registry import Node, Nodes
from stageward_coordinator.pipeline.plans import admit
from stageward_coordinator.records import JobRecord
from stageward_coordinator.store import StoreAway
from stageward_coordinator.store.write_behind import WriteBehind
from stageward_proto import control_pb2 as pb
from stageward_proto.timing import AwakeClock, wait_at_most

MAX_OPEN_JOBS = 1000
KEPT_ENDED_JOBS = 200
_TICK_S = 0.4


class Conflict(BadInput):
    """A request that is well formed, but at odds with the state of things."""


class Cluster:
    def __init__(self, writer: WriteBehind, epoch: int) -> None:
        self.writer, self.epoch = writer, epoch
        self._clock = AwakeClock()
        self.nodes = Nodes(writer, self._clock)
        self.alerts = Alerts(writer)
        self.jobs = {stored.record.id: stored for stored in StoredJob.load_all(writer)}
        """Oldest first."""
        self.supervisors: dict[str, Supervisor] = {}
        """Of the jobs that have not ended."""
        self._submitting = asyncio.Lock()
        self._news = asyncio.Event()

    async def take_up_jobs(self) -> None:
        for id, stored in self.jobs.items():
            if not stored.record.ended:
                self.supervisors[id] = Supervisor(stored, self.nodes, self.alerts, self._clock)
                await self.supervisors[id].take_up()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            for supervisor in self.supervisors.values():
                self._tasks.create_task(self._supervise(supervisor))
            while True:
                self._clock.now()
                self._hand_out_seats()
                await wait_at_most(self._news, _TICK_S)
                self._news.clear()

    async def submit(self, job: Job, folder: str, key: str | None = None) -> JobRecord:
        """Returns once the job is durable. `folder` is where relative paths start."""
        digest = hashlib.sha256(f"{folder} {job.model_dump_json()}".encode()).hexdigest()
        async with self._submitting:
            for stored in self.jobs.values():
                if key and stored.spec.idempotency_key == key:
                    if stored.spec.digest != digest:
                        raise Conflict(
                            f"That idempotency key belongs to another job, {stored.record.id}. Use a new one."
                        )
                    return stored.record
            id = secrets.token_hex(6)
            job = job.model_copy(update={"output": job.output or os.path.join("out", id)})
            job, given_plan = await asyncio.to_thread(lambda: admit(job.anchored(folder, os.path.exists)))
            self._check_room_for(job)
            assert job.output
            record = JobRecord(id=id, name=job.name, steps=job.steps, ranks=job.world_size, output=job.output)
            spec = JobSpec(job=job, folder=folder, idempotency_key=key, digest=digest, given_plan=given_plan)
            stored = StoredJob(self.writer, record, spec, Run(), History())
            stored.save()
            stored.save_spec()
            try:
                await self.writer.flush()
            except StoreAway:
                stored.delete()
                raise
            self.jobs[id] = stored
            self.supervisors[id] = Supervisor(stored, self.nodes, self.alerts, self._clock)
            self._tasks.create_task(self._supervise(self.supervisors[id]))
            self._hand_out_seats()
            return record

    def delete(self, stored: StoredJob) -> None:
        """Forget a job. Its output stays."""
        if not stored.record.ended:
            raise Conflict(f"Job {stored.record.id} is {stored.record.state}. Stop it first.")
        del self.jobs[stored.record.id]
        stored.delete()
        self.alerts.forget_job(stored.record.id)

    def attach(self, hello: pb.Node) -> Node:
        self._news.set()
        return self.nodes.attach(hello)

    def hear(self, node: Node, heartbeat: pb.Heartbeat) -> None:
        node.hear(heartbeat)
        for job, lines in groupby(heartbeat.lines, key=lambda line: line.job):
            if stored := self.jobs.get(job):
                stored.history.add_lines((line.rank, line.text) for line in lines)
        for process, assignment in node.assignments.items():
            supervisor = self.supervisors[assignment.job]
            supervisor.news.set()
            if assignment.rank == 0 and (state := node.states.get(process)) and state.history:
                supervisor.recorder.steps(state.history)
        for state in heartbeat.processes:
            if state.timeline_json and (source := node.assignments.get(state.process)):
                self.jobs[source.job].history.add_timeline(source.rank, state.timeline_json)

    def _check_room_for(self, job: Job) -> None:
        if len(job.model_dump_json(exclude={"files"})) > MAX_JOB_BYTES:
            raise BadInput(f"Without its files, a job may hold {MAX_JOB_BYTES >> 20} MiB. Put the rest in a file.")
        if len(self.supervisors) >= MAX_OPEN_JOBS:
            raise Conflict(f"There are {MAX_OPEN_JOBS} open jobs, which is the limit. Wait, or stop some.")
        for id, supervisor in self.supervisors.items():
            if supervisor.stored.record.output == job.output:
                raise Conflict(f"output: job {id} is using {job.output}. Choose another folder.")

    async def _supervise(self, supervisor: Supervisor) -> None:
        await supervisor.supervise()
        del self.supervisors[supervisor.stored.record.id]
        supervisor.stored.drop_upload()
        for stored in [stored for stored in self.jobs.values() if stored.record.ended][:-KEPT_ENDED_JOBS]:
            self.delete(stored)
        self._news.set()

    def _hand_out_seats(self) -> None:
        """Whole jobs, in order. One that the cluster could not hold even if idle keeps nobody waiting."""
        ahead = None
        for id, supervisor in self.supervisors.items():
            placement, record = supervisor.placement, supervisor.stored.record
            if record.ended or not (needed := len(placement.vacancies())):
                continue
            free = placement.room(lambda node: len(node.free_slots()))
            if needed <= free and (
                placement.seats or not ahead
            ):  # One that holds slots must not wait for one that needs them.
                supervisor.seat()
                continue
            total = placement.room(lambda node: node.record.slots)
            wanted = f"{needed} {'GPU ' if placement.job.device == 'cuda' else ''}slot{'s' if needed > 1 else ''}"
            if record.state == "recovering":
                reason = f"Waiting for a spare node: it needs {wanted}, and {free} are free."
            elif placement.job.device == "cuda" and not any(node.record.gpus for node in self.nodes):
                reason = (
                    f"Waiting for a node with GPUs: it has 'device: cuda' and needs {wanted}, and no node has a GPU."
                )
            elif total < record.ranks:
                reason = f"Waiting for nodes: it needs {wanted}, and the cluster has {total}."
            else:
                reason = f"Waiting behind job {ahead}." if ahead else f"Waiting for {wanted}; {free} are free."
            supervisor.recorder.state(record.state, reason)
            ahead = ahead or (id if total >= record.ranks else None)
