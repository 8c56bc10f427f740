"""Brings every rank to the step that an attempt goes on from."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from stageward.checkpoint_names import CHECKPOINTS, checkpoints_in
from stageward.errors import BadInput
from stageward.spec.job import Job
from stageward_proto import control_pb2 as pb
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.storage import checkpoints
from stageward_worker.rank.storage.manifests import Damaged, Manifest, damage_of
from stageward_worker.rank.storage.output import MANIFEST, METRICS, PLAN, SETTINGS, Output
from stageward_worker.rank.storage.reruns import Rerun, changed_settings
from stageward_worker.rank.storage.results import Line, ResultFiles
from stageward_worker.rank.storage.retries import read_patiently
from stageward_worker.rank.storage.settings import hash_of
from stageward_worker.rank.training.rank_state import RankState, SnapshotExtra

T = TypeVar("T")


class Resumption(NamedTuple):
    """What an attempt has to know of the place that it goes on from."""

    saved_step: int
    """The step of the newest checkpoint."""
    may_lack_after_step: bool
    """Whether the step may lack its evaluation or its line of metrics."""
    warnings: Sequence[str] = ()


class _Candidate(NamedTuple):
    """A checkpoint that the job could go on from."""

    step: int
    path: str
    is_own: bool
    """Whether it lies in this job's output folder, and not where `resume` points."""


def earlier_plan(job: Job) -> str:
    """Return the plan of the job whose output this one continues, if it had the same settings. Equal bits need it."""
    assert job.output
    with suppress(OSError, ValueError):
        settings = _planned_by(job)
        # Some output folders have the settings themselves, and not their hash.
        if job.resume is True and Path(job.output, SETTINGS).read_text() in (hash_of(settings), settings):
            return Path(job.output, PLAN).read_text()
    return ""


def _planned_by(job: Job) -> str:
    """The settings that a plan depends on."""
    return job.model_dump_json(include={"workload", "pipeline", "tensor_parallel", "data_parallel", "recompute"})


