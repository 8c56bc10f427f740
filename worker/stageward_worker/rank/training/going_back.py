"""Gives up the state that is in doubt, so that neither this job nor a later one can go on from it."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NoReturn

import torch

from stageward.checkpoint_names import CHECKPOINTS, checkpoints_in
from stageward_proto import control_pb2 as pb
from stageward_worker.rank.storage.retries import read_patiently
from stageward_worker.rank.storage.saver import report_checkpoints
from stageward_worker.rank.training.context import AttemptContext

_START_OVER_STEPS = 512
"""A job whose checkpoints are all in doubt begins again, if that costs no more steps than these."""


class StateInDoubt(Exception):
    """The ranks have given up their state, and need the coordinator to restart them from an earlier one."""

    def __init__(self, corruption: pb.Corruption) -> None:
        super().__init__(corruption.text)
        self.corruption = corruption


def choose_state(held: Collection[int], start: int | None, sound_steps: Sequence[int], step: int) -> int:
    """Return the step to go back to from `step`: the newest before the surest of the `sound_steps` that has any.

    `held` are the steps of the checkpoints and snapshots. `start` is that of the job's start, if it can begin again.
    """
    within_reach = set(held)
    if start is not None and (not held or step - start <= _START_OVER_STEPS):
        within_reach.add(start)
    for sound_step in sound_steps:
        sound = [candidate for candidate in within_reach if candidate <= sound_step]
        if sound:
            return max(sound)
    return min(within_reach, default=0)


class GoingBack:
    """All ranks make the same call."""

    def __init__(self, attempt: AttemptContext) -> None:
        self._attempt = attempt
        doubts = attempt.order.doubts
        self._began_after = doubts.began_after if doubts.HasField("began_after") else attempt.model.step

    def before(self, corruption: pb.Corruption, sound_steps: Sequence[int]) -> NoReturn:
        """`sound_steps` are those after which the state was probably right, from the surest to the latest."""
        attempt = self._attempt
        sound_steps = [max(step, self._began_after) for step in sound_steps]
        can_begin_again = self._began_after == 0 or bool(attempt.order.resume_checkpoint)
        start = self._began_after if can_begin_again else None
        corruption.sound_step = sound_steps[-1]
        corruption.back_to = choose_state(self._held_steps(), start, sound_steps, corruption.step)
        attempt.rank_state.distrust_after(corruption.back_to)
        if attempt.hosts.rank == 0:
            self._clear_output(corruption.back_to)
        attempt.hosts.gather("giving up the state in doubt", torch.zeros(1))
        raise StateInDoubt(corruption)

    def _held_steps(self) -> set[int]:
        """Return the steps of the checkpoints, and of the snapshots that all ranks have."""
        attempt = self._attempt
        snapshots = attempt.rank_state.snapshots
        snapshots.finish()
        checkpoints = list(self._checkpoints()) if attempt.hosts.rank == 0 else []
        by_rank = attempt.hosts.gather_json("giving up the state in doubt", (snapshots.held_steps(), checkpoints))
        whole_snapshots = set.intersection(*(set(steps) for steps, _ in by_rank))
        return whole_snapshots.union(*(steps for _, steps in by_rank))

    def _clear_output(self, last_step: int) -> None:
        """Remove what is newer from the output folder. The newest checkpoint is only set aside, for people to judge."""
        attempt = self._attempt
        in_doubt = [path for step, path in sorted(self._checkpoints().items()) if step > last_step]
        if in_doubt:
            attempt.output.set_aside(in_doubt.pop())
        for path in in_doubt:
            attempt.output.discard(path)
        assert attempt.rank_state.results
        attempt.rank_state.results.take_back_after(last_step)
        report_checkpoints(attempt.output, attempt.progress)

    def _checkpoints(self) -> dict[int, Path]:
        return read_patiently(lambda: checkpoints_in(self._attempt.output.folder / CHECKPOINTS))
