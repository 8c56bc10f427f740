"""Deals with a step whose loss or gradients are not finite: it is skipped if the job allows that, or fails the job."""

from typing import NoReturn

import torch

from stageward_proto import control_pb2 as pb
from stageward_proto.phases import Phase
from stageward_worker.rank.pipeline.checksums import Work
from stageward_worker.rank.pipeline.non_finite import Origin, RankEvidence, find_origin, non_finite_in
from stageward_worker.rank.training.checkpointing import Checkpointing
from stageward_worker.rank.training.context import AttemptContext

_SKIPS_REPORTED = 20


class NonFiniteSteps:
    """Finds with all other ranks where such a step went wrong, and whether training can go on."""

    def __init__(self, attempt: AttemptContext, checkpoints: Checkpointing) -> None:
        self._attempt = attempt
        self._model = attempt.model
        self._hosts = attempt.hosts
        self._progress = attempt.progress
        self._checkpoints = checkpoints

    def skip_or_fail(self, commit: pb.Commit, gradients: list[str]) -> None:
        """Return if the step may be skipped. `gradients` names those of this rank's that are not finite."""
        origin = self._find_origin(commit.step, gradients)
        has_finite_weights = self._model.has_finite_weights()
        if not has_finite_weights:
            self._attempt.rank_state.distrust_after(commit.step - 2)  # The update of the step before has spoiled them.
        can_go_back = self._model.replay.can_go_back() and has_finite_weights
        all_can_go_back = all(self._hosts.gather_json("the commit", can_go_back))
        if commit.skipped > self._attempt.job.skip_non_finite or not all_can_go_back:
            self._fail(origin, can_save=all_can_go_back)
        if origin.rank == self._hosts.rank:
            step = pb.SkippedStep(step=commit.step, cause=origin.cause, place=_place_of(origin))
            skipped = [*self._progress.results.skipped, step]
            self._progress.note(skipped=skipped[-_SKIPS_REPORTED:])

    def _find_origin(self, step: int, gradients: list[str]) -> Origin:
        checksums = self._model.checksums.read()
        replica = self._attempt.connections.replica
        evidence = RankEvidence(
            layers=list(self._model.layers),
            outputs=non_finite_in(checksums, Work.FORWARD, self._hosts.rank),
            output_gradients=non_finite_in(checksums, Work.BACKWARD, self._hosts.rank),
            parameter_gradients=gradients,
            before_sum=replica.non_finite_before_sum() if replica else [],
        )
        gathered = self._hosts.gather_json("finding what is not finite", evidence)
        ranks = list(map(RankEvidence.from_json, gathered))
        return find_origin(ranks, self._attempt.job.topology, step, self._model.context.workload.layer_names)

    def _fail(self, origin: Origin, *, can_save: bool) -> NoReturn:
        """Save the last good state. Then raise on the rank at fault, while the others wait for the abort."""
        self._model.holds_gradients = False
        if can_save and self._model.step > self._checkpoints.last_step:
            self._model.discard_step()
            self._checkpoints.begin()
        self._checkpoints.wait()
        self._hosts.gather("finishing a checkpoint", torch.zeros(1))  # Rank 0 has published it by then.
        self._progress.phase = Phase.COMMITTING
        if origin.rank == self._hosts.rank:
            self._progress.note(non_finite=_place_of(origin))
            raise FloatingPointError(f"{origin.cause} The weights were not updated.")
        self._hosts.wait_for_abort()


def _place_of(origin: Origin) -> pb.LayerPlace:
    return pb.LayerPlace(layer=origin.layer, microbatch=origin.microbatch)
