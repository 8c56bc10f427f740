"""Checks one layer by itself: what it changes, whether that can be put back, and how it may be run.

Each trial run starts from the same state, and is written as a list of ops. "F0" and "B0" are the forward and the
backward of micro-batch 0, "E" switches to evaluation and back, and "C" calls the next of the given callbacks.

`job.refuse` raises unless the job has waived that check.
"""

import pickle
import time
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from stageward.spec.checks import Check
from stageward_worker.rank.pipeline.blame import raise_if_internal
from stageward_worker.rank.pipeline.findings import Findings
from stageward_worker.rank.rehearsal.repeats import note_inexact_work
from stageward_worker.rank.rehearsal.trial import NO_GRADIENT, LayerTrial, TrialResult, layer_name
from stageward_worker.rank.rehearsal.twins import makeup_of
from stageward_worker.rank.rehearsal.unpicklable import (
    CURE,
    UnpicklableValue,
    not_made_again,
    note_made_again,
    unpicklable_in,
)
from stageward_worker.rank.state.objects import Outside, name_in_layer, track_layer
from stageward_worker.rank.state.pickling import SplitPickler
from stageward_worker.rank.state.training_state import has_extra_state
from stageward_worker.tensors.fingerprints import Fingerprint, differ

_SMALL = 2.0**-6
"""Stands for 1 / the number of tokens, by which a job scales its gradients. A power of two adds no rounding."""
_TINY = 2.0**-60
"""A scale that is next to zero, but not zero."""


