"""The leader's view of everything: nodes, jobs and alerts, and the queue that joins them."""

import asyncio
import os
import secrets
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from stageward.errors import BadInput
from stageward.job import MAX_JOB_BYTES
from stageward.script_job import AnyJob, ScriptJob
from stageward_coordinator import deadlines
from stageward_coordinator.alerts.registry import Alerts
from stageward_coordinator.jobs.kind import JobKind
from stageward_coordinator.jobs.queue import hand_out_slots
from stageward_coordinator.jobs.stored import JobSpec, StoredJob
from stageward_coordinator.jobs.supervisor import Supervisor
from stageward_coordinator.nodes import quarantine
from stageward_coordinator.nodes.registry import Node, Nodes
from stageward_coordinator.pipeline.admission import admit
from stageward_coordinator.pipeline.job import PipelineJob
from stageward_coordinator.pipeline.plans import PlanNotes
from stageward_coordinator.records import JobRecord
from stageward_coordinator.script.job import ScriptKind
from stageward_coordinator.storage import touching_storage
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
    """All that a coordinator holds for one term as the leader. The REST routes and the agents' streams act on it."""

    def __init__(self, writer: WriteBehind, epoch: int) -> None:
        self.writer, self.epoch = writer, epoch
        self._clock = AwakeClock()
        self.nodes = Nodes(writer, self._clock)
        self.alerts = Alerts(writer)
        self.jobs = {stored.record.id: stored for stored in StoredJob.load_all(writer)}
        """Every job by its id, oldest first."""
        self.supervisors: dict[str, Supervisor] = {}
        """One for each job that has not ended, by the job's id."""
        self.has_spares = True
        """Whether other nodes can ever attach. A job that needs one fails at once if not."""
        self._submitting = asyncio.Lock()
        self._news = asyncio.Event()

    @property
    def lease_lapsed(self) -> bool:
        return self.writer.lease_lapsed

    async def take_over_jobs(self) -> None:
        for stored in self.jobs.values():
            if not stored.record.ended:
                await self._add_supervisor(stored).take_over()

    async def run(self) -> None:
        """Run the supervisors and the queue, until this is cancelled."""
        async with asyncio.TaskGroup() as self._tasks:
            for supervisor in self.supervisors.values():
                self._tasks.create_task(self._supervise(supervisor))
            while True:
                self._clock.now()  # It counts only the time in which it is read often enough.
                self.check_quarantines()
                self.nodes.save_heartbeats()
                hand_out_slots(self.supervisors.values(), self.nodes)
                await wait_at_most(self._news, _TICK_S)
                self._news.clear()

    async def submit(self, job: AnyJob, folder: str, key: str | None = None) -> JobRecord:
        """Check and queue a job, and return once the store has it. `folder` is where relative paths start."""
        digest, id = job.digest(folder), secrets.token_hex(6)
        async with self._submitting:
            if earlier := self._earlier(key, digest):
                return earlier
        job, record, notes = await _admit(job, id, folder)
        async with self._submitting:
            if earlier := self._earlier(key, digest):
                return earlier
            self._check_room_for(job)
            stored = StoredJob(self.writer, record, JobSpec(job=job, folder=folder, idempotency_key=key, digest=digest))
            stored.write_notes(notes)
            stored.save()
            try:
                await self.writer.flush()
            except StoreAway:
                stored.delete()
                raise
            self.jobs[id] = stored
            self._tasks.create_task(self._supervise(self._add_supervisor(stored)))
            hand_out_slots(self.supervisors.values(), self.nodes)
            return record

    def delete(self, stored: StoredJob, *, force: bool = False) -> None:
        """Forget a job. Its output stays. Without `force`, one that is well and not yet told to stop is refused."""
        record = stored.record
        if not record.ended:
            supervisor = self.supervisors[record.id]
            if not (force or supervisor.is_stopping or record.state == "recovering"):
                raise Conflict(f"Job {record.id} is {record.state}. Stop it first, or delete it with force.")
            supervisor.abandon()
        del self.jobs[record.id]
        stored.delete()
        self.alerts.forget_job(record.id)

    def check_quarantines(self) -> None:
        quarantine.check_all(self.nodes)
        self.alerts.resolve_quarantines(still={node.name for node in self.nodes if node.record.quarantine})

    def attach(self, hello: pb.Node) -> Node:
        self._news.set()
        return self.nodes.attach(hello)

    def hear(self, node: Node, heartbeat: pb.Heartbeat) -> None:
        """File a heartbeat's log lines, steps and timelines under their jobs, and wake those jobs' supervisors."""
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

    def uploaded_files(self, job: str) -> Mapping[str, str]:
        return self.jobs[job].spec.job.files

    def _add_supervisor(self, stored: StoredJob) -> Supervisor:
        is_script = isinstance(stored.spec.job, ScriptJob)
        kind: JobKind[Any] = ScriptKind(stored, self.has_spares) if is_script else PipelineJob(stored, self.nodes)
        supervisor = Supervisor(stored, kind, self.nodes, self.alerts, self._clock, self._news.set)
        self.supervisors[stored.record.id] = supervisor
        return supervisor

    def _earlier(self, key: str | None, digest: str) -> JobRecord | None:
        """Return the job that was submitted under this idempotency key before, if any."""
        for stored in self.jobs.values() if key else ():
            if stored.spec.idempotency_key == key:
                if stored.spec.digest != digest:
                    raise Conflict(f"That idempotency key belongs to another job, {stored.record.id}. Use a new one.")
                return stored.record
        return None

    def _check_room_for(self, job: AnyJob) -> None:
        if len(job.model_dump_json(exclude={"files"})) > MAX_JOB_BYTES:
            raise BadInput(f"Without its files, a job may hold {MAX_JOB_BYTES >> 20} MiB. Put the rest in a file.")
        if len(self.supervisors) >= MAX_OPEN_JOBS:
            raise Conflict(f"There are {MAX_OPEN_JOBS} open jobs, which is the limit. Wait, or stop some.")
        for id, supervisor in self.supervisors.items():
            if supervisor.stored.record.output == job.output and not supervisor.stored.record.ended:
                raise Conflict(f"output: job {id} is using {job.output}. Choose another folder.")

    async def _supervise(self, supervisor: Supervisor) -> None:
        await supervisor.run()
        del self.supervisors[supervisor.stored.record.id]
        if supervisor.stored.spec.job.files and supervisor.stored.record.id in self.jobs:
            supervisor.stored.change_job(files={})
        for stored in [stored for stored in self.jobs.values() if stored.record.ended][:-KEPT_ENDED_JOBS]:
            self.delete(stored)
        self._news.set()


async def _admit(job: AnyJob, id: str, folder: str) -> tuple[AnyJob, JobRecord, PlanNotes]:
    """Return the job with its paths and defaults settled, its first record, and the plan that it gives, if any."""
    record = JobRecord(id=id, name=job.name, steps=0, ranks=job.world_size, output="")
    if isinstance(job, ScriptJob):
        job = job.anchored(folder, os.path.exists)
        return job, record.model_copy(update={"kind": "script", "output": job.output or ""}), PlanNotes()
    named = job.model_copy(update={"output": job.output or os.path.join("out", id)})
    try:
        job, given_plan = await touching_storage(
            lambda: admit(named.anchored(folder, os.path.exists)), deadlines.ADMISSION_S
        )
    except TimeoutError:
        raise BadInput(
            f"The coordinator could not read the job's files within {deadlines.ADMISSION_S:g} s. Look at the "
            "storage that they are on."
        ) from None
    record.steps, record.output = job.steps or 0, job.output or ""
    record.checkpoints = None if job.resume is True else []
    record.warnings = [check.waiver for check in dict.fromkeys(job.waive)]
    return job, record, PlanNotes(given_plan=given_plan)
