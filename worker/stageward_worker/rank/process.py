"""A rank's process. It carries out one order at a time, and a new order aborts the last."""

import faulthandler
import gc
import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from stageward.addresses import Address
from stageward.spec.job import Job
from stageward.spec.sizes import JobSize, at_size
from stageward_proto import control_pb2 as pb
from stageward_proto.output_folder import PRIVATE
from stageward_proto.phases import Phase
from stageward_proto.timing import QUICK_REPORT_INTERVAL_S, REPORT_INTERVAL_S
from stageward_worker import private_torch
from stageward_worker.interprocess.step_marker import StepMarker
from stageward_worker.rank.comm.backends.base import Backend
from stageward_worker.rank.comm.cancellation import Aborted, Cancellation
from stageward_worker.rank.comm.devices import choose_device, come_to_rest, configure_nccl, open_backend
from stageward_worker.rank.comm.faults import with_faults
from stageward_worker.rank.comm.host_group import HostGroup, Rendezvous
from stageward_worker.rank.comm.process_groups import refuse_process_groups
from stageward_worker.rank.failures import failure_of
from stageward_worker.rank.monitoring.compiling import report_compiling
from stageward_worker.rank.monitoring.progress import Progress
from stageward_worker.rank.monitoring.reporter import Reporter
from stageward_worker.rank.orders import Orders
from stageward_worker.rank.parallel.tensor import TensorGroup
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.findings import Findings
from stageward_worker.rank.probe import probe, probing_ranks
from stageward_worker.rank.speed.model import FastModel
from stageward_worker.rank.state.snapshots import Snapshots
from stageward_worker.rank.storage.manifests import find_checkpoint, passed_over
from stageward_worker.rank.storage.output import check_output
from stageward_worker.rank.storage.reruns import position_to_go_on_from
from stageward_worker.rank.storage.retries import read_patiently
from stageward_worker.rank.storage.settings import DATA, settings_of
from stageward_worker.rank.storage.tensorboard import check_tensorboard
from stageward_worker.rank.training.attempt import Attempt
from stageward_worker.rank.training.rank_state import RankState
from stageward_worker.rank.training.resuming import earlier_plan
from stageward_worker.rank.training.saving import Saving
from stageward_worker.rank.training.snapshot_needs import agree_on_snapshots
from stageward_worker.snapshots.copies import Copier
from stageward_worker.snapshots.slots import Slots
from stageward_worker.tensors.seeds import Seeds
from stageward_worker.workloads.loading import load_workload
from stageward_worker.workloads.start import Start