class LayerCheck:
    """Adds to `findings` what a job has to allow for in this layer, and refuses what it cannot."""

    def __init__(self, trial: LayerTrial, findings: Findings, *, split: bool) -> None:
        """`split` says whether the job's schedule may compute input and weight gradients apart."""
        self._trial = trial
        self._findings = findings
        self._split = split
        self._index = trial.index
        self._job = trial.context.job
        self._name = layer_name(trial.context, trial.index)
        is_last = trial.index == trial.context.workload.num_layers - 1
        self._may_be_recomputed = not is_last  # A job never recomputes the last layer.
        self.first = trial.run("F0 B0", compare_all_weights=True, with_checksums=True)
        self.second = trial.run("F1")
        """These two are the usual results for micro-batches 0 and 1."""
        self.has_auxiliary_loss = False
        """Whether the layer's backward adds a gradient of its own."""

    def run(self, plain_makeups: set[Hashable]) -> None:
        """`plain_makeups` are those of the layers in which the trials have found nothing. Their twins need none."""
        makeup = makeup_of(self._trial, self.first, self.second)
        if makeup is None:
            self._run_trials()
        elif makeup not in plain_makeups:
            before = self._findings.model_dump()
            self._run_trials()
            if self._findings.model_dump() == before and not self.has_auxiliary_loss:
                plain_makeups.add(makeup)
        if self._job.eval:
            self._note_changes(self._trial.run("E"), self._findings.changed_in_evaluation)

    def _run_trials(self) -> None:
        self._check_backward()
        self.has_auxiliary_loss = self._finds_auxiliary_loss()
        self._note_changes(self.first, self._findings.changed_in_forward)
        self._note_changes(self.second, self._findings.changed_in_forward)
        state_name = self.first.changed_state_name() or self.second.changed_state_name()
        if state_name and not self._trial.is_unrepeatable():
            self._check_order(state_name)
            self._check_tied()
        if Check.STATE not in self._job.waive:
            self._check_pickling()
        repeating_since = time.perf_counter()
        recomputed = self._check_recomputation() if self._may_be_recomputed else None
        if self._findings.inexact_forwards is not None:
            note_inexact_work(self._trial, self.first, self._findings, recomputed, repeating_since)

    def _check_backward(self) -> None:
        trial = self._trial
        first = self.first
        if first.is_random_in_backward:
            self._findings.random_in_backward.append(self._index)
        if self._is_ordinary():
            return
        again = trial.run("F0 B0")
        if trial.outputs_differ(first, again) or trial.differing_gradient(first, again):
            self._job.refuse(
                Check.STATE,
                f"workload: {self._name} gives another result when it is run again from the same state, so a recovery "
                "could not repeat a step. Keep its state in attributes, buffers or get_extra_state, not in an iterator "
                "or a file, and draw from the global random generators or from one that it keeps.",
            )
            return
        in_place_gradients = self._agrees(first, "F0 B0", in_place_gradients=True)
        if not in_place_gradients:
            self._findings.plain_products.append(self._index)  # Autograd adds up this layer's gradients.
        if self._split and not self._can_split(in_place_gradients=in_place_gradients):
            self._findings.not_split.append(self._index)
            self._warn("would not get the same gradients from a split backward, so its stage runs each backward whole.")
        self._check_linear()

    def _is_ordinary(self) -> bool:
        """Whether one run shows at once that the layer repeats itself, may be sped up and split, and is linear."""
        trial = self._trial
        first = self.first
        with suppress(RuntimeError):
            result = trial.run("F0 B0", scale=_SMALL, split=self._split, in_place_gradients=True)
            if trial.outputs_differ(first, result) or trial.differing_gradient(first, result, _SMALL):
                return False
            return not (first.is_random_in_backward or differ(first.state(), result.state(), trial.tolerance))
        return False

    def _can_split(self, *, in_place_gradients: bool) -> bool:
        if self.first.is_random_in_backward:
            return False
        return self._agrees(self.first, "F0 B0", split=True, in_place_gradients=in_place_gradients)

    def _check_linear(self) -> None:
        """Refuse a backward that is not linear, as a job divides the gradients by the loss's count only afterwards."""
        trial = self._trial
        small = trial.run("F0 B0", scale=_SMALL)
        name = trial.differing_gradient(self.first, small, _SMALL)
        if not name:
            return
        # What is left at a scale of zero comes from an auxiliary loss. Apart from that, the backward may be linear.
        auxiliary = trial.run("F0 B0", scale=0).gradients
        if trial.differing_gradient(_subtract(self.first, auxiliary), _subtract(small, auxiliary), _SMALL):
            self._job.refuse(
                Check.BACKWARD,
                f"workload: in {self._name}, the gradient of {name} is not proportional to that of the output, as when "
                "a hook clips or normalises it. A job learns the loss's count only after the backward, so the result "
                "would differ. Use clip_grad_norm, or change the gradients in the optimizer.",
            )

    def _finds_auxiliary_loss(self) -> bool:
        """Whether any gradient remains at a scale of zero. Beside the others it may be too small to see."""
        if Check.BACKWARD in self._job.waive:
            return False
        at_zero = self._trial.run("F0 B0", scale=0).gradient_norms()
        if not any(at_zero):
            return False
        # A backward that normalises its gradient may also return something at exactly zero. An auxiliary loss is told
        # from that by staying about as large when the scale is tiny.
        near_zero = self._trial.run("F0 B0", scale=_TINY).gradient_norms()
        return max(near_zero) > max(at_zero) / 100

    def _note_changes(self, result: TrialResult, changed_weights: list[str]) -> None:
        """Add the state that this run has changed to the findings, and the parameters to `changed_weights`."""
        findings = self._findings
        changed_weights.extend(name for name in result.weights if name not in changed_weights)
        has_changed_attributes = any(not change.is_of_buffer for change in result.layer_changes)
        saved_layer = self._trial.saved_layer
        outside = {Outside.of(change) for change in result.outside_changes if not saved_layer.covers(change)}
        if (has_changed_attributes or outside) and self._index not in findings.stateful:
            findings.stateful.append(self._index)
        if outside:
            findings.outside[self._index] = list(outside.union(findings.outside.get(self._index, ())))

    def _check_pickling(self) -> None:
        """Refuse state that a snapshot cannot hold, unless the layer goes on just the same when it has lost it."""
        trial = self._trial
        if any(map(has_extra_state, trial.layer.modules())):
            trial.run("F0 C", calls=[self._check_extra_state])
        if self._index not in self._findings.stateful:
            return
        context = trial.context
        outside = self._findings.outside.get(self._index, ())
        tracker = track_layer(trial.layer, context.workload.source, outside, context.device, is_stateful=True)

        # Both runs end by listing the attributes that cannot be pickled. The second also drops those half way, as a
        # resume would. That is harmless if the layer builds them again, as it does a cache.
        ops = "F0 B0 F1 B1 C F1 B1 C"
        usual_values: list[UnpicklableValue] = []
        usual = trial.run(ops, calls=[lambda: None, lambda: usual_values.extend(unpicklable_in(tracker))])
        if not usual_values:
            return

        def lose_unpicklable() -> None:
            for change in tracker.unpicklable_changes():
                change.undo()

        remade_values: list[UnpicklableValue] = []
        calls = [lose_unpicklable, lambda: remade_values.extend(unpicklable_in(tracker))]
        is_same = self._agrees(usual, ops, is_optional=False, calls=calls)
        missed = not_made_again(usual_values, remade_values, trial.tolerance)
        if missed or not is_same:
            name = name_in_layer(missed or usual_values[0].change, self._index)
            raise Check.STATE.refusal(
                f"workload: {self._name} keeps state in {name}, which cannot be pickled, so a replaced rank or a "
                f"resume would go on without it. {CURE}"
            )
        note_made_again(self._findings, usual_values)

    def _check_extra_state(self) -> None:
        states = [module.get_extra_state() for module in self._trial.layer.modules() if has_extra_state(module)]
        try:
            SplitPickler().dump(states)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise Check.STATE.refusal(
                f"workload: get_extra_state of layer {self._index} returns what cannot be pickled ({error}), so "
                f"nothing could be saved. {CURE}"
            ) from None

    def _check_order(self, state_name: str) -> None:
        """See whether the order of a stateful layer's forwards matters, and whether they may run ahead."""
        trial = self._trial
        findings = self._findings
        in_turn = trial.run("F0 B0 F1 B1")
        if not self._agrees(in_turn, "F0 F1 B0 B1", compare_state=False, is_optional=False):
            findings.one_at_a_time[self._index] = state_name
        is_only_caching = findings.outline and self._index in findings.outline.only_caching
        if trial.outputs_differ(in_turn, self.second) and not is_only_caching:
            note_order_dependence(trial, findings, state_name)
        if self._job.data_parallel.ranks == 1 or not in_turn.layer_changes:
            return
        if differ(in_turn.state(), trial.run("F1 B1").state(), trial.tolerance):
            self._warn(
                "keeps statistics or counts as it runs. Each replica has its own, which see only that replica's "
                "micro-batches, and the first replica's are exported."
            )

    def _check_tied(self) -> None:
        if self._job.pipeline.ranks == 1:
            return
        tied = self._trial.context.workload.tied
        for name in sorted(self._trial.written & tied.keys()):
            self._job.refuse(
                Check.SIDE_CHANNELS,
                f"workload: {self._name} changes {name} as it runs, but that parameter is tied, and a copy on another "
                "rank would not follow. Make the change in the optimizer's step, or set pipeline.ranks to 1.",
            )

    def _check_recomputation(self) -> TrialResult | None:
        """Return the run with recomputation, if it is a repeat of the first."""
        repeat = None
        if self.first.changed_state_name() and self._index not in self._findings.one_at_a_time:
            ops = "F0 F1 B0 B1"  # The second forward changes the state before the first is recomputed.
            is_same = self._agrees(self._trial.run(ops), ops, recompute=True)
        else:
            with suppress(Exception):  # The job can do without recomputation.
                repeat = self._trial.run("F0 B0", recompute=True, with_checksums=True)
            is_same = repeat is not None and self._are_same(self.first, repeat)
        if not is_same:
            self._findings.not_recomputed.append(self._index)
            if self._job.recompute:
                self._warn(
                    "does not do the same when it is run twice, so it keeps its activations despite 'recompute'."
                )
        return repeat

    def _agrees(
        self, expected: TrialResult, ops: str, *, compare_state: bool = True, is_optional: bool = True, **options: Any
    ) -> bool:
        """Whether a run with these options gives what an earlier one did. An error counts as a difference.

        An error in Stageward's own code is raised, unless `is_optional` says that the job can do without the options.
        """
        try:
            actual = self._trial.run(ops, **options)
        except Exception as error:
            if not is_optional:
                raise_if_internal(error)
            return False
        return self._are_same(expected, actual, compare_state=compare_state)

    def _are_same(self, expected: TrialResult, actual: TrialResult, *, compare_state: bool = True) -> bool:
        trial = self._trial
        if compare_state and differ(expected.state(), actual.state(), trial.tolerance):
            return False
        return not (trial.outputs_differ(expected, actual) or trial.differing_gradient(expected, actual))

    def _warn(self, text: str) -> None:
        self._findings.warn(self._index, text)


def note_order_dependence(trial: LayerTrial, findings: Findings, state_name: str) -> None:
    """Note that the layer's output depends on earlier micro-batches, and refuse that if the job has replicas."""
    findings.order_dependent[trial.index] = state_name
    layer = trial.context.workload.describe_layer(trial.index)
    if trial.context.job.data_parallel.ranks > 1:
        trial.context.job.refuse(
            Check.ORDER,
            f"workload: the output of {layer} depends on the micro-batches before, through {state_name}, "
            "but each replica sees only its own. Compute that state from the step number instead, or set "
            "data_parallel.ranks to 1.",
        )


def _subtract(result: TrialResult, gradients: dict[str, Fingerprint]) -> TrialResult:
    """Subtract gradients by their fingerprints, each of which is a norm and some random projections.

    Only the projections can be subtracted, so the new norm is estimated from them.
    """
    remainders = {}
    for name, (_, *projections) in result.gradients.items():
        _, *subtracted = gradients.get(name, NO_GRADIENT)
        differences = [one - other for one, other in zip(projections, subtracted, strict=True)]
        remainders[name] = [sum(map(abs, differences)), *differences]
    return TrialResult(gradients=remainders)
