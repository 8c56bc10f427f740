"""Compares a step's run with the old values of some outside state, and its run with the new ones."""

import math
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from stageward.spec.checks import Check
from stageward.wording import first_few
from stageward_worker.private_torch import tree_leaves
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.monitoring.replays import tolerance_for
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.model.model import Model
from stageward_worker.rank.state.objects import Path, is_within, own_value
from stageward_worker.rank.state.training_state import Part, Use
from stageward_worker.rank.training.late_changes import Occasion
from stageward_worker.tensors.fingerprints import Fingerprint, differ, fingerprints

_Left = dict[tuple[str, Hashable], list[Fingerprint]]
"""What a run has left on one rank, by name and key. Keys such as two layers of one class have the same name."""


class Result(NamedTuple):
    """What all ranks have agreed on after a run."""

    loss: float
    grad_norm: float = 0.0


class LateRuns:
    """The runs of one step or evaluation. It is made after the first, before the new values are put in place."""

    def __init__(
        self,
        model: Model,
        hosts: HostGroup,
        occasion: Occasion,
        first: Result,
        *,
        sent: Collection[Path],
        names: Sequence[str],
    ) -> None:
        """This rank has been `sent` some of the pieces that are to be checked. `names` has them all."""
        self._model = model
        self._hosts = hosts
        self._occasion = occasion
        self._sent = sent
        self._names = names
        self._tolerance = tolerance_for(model.context.device.type, model.context.job.precision)
        self._first = first
        self._left = [self._what_is_left()]

    def want_another(self, result: Result) -> bool:
        """Raise if this run differs from the first. All ranks call it, and get the same answer.

        What differs only in the state that is left may do so in any two runs, as a timer does. A third run tells.
        """
        if not are_same(self._model.context, self._first, result):
            self._refuse("the result")
        self._left.append(self._what_is_left())
        first, second, *third = self._left
        suspects = self._differences(first, second) - (self._differences(second, *third) if third else set())
        of_all = [name for names in self._hosts.gather_json("comparing two runs", sorted(suspects)) for name in names]
        if of_all and third:
            self._refuse(first_few(sorted(set(of_all))))
        return bool(of_all)

    def _what_is_left(self) -> _Left:
        """A value may leave this step's result alone and yet reach the next, as by a momentum or a rate."""
        model = self._model
        if not (self._sent and model.untracked):
            return {}
        by_name = dict(model.state.read(Part.BUFFERS, Use.REPLAY))
        by_name |= {name: model.sharding.parameters[name] for name in model.replay.weights_changed_in_forward}
        by_name["a setting of the optimizer"] = model.optimizer_settings()
        values: dict[tuple[str, Hashable], object] = {(name, None): value for name, value in by_name.items()}
        for change in [*model.replay.changes(), *model.untracked.writes()]:
            if not is_within(change.target, self._sent):
                values[str(change), change.key] = change.new
        return {place: fingerprints(list(map(own_value, tree_leaves(value)))) for place, value in values.items()}

    def _differences(self, one: _Left, other: _Left) -> set[str]:
        places = one.keys() | other.keys()
        differing = [place for place in places if differ(one.get(place, []), other.get(place, []), self._tolerance)]
        return {name for name, _ in differing}

    def _refuse(self, what: str) -> None:
        raise Check.SIDE_CHANNELS.refusal(
            f"workload: one rank sets {first_few(self._names)} in {self._occasion}, and on another, {what} depends on "
            "that at once. Pass it on with the layers' outputs, work it out from the step, or give a "
            "pipeline.layers_per_stage that keeps the two in one stage."
        )


def are_same(context: RankContext, one: Result, other: Result) -> bool:
    """The losses have to be equal to the bit, if the forwards are known to repeat."""
    tolerance = tolerance_for(context.device.type, context.job.precision)
    is_exact = context.findings.inexact_forwards == [] and not context.job.compile
    has_same_loss = _agree(one.loss, other.loss, 0 if is_exact else tolerance)
    return has_same_loss and _agree(one.grad_norm, other.grad_norm, tolerance)


def _agree(one: float, other: float, tolerance: float) -> bool:
    return math.isclose(one, other, rel_tol=tolerance) or (math.isnan(one) and math.isnan(other))
