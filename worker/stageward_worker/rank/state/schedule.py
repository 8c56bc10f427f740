"""Brings the learning-rate scheduler to a checkpoint's step.

A new one is stepped up to there, so that a resume may change the schedule. But one that reads what training changes
would see only its last values on the way. So it is tried before and after those are restored, and if that makes a
difference, it takes its saved state.
"""

from contextlib import suppress

from torch.optim.lr_scheduler import LRScheduler

from stageward.spec.checks import Check
from stageward_worker.rank.state.objects import OptimizerState, SchedulerState, restoring_outside_state
from stageward_worker.workloads.contract import CheckedWorkload


class RateSchedule:
    """One rank's scheduler. That of a built-in workload goes by the step alone, and has no `state`."""

    def __init__(
        self,
        scheduler: LRScheduler,
        state: SchedulerState | None,
        optimizer: OptimizerState,
        workload: CheckedWorkload,
    ) -> None:
        self._scheduler = scheduler
        self.state = state
        self._optimizer = optimizer
        self._workload = workload

    def trial(self, steps: int) -> object:
        """Return what so many steps would make of the scheduler, and undo them."""
        with self._optimizer.undoing_changes(), restoring_outside_state(self._workload.source):
            return self.outcome_of(steps)

    def outcome_of(self, steps: int) -> object:
        """Advance, and return a value that is equal for equal results."""
        assert self.state
        try:
            self.advance(steps)
        except Exception as error:  # What it reads may not be there yet.
            return repr(error)
        return self.state.contents()

    def trial_after_data(self, step: int, steps: int) -> object:
        """The same, with whatever `microbatch` leaves behind in that step."""
        workload = self._workload
        with restoring_outside_state(workload.source):
            if not (workload.has_dataset or Check.DATA in workload.job.waive):
                with suppress(Exception):  # That step's data may be gone, or be on other nodes.
                    workload.microbatch(step, 0)
            return self.trial(steps)

    def advance(self, steps: int) -> None:
        for _ in range(steps):
            self._scheduler.step()