class Rank:
    """What a rank's process does on each order, and what it keeps from one to the next."""

    def __init__(self, agent: Connection, marker: StepMarker, snapshot_files: Sequence[int], host: str) -> None:
        self._agent = agent
        self._marker = marker
        self._host = host
        assignment = pb.Assignment.FromString(agent.recv_bytes())
        self._assignment = assignment
        os.environ.update(assignment.environment)
        torch.set_num_threads(assignment.threads)
        with suppress(OSError):
            os.chdir(assignment.folder)
        self._job = Job.model_validate_json(assignment.job_json)
        self._context: RankContext | None = None
        self._has_tried_torch = False
        self._rendezvous: Rendezvous | None = None
        self._cancellation = Cancellation()
        """That of the order under way."""
        interval_s = QUICK_REPORT_INTERVAL_S if self._job.pipeline.allow_unsafe else REPORT_INTERVAL_S
        self._reporter = Reporter(Progress(pb.Order()), agent.send_bytes, interval_s)
        problems = self._reporter.storage_problems
        self._copier = Copier(assignment, self._note_copy)
        snapshots = Snapshots(Slots(snapshot_files), problems, self._copier)
        self._rank_state = RankState(assignment.job, snapshots, storage_problems=problems, stop=assignment.stop)
        faulthandler.enable()  # A crash in C code leaves its Python stack in the log.
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: self._stop())

    def serve(self) -> None:
        orders = Orders(self._agent, self._reporter, self._take_note_of, self._carry_out, self._prepare_thread)
        orders.serve(self._assignment)

    def _take_note_of(self, assignment: pb.Assignment) -> None:
        self._copier.assignment = assignment
        if assignment.stop:
            self._stop()

    def _stop(self) -> None:
        self._rank_state.stop = True
        self._reporter.told_to_stop = True

    def _prepare_thread(self) -> None:
        """Prepare a new thread to carry out orders, in place of one that is stuck in the workload."""
        torch.set_num_threads(self._assignment.threads)
        if self._context:
            choose_device(self._job.device, self._assignment.slot)

    def _carry_out(self, order: pb.Order, cancellation: Cancellation) -> None:
        """Run one order and report its outcome. After a failure, wait for the coordinator's next order."""
        self._cancellation = cancellation
        progress = Progress(order, self._marker)
        progress.note(result=self._rank_state.result)
        self._reporter.progress = progress
        if order.rendezvous:
            host, port = Address.parse(order.rendezvous)
            os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
        try:
            if order.kind == pb.Order.PROBE:
                self._probe(order, progress, cancellation)
            elif order.kind == pb.Order.TRAIN:
                self._train(order, progress, cancellation)
            elif order.kind in (pb.Order.SAVE, pb.Order.CONVERT):
                self._save(order, progress, cancellation)
            else:
                self._quiesce(order, progress)
        except (Aborted, Exception) as error:
            # An error that follows an abort is not reported, since queued kernels then compute on garbage.
            if isinstance(error, Exception) and not cancellation.cancelled:
                progress.note(failure=failure_of(error))
                self._reporter.hurry()
            # Queued kernels may still use the attempt's tensors, which only the exception now keeps alive.
            cancellation.wait()
            self._come_to_rest()
            return
        progress.phase = Phase.IDLE
        progress.note(
            done=True,
            held=self._rank_state.held_state(),
            rendezvous=self._rendezvous.address if self._rendezvous else "",
        )

    def _quiesce(self, order: pb.Order, progress: Progress) -> None:
        self._come_to_rest()
        if order.take_snapshot:
            progress.phase = Phase.SNAPSHOTTING
            self._rank_state.secure()
        # Closing the last attempt's store releases whatever still waits in it, on any rank.
        self._rendezvous = Rendezvous(self._host) if self._assignment.rank == 0 else None

    def _note_copy(self, problem: str) -> None:
        if problem:
            self._reporter.storage_problems.note(pb.StorageProblem.COPY, problem)
        else:
            self._reporter.storage_problems.clear(pb.StorageProblem.COPY)

    def _come_to_rest(self) -> None:
        """Wait until the device is idle and the snapshot under way, if any, is whole."""
        if self._context:
            come_to_rest(self._context.device)
        self._rank_state.snapshots.finish()

    def _workload_start(self, device: torch.device) -> Start:
        def tell(work: Phase, share_done: float | None) -> None:
            self._cancellation.check()
            self._reporter.progress.advance(work, share_done)

        job = self._job
        assert job.output
        position = read_patiently(lambda: position_to_go_on_from(job)) if job.workload.huggingface else {}
        shared = Path(job.output, PRIVATE, f"decided-{self._assignment.job}")
        return Start(Path(self._assignment.code_folder), position, shared, tell, device)

    def _load(self) -> RankContext:
        """Return the context. The first call chooses the device and builds the workload."""
        if self._context is None:
            job = self._job
            device = choose_device(job.device, self._assignment.slot)
            if device.type == "cuda":
                configure_nccl(self._host)
            self._try_torch()
            seeds = Seeds(job.seed, device)
            seeds.all_for("workload")
            group = TensorGroup(job.topology.tensor(self._assignment.rank), job.tensor_parallel.ranks)
            workload = load_workload(job, self._workload_start(device))
            self._rank_state.settings = settings_of(job, Path(self._assignment.code_folder))
            self._context = RankContext(job, workload, device, seeds, self._assignment.rank, group)
        return self._context

    def _try_torch(self) -> None:
        """This may start CUDA, so it comes after the choice of the device."""
        if not self._has_tried_torch:
            private_torch.try_all()
            refuse_process_groups()
            report_compiling(lambda: self._reporter.progress)
            self._has_tried_torch = True

    def _context_for(self, order: pb.Order) -> RankContext:
        """Return the context with the order's findings and numbers of ranks. The workload knows only the full ones."""
        findings = Findings.model_validate_json(order.findings_json or "{}")
        context = replace(self._load(), findings=findings, recomputed_layers=frozenset(order.memory.recomputed_layers))
        if findings.outline:
            context.workload.adopt(findings.outline)
        if not order.HasField("size"):
            return context
        size = JobSize(order.size.pipeline_ranks, order.size.data_ranks)
        return replace(context, job=at_size(self._job, size), submitted=self._job)

    def _connect(
        self, size: int, order: pb.Order, progress: Progress, cancellation: Cancellation
    ) -> tuple[Backend, HostGroup]:
        """Connect to the others among the job's first `size` ranks, and open a back end for this order."""
        device = self._load().device
        progress.phase = Phase.CONNECTING
        key = self._copier.assignment.peer_key
        hosts = HostGroup(self._assignment.rank, size, self._host, order, progress, cancellation, key)
        pipeline = self._job.pipeline
        backend = open_backend(
            device, hosts, progress, cancellation, lockstep=pipeline.allow_unsafe, max_ctas=pipeline.max_ctas
        )
        return backend, hosts

    def _probe(self, order: pb.Order, progress: Progress, cancellation: Cancellation) -> None:
        job = self._job
        rank = self._assignment.rank
        assert job.output
        check_output(Path(job.output), self._assignment.job, goes_on=job.resume is True)
        if rank == 0:
            progress.note(earlier_plan_json=earlier_plan(job))
            if job.resume_path:
                self._resolve_resume_path(Path(job.resume_path), progress)
            if job.tensorboard:
                check_tensorboard()
        context = self._load()
        if rank < probing_ranks(job):
            backend, hosts = self._connect(probing_ranks(job), order, progress, cancellation)
            progress.phase = Phase.PROBING
            findings, costs = probe(context, backend, hosts, progress, cancellation)
            progress.note(costs_json=costs.model_dump_json() if costs else "")
            if rank == 0:
                progress.note(findings_json=findings.model_dump_json(exclude={"warnings"}), warnings=findings.warnings)

    def _resolve_resume_path(self, resume: Path, progress: Progress) -> None:
        """Tell the coordinator which checkpoint the job's `resume` means, so that all attempts use the same."""
        checkpoint = read_patiently(lambda: find_checkpoint(resume))
        progress.note(resume_checkpoint=str(checkpoint))
        for damage in read_patiently(lambda: passed_over(resume, checkpoint)):
            self._rank_state.storage_problems.add(pb.StorageProblem.DAMAGE, damage)

    def _train(self, order: pb.Order, progress: Progress, cancellation: Cancellation) -> None:
        rank_state = self._rank_state
        if rank_state.model is None:
            rank_state.model = FastModel.of_program(self._context_for(order), order.program)
        context = rank_state.model.context
        if context.findings.data_digest:
            rank_state.settings[DATA] = context.findings.data_digest
        gc.collect()  # The last attempt's buffers and groups are in reference cycles, which only a collection frees.
        with progress.traffic.finding_sockets():
            backend, hosts = self._connect(context.job.world_size, order, progress, cancellation)
            agree_on_snapshots(rank_state.snapshots, rank_state.model, order.memory, self._copier.assignment, hosts)
            backend = with_faults(backend, self._job.faults, progress)
            attempt = Attempt(rank_state, order, backend, hosts, progress, self._reporter)
        attempt.run()

    def _save(self, order: pb.Order, progress: Progress, cancellation: Cancellation) -> None:
        size = int(self._assignment.environment["WORLD_SIZE"])
        progress.phase = Phase.CONNECTING
        hosts = HostGroup(self._assignment.rank, size, self._host, order, progress, cancellation)
        saving = Saving(self._rank_state, self._job, order, hosts, progress)
        if order.kind == pb.Order.SAVE:
            saving.save_held_state()
        else:
            saving.convert_snapshot(Path(self._assignment.code_folder))
