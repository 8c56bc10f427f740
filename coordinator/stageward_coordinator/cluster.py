"""The leader's view of everything: nodes, jobs and alerts, and the queue that joins them."""

import asyncio
import logging
import os
import secrets
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any

from stageward.errors import BadInput
from stageward.spec.job import MAX_JOB_BYTES
from stageward.spec.script_job import AnyJob, ScriptJob
from stageward_coordinator.pipeline.admission import admit
from stageward_coordinator.pipeline.job import PipelineJob
from stageward_coordinator.pipeline.plans import PlanNotes
from stageward_coordinator.records import JobRecord
from stageward_coordinator.script.job import ScriptKind
from stageward_coordinator.storage import touching_storage
from stageward_coordinator.store import StoreAway
from stageward_coordinator.store.lease import Lease
from stageward_coordinator.store.write_behind import WriteBehind
from stageward_coordinator.submission import JobSpec
from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.alerts.registry import Alerts
from stageward_coordinator.watchdog.jobs.commands import End
from stageward_coordinator.watchdog.jobs.job_alerts import JobAlerts
from stageward_coordinator.watchdog.jobs.kind import JobKind
from stageward_coordinator.watchdog.jobs.left_checkpoints import LeftCheckpoints
from stageward_coordinator.watchdog.jobs.queue import hand_out_slots, site_check_before
from stageward_coordinator.watchdog.jobs.recorder import Recorder
from stageward_coordinator.watchdog.jobs.retention import Retention
from stageward_coordinator.watchdog.jobs.stored import StoredJob
from stageward_coordinator.watchdog.jobs.successors import follow_successors
from stageward_coordinator.watchdog.jobs.supervisor import Supervisor
from stageward_coordinator.watchdog.nodes import quarantine
from stageward_coordinator.watchdog.nodes.registry import Node, Nodes
from stageward_proto import control_pb2 as pb
from stageward_proto.timing import AwakeClock, wait_at_most

MAX_OPEN_JOBS = 1000
_TICK_S = 0.4
_TIDY_EVERY_S = 2
_HISTORY_KEPT_S = 30
_GO_ON = "Any ranks that it still has are told to save and stop. Submit it again with 'resume: true' to go on."

log = logging.getLogger(__name__)


class Conflict(BadInput):
    """A request that is well formed, but at odds with the state of things."""


