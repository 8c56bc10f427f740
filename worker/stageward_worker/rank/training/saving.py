"""Makes a checkpoint outside of training: when a job ends, or when it has changed its numbers of ranks.

The state comes from the ranks' own memory, or from snapshots. Each snapshot holds its rank's part of a checkpoint, so
any number of processes can share the old ranks out and write their parts, with no model and no GPU.
"""

import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from stageward.checkpoint_names import CHECKPOINTS, checkpoint_name
from stageward.spec.job import Job
from stageward_proto import control_pb2 as pb
from stageward_proto.phases import Phase
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.monitoring.progress import Progress
from stageward_worker.rank.state.copies import CopiesDiffer, Fingerprinted, find_disagreement, fingerprint_copies
from stageward_worker.rank.state.training_state import Use
from stageward_worker.rank.storage import checkpoints
from stageward_worker.rank.storage.manifests import Manifest
from stageward_worker.rank.storage.output import MANIFEST
from stageward_worker.rank.storage.results import Line, ResultFiles
from stageward_worker.rank.storage.retries import keep_writing, write_together
from stageward_worker.rank.storage.saver import report_checkpoints
from stageward_worker.rank.training.rank_state import RankState, SnapshotExtra
from stageward_worker.workloads.loading import import_workload

_PATIENCE_AT_END_S = 10.0
"""For how long a job that is ending waits for its storage."""


class Saving:
    """Carries out one order to save or to convert. If the storage stays full, it gives up and reports that."""

    def __init__(self, rank_state: RankState, job: Job, order: pb.Order, hosts: HostGroup, progress: Progress) -> None:
        self._rank_state = rank_state
        self._job = job
        self._order = order
        self._hosts = hosts
        self._progress = progress
        self._output = rank_state.open_output(job, order.attempt)
        self._step = order.commit.step or order.snapshot.step
        self._staged = self._output.staging / checkpoint_name(self._step)
        self._manifest: Manifest | None = None
        self._fingerprints: dict[int, Fingerprinted] = {}
        """Those of each rank whose part this process has written."""
        progress.step = self._step

    def save_held_state(self) -> None:
        """Save the order's commit, with which a rank that has missed it first catches up."""
        rank_state = self._rank_state
        model = rank_state.model
        assert model
        if self._step > model.state.committed.step:
            rank_state.apply(self._order.commit)
        rank_state.go_back_to_commit()
        extra = rank_state.snapshot_extra(model.state.capture(Use.CHECKPOINT))
        self._save(self._hosts.size, [self._hosts.rank], lambda _: extra)

    def convert_snapshot(self, uploaded: Path) -> None:
        """Make a checkpoint of the order's snapshot. `uploaded` is the folder with the workload's code."""

        def fetch(rank: int) -> SnapshotExtra:
            source = self._order.snapshot_sources[rank]
            try:
                *_, extra = self._rank_state.snapshots.read(self._order.snapshot, rank, source)
            except ModuleNotFoundError:  # The state has an object whose class is the workload's.
                import_workload(self._job, uploaded)
                *_, extra = self._rank_state.snapshots.read(self._order.snapshot, rank, source)
            return SnapshotExtra(*extra)

        ranks = len(self._order.snapshot_sources)
        self._save(ranks, range(self._hosts.rank, ranks, self._hosts.size), fetch)

    def _save(self, ranks: int, own: Iterable[int], extra_of: Callable[[int], SnapshotExtra]) -> None:
        """Write the parts of the `own` ranks among all `ranks`, and have rank 0 publish the whole."""
        hosts = self._hosts
        output = self._output

        def begin() -> None:
            if hosts.rank == 0:
                output.claim()
                shutil.rmtree(self._staged, ignore_errors=True)

        def write_parts() -> None:
            for rank in own:
                self._progress.joined["saved parts"] += 1  # This counts as progress, so each part gets the time limit.
                self._write_part(rank, extra_of(rank))

        def publish() -> None:
            if self._manifest:
                checkpoints.publish(output, self._manifest, ranks, self._job.checkpoint.keep)

        def write() -> None:
            write_together(hosts, "opening the output", begin)
            write_together(hosts, "writing a checkpoint", write_parts)
            self._compare_copies()
            write_together(hosts, "finishing a checkpoint", publish)

        self._progress.phase = Phase.SAVING
        manifest = output.folder / CHECKPOINTS / self._staged.name / MANIFEST
        if not hosts.gather_json("opening the output", manifest.exists())[0]:
            patience_s = _PATIENCE_AT_END_S if self._order.interrupt else self._job.timeouts.checkpoint_s
            what = f"The checkpoint of step {self._step}"
            if not keep_writing(
                hosts, self._rank_state.storage_problems, pb.StorageProblem.CHECKPOINT, what, write, patience_s
            ):
                shutil.rmtree(self._staged, ignore_errors=True)
        if hosts.rank == 0:
            report_checkpoints(output, self._progress)

    def _write_part(self, rank: int, extra: SnapshotExtra) -> None:
        if not extra.part:
            raise OSError("under 'sharding', a layer whose state_dict lacks its parameters is saved only after a step")
        self._fingerprints[rank] = fingerprint_copies(extra.part.copies)
        checkpoints.write_part(extra.part.on_host(), self._staged, rank)
        if rank == 0:
            self._manifest = extra.part.manifest
            self._write_metrics(extra.unwritten)

    def _write_metrics(self, unwritten: list[Line]) -> None:
        """Put the metrics on disk before the checkpoint, with the lines for which there had been no room."""
        results = ResultFiles(
            self._output, self._rank_state.storage_problems, tensorboard=self._job.tensorboard and bool(unwritten)
        )
        if self._output.has_anothers_metrics:
            results.drop_after(unwritten[0]["step"] - 1 if unwritten else self._step)
        results.take_up(unwritten)
        results.write(durably=True)
        self._progress.note(recorded_step=results.last_step)

    def _compare_copies(self) -> None:
        gathered = self._hosts.gather_json("comparing copies", list(self._fingerprints.items()))
        everyone = {rank: fingerprinted for items in gathered for rank, fingerprinted in items}
        disagreement = find_disagreement(everyone)
        if disagreement and not self._fingerprints.keys().isdisjoint(disagreement.odd_ranks):
            raise CopiesDiffer(disagreement.text)