class Resumer:
    """Takes one rank through the start of an attempt, in step with the others."""

    def __init__(self, rank_state: RankState, order: pb.Order, output: Output, hosts: HostGroup) -> None:
        assert rank_state.model
        self._rank_state = rank_state
        self._order = order
        self._output = output
        self._hosts = hosts
        self._model = rank_state.model
        self._state = rank_state.model.state
        self._job = rank_state.model.context.job
        self._loaded: tuple[_Candidate, Manifest] | None = None
        self._damaged: dict[_Candidate, str] = {}
        """The checkpoints that have been passed over, each with what is wrong with it."""

    def resume(self, update: Callable[[pb.Commit], None]) -> Resumption:
        """Return once all ranks hold the state of the same step.

        A rank that lags behind the order's commit rolls forward by `update`, with the gradients that it rank_state. Any
        unfinished step is dropped. Then the order's snapshot is restored, if it names one, and the newest sound
        checkpoint, if that is later still.
        """
        rank_state = self._rank_state
        order = self._order
        is_claimed, listed = self._hosts.gather_json("opening the output", self._look_at_output())[0]
        if is_claimed:
            self._output.check_shared()

        if order.commit.step > self._model.step:
            update(order.commit)
        self._model.discard_step()
        unwritten = self._restore_snapshot() if order.HasField("snapshot") else []
        rank_state.snapshots.forget_after(self._model.step)
        resumption = self._catch_up([_Candidate(*fields) for fields in listed])

        if self._hosts.rank == 0:
            resumption = resumption._replace(warnings=self._check_rerun())
            for candidate, damage in self._damaged.items():
                self._pass_over(candidate, damage)
            self._open_results(unwritten)
        rank_state.restored = True
        rank_state.step_ended_at = rank_state.step_ended_at or time.perf_counter()
        self._hosts.gather("restoring the state", torch.zeros(1))
        return resumption

    def _restore_snapshot(self) -> list[Line]:
        """Load the order's snapshot, and return the lines of metrics in it that had not been written."""
        self._give_up_state()
        rank = self._hosts.rank
        source = self._order.snapshot_sources.get(rank)
        extra: SnapshotExtra = self._rank_state.snapshots.restore(self._state, self._order.snapshot, rank, source)
        return extra.unwritten

    def _check_rerun(self) -> list[str]:
        """Before a job's first step, compare it with the earlier job whose output it continues. Return any warnings."""
        if not self._output.has_anothers_metrics or self._order.WhichOneof("resume_from"):
            return []
        rerun = Rerun(
            self._model.context.workload, self._rank_state.settings, self._loaded[1] if self._loaded else None
        )
        damage = [damage_of(Path(candidate.path), text) for candidate, text in self._damaged.items()]
        rerun.check_model_is_safe(self._output.folder, damage)
        metrics = self._output.folder / METRICS
        if not self._loaded and metrics.exists() and metrics.stat().st_size:
            return [f"The job starts again from step 1, as {self._output.folder} has no sound checkpoint."]
        return rerun.check_settings()

    def _look_at_output(self) -> tuple[bool, list[_Candidate]] | None:
        """On rank 0, claim the output folder. Return whether that worked, and the checkpoints, the best first."""
        if self._hosts.rank != 0:
            return None
        output = self._output
        with suppress(OSError):  # The disk may be full. Each later write tries again, and reports it.
            output.claim()
        own = read_patiently(lambda: checkpoints_in(output.folder / CHECKPOINTS))
        newest = max(own, default=0)
        candidates: list[_Candidate] = []
        for step, path in own.items():
            candidate = _Candidate(step, str(path), is_own=True)
            if step < newest and not (path / MANIFEST).exists():
                self._damaged[candidate] = f"it has no {MANIFEST}"
            else:
                candidates.insert(0, candidate)
        return output.is_claimed, candidates + self._named_by_resume(is_needed=not own)

    def _named_by_resume(self, *, is_needed: bool) -> list[_Candidate]:
        """Return the checkpoint that the `resume` path was resolved to, and the earlier ones if that is an output."""
        named = self._order.resume_checkpoint
        if not named:
            return []
        path = Path(named)
        is_named_directly = path == Path(self._job.resume_path or "").resolve()
        siblings = {} if is_named_directly else read_patiently(lambda: checkpoints_in(path.parent))
        steps = [step for step, sibling in siblings.items() if sibling.name <= path.name]
        if steps:
            return [_Candidate(step, str(siblings[step]), is_own=False) for step in reversed(steps)]
        try:
            return [_Candidate(read_patiently(lambda: Manifest.read(path)).step, named, is_own=False)]
        except Damaged as damage:
            if is_needed and not self._order.WhichOneof("resume_from"):
                raise _unreadable(path, str(damage)) from None
            return []

    def _catch_up(self, candidates: list[_Candidate]) -> Resumption:
        """Load the newest sound checkpoint, if it is ahead of the state.

        A snapshot is taken before its step's evaluation, so a checkpoint of the same step can be ahead of it.
        """
        step = self._model.step
        misses_evaluation = self._order.HasField("snapshot") and self._model.context.evaluates(step)
        for candidate in candidates:
            path = Path(candidate.path)
            if candidate.step < step or (candidate.step == step and not misses_evaluation):
                return Resumption(candidate.step, may_lack_after_step=candidate.step < step)
            try:
                manifest = self._load(path)
            except Damaged as damage:
                if not candidate.is_own and candidate is candidates[-1] and not step:
                    raise _unreadable(path, str(damage)) from None
                self._damaged[candidate] = str(damage)
            else:
                self._loaded = candidate, manifest
                return Resumption(manifest.step, may_lack_after_step=bool(manifest.unfinished_commit))
        return Resumption(0, may_lack_after_step=step > 0)

    def _load(self, checkpoint: Path) -> Manifest:
        """Load a checkpoint. If any rank finds it damaged, all raise `Damaged` before any has changed its state."""
        hosts = self._hosts
        layers = self._model.context.workload.num_layers
        manifest = self._read_together(checkpoint, lambda: Manifest.read(checkpoint))
        if self._job.steps and manifest.step > self._job.steps:
            raise BadInput(f"steps: the checkpoint is already at step {manifest.step}. 'steps' is the total; raise it.")
        self._read_together(checkpoint, lambda: manifest.verify(checkpoint, slice(hosts.rank, None, hosts.size)))
        sections = self._read_together(
            checkpoint,
            lambda: checkpoints.read_entries(self._state, checkpoint, layers, is_verified=bool(manifest.files)),
        )
        self._give_up_state()
        try:
            checkpoints.restore(self._state, checkpoint, manifest, sections)
        except BadInput as refusal:
            changed = ", ".join(changed_settings(manifest, self._rank_state.settings))
            if not changed:
                raise
            raise BadInput(f"{refusal} These settings differ from the checkpoint's: {changed}.") from None
        return manifest

    def _read_together(self, checkpoint: Path, read: Callable[[], T]) -> T:
        """Call `read` on every rank, and raise on all of them if it has failed on any.

        An error of the storage says nothing about the checkpoint, so it is not taken for damage.
        """
        own_damage = ""
        own_error = ""
        try:
            value = read_patiently(read)
        except Damaged as damaged:
            own_damage = str(damaged)
        except OSError as failure:
            own_error = str(failure)
        outcomes = self._hosts.gather_json("reading a checkpoint", (own_damage, own_error))
        damages = [damage for damage, _ in outcomes if damage]
        errors = [error for _, error in outcomes if error]
        if damages:
            raise Damaged(damages[0])
        if errors:
            raise OSError(
                f"Reading the checkpoint {checkpoint} keeps failing ({errors[0]}). If it is lost for good, remove it, "
                "and the job can go on from the one before."
            )
        return value

    def _pass_over(self, candidate: _Candidate, damage: str) -> None:
        """Report a damaged checkpoint, and take it out of the way if it is this job's own."""
        path = Path(candidate.path)
        text = damage_of(path, damage)
        if candidate.is_own:
            with suppress(OSError):
                moved_to = self._clear(path)
                if moved_to:
                    text += f" It is now in {moved_to}."
        self._rank_state.storage_problems.add(pb.StorageProblem.DAMAGE, text)

    def _clear(self, checkpoint: Path) -> Path | None:
        """Remove a checkpoint that was only half written. Set any other aside, and say where."""
        if {MANIFEST, ".metadata"}.isdisjoint(os.listdir(checkpoint)):
            self._output.discard(checkpoint)
            return None
        return self._output.set_aside(checkpoint)

    def _give_up_state(self) -> None:
        self._rank_state.restored = False
        self._model.replay.forget()

    def _open_results(self, unwritten: list[Line]) -> None:
        rank_state = self._rank_state
        output = self._output
        if rank_state.results is None:
            rank_state.results = read_patiently(
                lambda: ResultFiles(output, rank_state.storage_problems, tensorboard=self._job.tensorboard)
            )
            if output.has_anothers_metrics:
                rank_state.results.drop_after(self._model.step)
            if self._loaded and not self._loaded[0].is_own:
                rank_state.results.begin_after(self._model.step)
            rank_state.results.add(PLAN, self._order.plan_json)
            rank_state.results.add(SETTINGS, hash_of(_planned_by(self._model.context.submitted or self._job)))
        rank_state.results.output = output
        rank_state.results.take_up(unwritten)
        rank_state.results.try_to_write()


def _unreadable(checkpoint: Path, damage: str) -> BadInput:
    return BadInput(f"resume: cannot read {checkpoint} ({damage}). Name an earlier checkpoint.")
