"""Runs a whole model's own forward on the rehearsal's data, and leaves the model as it was."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from stageward_worker.rank.own_forward.outer_state import OuterState
from stageward_worker.rank.own_forward.walk import LayerWalk, watched_modules
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.model.model import evaluation_mode
from stageward_worker.rank.pipeline.stages.batch import Batch
from stageward_worker.rank.pipeline.stages.stage import autocast_for
from stageward_worker.rank.rehearsal.whole_model.recording import FROM_INPUTS, ForwardRecorder, Recording
from stageward_worker.rank.rehearsal.whole_model.streaming import StreamedModel
from stageward_worker.rank.state.objects import save_outside_state
from stageward_worker.workloads.whole.workload import WholeModelWorkload


class Case(NamedTuple):
    """One micro-batch of a step or of an evaluation."""

    batch: Batch
    microbatch: int
    after: "Case | None" = None
    """The one that has to come first, if this cannot run on the model as it was built."""


class ModelRuns:
    """The runs of one model."""

    def __init__(self, workload: WholeModelWorkload, context: RankContext) -> None:
        self.workload = workload
        self.context = context
        self.state = OuterState(workload.model, [workload.source], copies_tensors=True)
        """Here it covers the parts too."""
        self._outside_state = save_outside_state(workload.source)
        self.bits = {name: FROM_INPUTS << number for number, name in enumerate(workload.tensors.originals, 1)}

    @contextmanager
    def undoing(self) -> Iterator[None]:
        self._outside_state = self._outside_state.renewed()  # It has the model's values, if the workload keeps that.
        try:
            with self.state.undoing():
                yield
        finally:
            self._outside_state.put_back(compare=True)

    def data(self, case: Case) -> tuple[Any, Any]:
        """Return the inputs and the target, on the device."""
        assert case.batch.read
        inputs, target = case.batch.read(case.microbatch)
        return case.batch.upload(inputs), case.batch.upload(target)

    def forward(self, case: Case, on_layer: Callable[[int], None] = lambda layer: None) -> float:
        """Return the loss of the model's own forward, and leave what that changes. The layers have to be outlined."""
        workload = self.workload
        inputs, target = self.data(case)
        self.context.seeds.all_for("outline", case.microbatch)
        streamed = StreamedModel(workload.model, workload.tensors)
        with streamed.in_place(), in_mode_of(case, workload.model), autocast_for(self.context):
            output = LayerWalk(workload.chain, watched_modules(workload.chain), on_layer).run(inputs)
            return float(workload.loss(output, target)[0].detach())

    def record(self, case: Case) -> Recording:
        with self.undoing():
            if case.after:
                self.record_and_leave(case.after)
            with self.state.undoing():
                recording = self.record_and_leave(case)
            recording.changes = self.state.changes
            if recording.has_shared_a_constant:
                self._excuse_caches(recording, case)
        return recording

    def _excuse_caches(self, recording: Recording, case: Case) -> None:
        """A module that shares nothing once the outside state is warm has only filled a cache, as any stage can."""
        sharing = {call.name for call in self.record_and_leave(case).calls if not call.is_opaque}
        for call in recording.calls:
            call.is_opaque |= call.name not in sharing

    def record_and_leave(self, case: Case) -> Recording:
        """Record a forward, and leave what it changes in Python objects."""
        workload = self.workload
        inputs, target = self.data(case)
        self.context.seeds.all_for("outline", case.microbatch)
        streamed = StreamedModel(workload.model, workload.tensors)
        with streamed.in_place(), in_mode_of(case, workload.model), autocast_for(self.context):
            recorder = ForwardRecorder(workload.model, streamed, self.bits)
            recording = recorder.record(inputs, lambda output: workload.loss(output, target)[0].detach())
        recording.written_buffers = streamed.written_buffers
        return recording


@contextmanager
def in_mode_of(case: Case, module: nn.Module) -> Iterator[None]:
    """Evaluate if the case is an evaluation's. Nothing is compiled, which would take long and hide the calls."""
    mode = nullcontext() if case.batch.training else evaluation_mode([module])
    with mode, torch.compiler.set_stance("force_eager"):
        yield
