"""Finds the outside state that is stale on some stages, and refuses a layer that uses it, even with no effect yet."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import nn

from stageward.errors import BadInput
from stageward_worker.private_torch import tree_leaves
from stageward_worker.rank.pipeline.blame import raise_if_internal
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.rehearsal.trial import LayerTrial, TrialResult, layer_name
from stageward_worker.rank.state.objects import (
    Change,
    StaleState,
    Written,
    keys_changed_by,
    save_model,
    save_outside_state,
)
from stageward_worker.workloads.whole.workload import WholeModelWorkload


class StaleReads:
    """Fills in `Findings.written`, while the layers are rehearsed in order."""

    def __init__(self, context: RankContext, written: list[Written], in_one_stage: Callable[[int, int], bool]) -> None:
        self._context = context
        self._written = written
        self._in_one_stage = in_one_stage
        self._layers = range(context.workload.num_layers)
        self._before_building = save_outside_state(context.workload.source).reach
        self._pieces: dict[Hashable, dict[str | int | None, Written]] = {}
        """By `Change.place`, and by their keys."""
        self._with_tensors: set[Hashable] = set()

    def note_writes(self, trial: LayerTrial, changes: Sequence[Change]) -> None:
        """These are the layer's own changes to the outside state."""
        if not changes:
            return
        beside_writer = [layer for layer in self._layers if self._in_one_stage(layer, trial.index)]
        for change in self._followed(trial, changes):
            origin = f"{change}, which {layer_name(self._context, trial.index)} sets"
            pieces = self._pieces.setdefault(change.place, {})
            for key in keys_changed_by(change):
                if key not in pieces:
                    pieces[key] = Written(change.path, key, origin, [])
                    self._written.append(pieces[key])
                _trust(pieces[key], beside_writer)
            if any(map(torch.is_tensor, tree_leaves(change.new))):
                self._with_tensors.add(change.place)

    def note_undone(self, lasting: Sequence[Change], after: int) -> None:
        """What a layer has put back is not stale for the next one, nor after the last for those before its writer."""
        places = {change.place for change in lasting}
        for place in self._pieces.keys() - places:
            for piece in self._pieces[place].values():
                _trust(piece, [after + 1] if after + 1 in self._layers else range(min(piece.trusted)))

    def check(self, trial: LayerTrial, usual: TrialResult, given: Sequence[Change] = ()) -> None:
        """Run the layer with the stand-ins that its stage may have.

        It may look at tensors for a log, since spoiling those has shown that they do not reach its output.
        """
        for has_tensors in (False, True):
            places = [place for place in self._pieces if (place in self._with_tensors) == has_tensors]
            pieces = [piece for place in places for piece in self._pieces[place].values()]
            stale = [piece for piece in pieces if trial.index not in piece.trusted]
            if stale and not self._does_without(trial, stale, usual, given, may_look=has_tensors):
                for piece in stale:
                    _trust(piece, [trial.index])

    def _does_without(
        self, trial: LayerTrial, stale: list[Written], usual: TrialResult, given: Sequence[Change], *, may_look: bool
    ) -> bool:
        stand_ins = StaleState(stale, {trial.index: trial.layer}, self._context.workload.source)
        try:
            return not trial.outputs_differ(trial.run("F0", given=given, watch=stand_ins), usual)
        except BadInput as refusal:
            is_only_rejected = isinstance(refusal.__cause__, TypeError)
            if not (may_look or is_only_rejected):
                raise
        except Exception as error:  # It has passed one to a library that takes only the real thing.
            raise_if_internal(error)
        return False

    def _followed(self, trial: LayerTrial, changes: Sequence[Change]) -> list[Change]:
        """Leave out the model's own state. In another process, its path may lead to that of another layer."""
        workload = self._context.workload
        if isinstance(workload, WholeModelWorkload):
            model = save_model(workload.model, [workload.source], copies_tensors=False)
            changes = [change for change in changes if not model.covers(change)]
        return [
            change
            for change in changes
            if not (change.is_of_buffer or isinstance(change.new, nn.Module | nn.Parameter))
            and (change.owner in self._before_building or not trial.saved_layer.covers(change))
        ]


def _trust(piece: Written, layers: Sequence[int]) -> None:
    piece.trusted[:] = sorted({*piece.trusted, *layers})
