"""Refuses a loss that changes a whole model, since only the last stage's copy would have the change."""

from collections.abc import Iterator
from contextlib import contextmanager

from stageward.spec.checks import Check
from stageward_worker.rank.state.objects import save_shared_with_model
from stageward_worker.workloads.whole.chain import ModelChain


class LossChanges:
    """Watches the objects that both the model and the workload or a global refer to. Mostly there are few or none."""

    def __init__(self, chain: ModelChain) -> None:
        job = chain.job
        is_checked = job.pipeline.ranks > 1 and Check.SIDE_CHANNELS not in job.waive
        self._saved = save_shared_with_model(chain.model if is_checked else None, chain.source)

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """Call the loss within this."""
        self._saved = self._saved.renewed()
        yield
        for change in self._saved.writes():
            raise Check.SIDE_CHANNELS.refusal(
                f"workload: loss() changes {change}, which is part of the model, but only the last stage would see "
                "that. Change it in microbatch(), by the step, or keep it in the workload object alone."
            )