class Cluster:
    """All that a coordinator holds for one term as the leader. The REST routes and the agents' streams act on it."""

    def __init__(self, writer: WriteBehind, lease: Lease, epoch: int, retention: Retention) -> None:
        self.writer = writer
        self._lease = lease
        self.epoch = epoch
        self._retention = retention
        self._clock = AwakeClock()
        self.nodes = Nodes(writer, self._clock)
        self.alerts = Alerts(writer)
        self.jobs = {stored.record.id: stored for stored in StoredJob.load_all(writer)}
        """Every job by its id, oldest first."""
        self.supervisors: dict[str, Supervisor] = {}
        """One for each job that has not ended, by the job's id."""
        self.left_checkpoints = LeftCheckpoints()
        self.has_spares = True
        """Whether other nodes can ever attach. A job that needs one fails at once if not."""
        self._deleted: deque[str] = deque(maxlen=MAX_OPEN_JOBS)
        self._tidy_at = 0.0
        self._submitting = asyncio.Lock()
        self._news = asyncio.Event()

    @property
    def lease_lapsed(self) -> bool:
        return self._lease.has_lapsed

    async def take_over_jobs(self) -> None:
        alerted = {alert.job for alert in self.alerts.all.values() if alert.state == "firing"}
        for stored in self.jobs.values():
            if stored.record.ended:
                stored.forget_secrets()  # The last leader may not have got to it.
                if stored.record.id in alerted:
                    JobAlerts(stored.record, self.alerts).settle_warnings()
                continue
            await stored.load_history()
            if stored.missing:
                self._give_up(stored, f"The coordinator's store has lost {stored.missing}.")
            else:
                await self._add_supervisor(stored).take_over()

    async def save_all(self) -> None:
        """Write what is stored only now and then, as the last thing of a term."""
        for supervisor in self.supervisors.values():
            supervisor.stored.save()
            supervisor.stored.save_history()
        self.nodes.save_heartbeats(older_than_s=0)
        with suppress(StoreAway):
            await self.writer.flush()

    async def run(self) -> None:
        """Run the supervisors and the queue, until this is cancelled."""
        async with asyncio.TaskGroup() as self._tasks:
            for supervisor in self.supervisors.values():
                self._tasks.create_task(self._supervise(supervisor))
            while True:
                began = self._clock.now()  # It counts only the time in which it is read often enough.
                self.check_quarantines()
                self.nodes.set_pace()
                self.nodes.save_heartbeats()
                self._tidy_up()
                hand_out_slots(self.supervisors.values(), self.nodes)
                self._fail_jobs_without_sound_nodes()
                rest_s = min(_TICK_S, 20 * (self._clock.now() - began))  # Thousands of nodes may be attaching.
                await asyncio.sleep(rest_s)
                await wait_at_most(self._news, _TICK_S - rest_s)
                self._news.clear()

    async def submit(self, job: AnyJob, folder: str, key: str | None = None, code_origin: str = "") -> JobRecord:
        """Check and queue a job, and return once the store has it. `folder` is where relative paths start."""
        digest = job.digest(folder)
        id = secrets.token_hex(6)
        async with self._submitting:
            earlier = self._earlier(key, digest)
            if earlier:
                return earlier
        job, record, notes = await _admit(job, id, folder)
        async with self._submitting:
            earlier = self._earlier(key, digest)
            if earlier:
                return earlier
            self._check_room_for(job)
            spec = JobSpec(job=job, folder=folder, code_origin=code_origin, idempotency_key=key, digest=digest)
            stored = StoredJob(self.writer, record, spec)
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
        self._deleted.append(record.id)
        stored.delete()
        self.alerts.forget_job(record.id)

    def check_quarantines(self) -> None:
        quarantine.check_all(self.nodes)
        self.alerts.resolve_quarantines({node.name for node in self.nodes if node.record.quarantine})

    def attach(self, hello: pb.Node) -> Node:
        self._news.set()
        node = self.nodes.attach(hello)
        node.orphans = [job.id for job in hello.jobs if self._has_lost(job)]
        return node

    def hear(self, node: Node, heartbeat: pb.Heartbeat) -> None:
        """File a heartbeat's log lines, steps and timelines under their jobs, and wake those jobs' supervisors."""
        node.hear(heartbeat)
        if not heartbeat.advances:  # A node with a broken GPU sends no summary.
            self._judge_hardware(node)
        for job, lines in groupby(heartbeat.lines, key=lambda line: line.job):
            stored = self.jobs.get(job)
            if stored and stored.history_used_at is not None:
                stored.history.add_lines((line.rank, line.text) for line in lines)
        for job in {assignment.job for assignment in node.assignments.values()}:
            # Thousands of nodes that only advance would have their job looked at without a pause.
            if not (node.slack_s and job in heartbeat.advances):
                self.supervisors[job].news.set()
        for state in heartbeat.processes:
            if state.history or state.timeline_json:
                self._file_results(node, state)

    def uploaded_files(self, job: str) -> Mapping[str, str]:
        return self.jobs[job].spec.job.files

    def _file_results(self, node: Node, state: pb.ProcessState) -> None:
        assignment = node.assignments.get(state.process)
        if assignment is None:
            return
        if assignment.rank == 0 and state.history:
            self.supervisors[assignment.job].hear_steps(state.history)
        if state.timeline_json:
            self.jobs[assignment.job].history.add_timeline(assignment.rank, state.timeline_json)

    def _judge_hardware(self, node: Node) -> None:
        """Quarantine a node as soon as it tells of a broken GPU. The alert goes to one of its jobs."""
        imposed = quarantine.impose_for_hardware(self.nodes, node)
        if imposed and node.assignments:
            job = next(iter(node.assignments.values())).job
            self.supervisors[job].recorder.alerts.quarantine(node.name, imposed)

    def _fail_jobs_without_sound_nodes(self) -> None:
        """Where no other node can ever come, a job does not wait for one that is quarantined."""
        if self.has_spares:
            return
        problems = [node.record.quarantine.reason for node in self.nodes if node.record.quarantine]
        for supervisor in self.supervisors.values():
            if problems and supervisor.stored.record.waiting_for in ("nodes", "spare_node"):
                supervisor.fail(f"{problems[0]} The job has failed, as it has no other node to run on.")

    def _has_lost(self, running: pb.RunningJob) -> bool:
        """Whether the store has lost a job that an agent runs, which is then recorded. A known job catches up."""
        id = running.id
        supervisor = self.supervisors.get(id)
        if id not in self.jobs and id not in self._deleted:
            record = JobRecord(id=id, name=running.name, steps=0, ranks=0, output=running.output)
            self.jobs[id] = StoredJob(self.writer, record, JobSpec.stand_in())
            self.jobs[id].save_spec()
            self._give_up(self.jobs[id], "The coordinator's store has lost it, though its ranks were still running.")
        elif supervisor:
            supervisor.catch_up(running.attempt)
        return id in self.jobs and self.jobs[id].record.reason.endswith(_GO_ON)

    def _give_up(self, stored: StoredJob, cause: str) -> None:
        log.error("Job %s: %s", stored.record.id, cause, extra={"job": stored.record.id})
        stored.record.checkpoints = None
        Recorder(stored, self.alerts).end(End("failed", f"{cause} {_GO_ON}"))
        stored.forget_secrets()

    def _tidy_up(self) -> None:
        """Forget what is past its retention, and leave the histories that nobody looks at to the store."""
        if time.monotonic() < self._tidy_at:
            return
        self._tidy_at = time.monotonic() + _TIDY_EVERY_S
        follow_successors([each.stored for each in self.supervisors.values()], self.jobs.values(), self.alerts)
        ended = [stored for id, stored in self.jobs.items() if id not in self.supervisors]
        alerted = {alert.job for alert in self.alerts.all.values() if alert.state == "firing"}
        forgotten, without_logs = self._retention.expired((stored.record for stored in ended), alerted)
        for id in without_logs:
            self.jobs[id].drop_logs()
        for id in forgotten:
            self.delete(self.jobs[id])
        for stored in ended:
            if stored.history_used_at is not None and time.monotonic() - stored.history_used_at > _HISTORY_KEPT_S:
                stored.unload_history()

    def _add_supervisor(self, stored: StoredJob) -> Supervisor:
        kind: JobKind[Any]
        if isinstance(stored.spec.job, ScriptJob):
            kind = ScriptKind(stored, self.nodes, self.has_spares)
        else:
            kind = PipelineJob(stored, self.nodes)
        supervisor = Supervisor(stored, kind, self.nodes, self.alerts, self._clock, self._news.set)
        self.supervisors[stored.record.id] = supervisor
        return supervisor

    def _earlier(self, key: str | None, digest: str) -> JobRecord | None:
        """Return the job that was submitted under this idempotency key before, if any."""
        if not key:
            return None
        for stored in self.jobs.values():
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
        follow_successors([supervisor.stored], self.jobs.values(), self.alerts)
        for node in self.nodes:
            node.forget_site_check(site_check_before(supervisor.stored.record.id))
        if supervisor.stored.record.id in self.jobs:
            supervisor.stored.forget_secrets()
        supervisor.stored.history_used_at = time.monotonic()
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
    record.steps = job.steps or 0
    record.output = job.output or ""
    record.checkpoints = None if job.resume is True else []
    record.warnings = [check.waiver for check in dict.fromkeys(job.waive)]
    return job, record, PlanNotes(given_plan=given_plan)
