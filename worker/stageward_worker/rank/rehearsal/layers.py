"""Checks one layer by itself: what it changes, whether that can be put back, and how it may be run."""

import pickle
from contextlib import suppress
from typing import Any

from stageward.spec.checks import Check
from stageward_worker.private_torch import BUFFERS
from stageward_worker.rank.pipeline.blame import is_internal
from stageward_worker.rank.pipeline.findings import Findings
from stageward_worker.rank.rehearsal.trial import LayerTrial, Play
from stageward_worker.rank.rehearsal.unpicklable import CURE, UnpicklableValue, not_made_again, unpicklable_in
from stageward_worker.rank.state.attributes import STATEFUL_BYTES, Outside, track_layer
from stageward_worker.rank.state.pickling import SplitPickler
from stageward_worker.rank.state.training_state import has_extra_state
from stageward_worker.tensors.fingerprints import differ

_SMALL = 2.0**-6
"""Stands for one over the loss's count. Being a power of two, it adds no rounding."""
_TINY = 2.0**-60


class LayerCheck:
    """Adds to `findings` what a job has to allow for in this layer, and refuses what it cannot."""

    def __init__(self, trial: LayerTrial, findings: Findings, *, split: bool) -> None:
        """`split` says whether the job's schedule may split backwards."""
        self._trial, self._findings, self._split = trial, findings, split
        self._index, self._job = trial.index, trial.context.job
        is_last = trial.index == trial.context.workload.num_layers - 1
        self.name = f"layer {trial.index}" + " or the loss" * is_last
        self._is_recomputed = self._job.recompute and not is_last
        self.first = trial.play("F0 B0", thorough=True)
        self.second = trial.play("F1")
        self.injects = False
        """Whether its backward adds a gradient of its own."""

    def run(self) -> None:
        self._check_backward()
        self._note_injection()
        self._note_changes(self.first, self._findings.changed_in_forward)
        self._note_changes(self.second, self._findings.changed_in_forward)
        if (carrier := self.first.carrier() or self.second.carrier()) and not self._trial.is_erratic():
            self._check_order(carrier)
            self._check_tied()
        if Check.STATE not in self._job.waive:
            self._check_pickling()
        if self._is_recomputed:
            self._check_recomputation()
        if self._job.eval:
            self._note_changes(self._trial.play("E"), self._findings.changed_in_evaluation)

    def _check_backward(self) -> None:
        """One play covers the ordinary layer, which repeats itself, may be split, and is linear in its gradient."""
        trial, first = self._trial, self.first
        if first.draws_in_backward:
            self._findings.random_in_backward.append(self._index)
        with suppress(RuntimeError):
            quick = trial.play("F0 B0", scale=_SMALL, split=self._split, in_place_gradients=True)
            is_alike = not (trial.outputs_differ(first, quick) or trial.differing_gradient(first, quick, _SMALL))
            if is_alike and not (first.draws_in_backward or differ(first.state(), quick.state(), trial.tolerance)):
                return
        again = trial.play("F0 B0")
        if trial.outputs_differ(first, again) or trial.differing_gradient(first, again):
            self._job.refuse(
                Check.STATE,
                f"workload: {self.name} gives another result when it is run again from the same state, so a recovery "
                "could not repeat a step. Keep its state in attributes, buffers or get_extra_state, not in an iterator "
                "or a file, and draw from the global random generators or from one that it keeps.",
            )
            return
        if not (in_place_gradients := self._agrees(first, "F0 B0", in_place_gradients=True)):
            self._findings.plain_products.append(self._index)
        if self._split and (
            first.draws_in_backward
            or not self._agrees(first, "F0 B0", split=True, in_place_gradients=in_place_gradients)
        ):
            self._findings.not_split.append(self._index)
            self._warn("would not get the same gradients from a split backward, so its stage runs each backward whole.")
        self._check_linear()

    def _check_linear(self) -> None:
        """A job takes the gradient of the summed loss, and divides it by the count afterwards."""
        trial, first = self._trial, self.first
        small = trial.play("F0 B0", scale=_SMALL)
        if not (name := trial.differing_gradient(first, small, _SMALL)):
            return
        # What is left at a scale of zero is a loss that the layer injects. Apart from that, the backward may be linear.
        injected = trial.play("F0 B0", scale=0).gradients
        if trial.differing_gradient(_less(first, injected), _less(small, injected), _SMALL):
            self._job.refuse(
                Check.BACKWARD,
                f"workload: in {self.name}, the gradient of {name} is not proportional to that of the output, as when "
                "a hook clips or normalises it. A job learns the loss's count only after the backward, so the result "
                "would differ. Use clip_grad_norm, or change the gradients in the optimizer.",
            )

    def _note_injection(self) -> None:
        """Look at the gradients that remain at a scale of zero. Beside the others they may be too small to see."""
        trial = self._trial
        if Check.BACKWARD in self._job.waive:
            return
        left = trial.play("F0 B0", scale=0)
        if any(norm for norm, *_ in left.gradients.values()):
            # A backward that divides by its gradient's size is undefined at zero, but leaves nothing just beside it.
            beside = trial.play("F0 B0", scale=_TINY)
            self.injects = max(beside.gradients.values())[0] > max(left.gradients.values())[0] / 100

    def _note_changes(self, outcome: Play, weights: list[str]) -> None:
        findings, own = self._findings, self._trial.own
        weights.extend(name for name in outcome.weights if name not in weights)
        attributes = [change for change in outcome.own if BUFFERS not in change.path]
        outside = [change for change in outcome.around if id(change.owner) not in own.birth.paths]
        if (attributes or outside) and self._index not in findings.stateful:
            findings.stateful.append(self._index)
        if outside:
            findings.outside[self._index] = [*{*findings.outside.get(self._index, ()), *map(Outside.of, outside)}]

    def _check_pickling(self) -> None:
        """Refuse state that a snapshot cannot hold, unless the layer goes on just the same when it has lost it."""
        trial, findings = self._trial, self._findings
        if any(map(has_extra_state, trial.layer.modules())):
            trial.play("F0 C", calls=[self._check_extra_state])
        if self._index not in findings.stateful:
            return
        context = trial.context
        outside = findings.outside.get(self._index, ())
        tracker = track_layer(trial.layer, context.workload.source, outside, context.device, STATEFUL_BYTES)
        kept: list[UnpicklableValue] = []
        remade: list[UnpicklableValue] = []

        def lose() -> None:
            for change, _ in unpicklable_in(tracker):
                change.undo()

        ops = "F0 B0 F1 B1 C F1 B1 C"
        usual = trial.play(ops, calls=[tuple, lambda: kept.extend(unpicklable_in(tracker))])
        if not kept:
            return
        calls = [lose, lambda: remade.extend(unpicklable_in(tracker))]
        is_same = self._agrees(usual, ops, is_optional=False, calls=calls)
        missed = not_made_again(kept, remade, trial.tolerance)
        if missed or not is_same:
            change = missed or kept[0].change
            name = change._replace(path=(str(self._index), *change.path[1:])) if change.path[0] == "layer" else change
            raise Check.STATE.refusal(
                f"workload: {self.name} keeps state in {name}, which cannot be pickled, so a replaced rank or a resume "
                f"would go on without it. {CURE}"
            )
        findings.made_again = [*(findings.made_again or ()), *(change.attribute for change, _ in kept)]

    def _check_extra_state(self) -> None:
        states = [module.get_extra_state() for module in self._trial.layer.modules() if has_extra_state(module)]
        try:
            SplitPickler().dump(states)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise Check.STATE.refusal(
                f"workload: get_extra_state of layer {self._index} returns what cannot be pickled ({error}), so "
                f"nothing could be saved. {CURE}"
            ) from None

    def _check_order(self, carrier: str) -> None:
        """The layer has state. See whether the order of its forwards matters, and whether they may run ahead."""
        trial, findings = self._trial, self._findings
        in_turn = trial.play("F0 B0 F1 B1")
        if not self._agrees(in_turn, "F0 F1 B0 B1", compare_state=False, is_optional=False):
            findings.one_at_a_time[self._index] = carrier
        if trial.outputs_differ(in_turn, self.second):
            note_order_dependence(trial, findings, carrier)
        is_replicated = self._job.data_parallel.ranks > 1 and in_turn.own
        if is_replicated and differ(in_turn.state(), trial.play("F1 B1").state(), trial.tolerance):
            self._warn(
                "keeps statistics or counts as it runs. Each replica has its own, which see only that replica's "
                "micro-batches, and the first replica's are exported."
            )

    def _check_tied(self) -> None:
        tied = self._trial.context.workload.tied
        for name in sorted(self._trial.written & tied.keys()) if self._job.pipeline.ranks > 1 else ():
            self._job.refuse(
                Check.SIDE_CHANNELS,
                f"workload: {self.name} changes {name} as it runs, but that parameter is tied, and a copy on another "
                "rank would not follow. Make the change in the optimizer's step, or set pipeline.ranks to 1.",
            )

    def _check_recomputation(self) -> None:
        has_state = self.first.carrier() and self._index not in self._findings.one_at_a_time
        ops = "F0 F1 B0 B1" if has_state else "F0 B0"
        if not self._agrees(self._trial.play(ops) if has_state else self.first, ops, recompute=True):
            self._findings.not_recomputed.append(self._index)
            self._warn("does not do the same when it is run twice, so it keeps its activations despite 'recompute'.")

    def _agrees(
        self, expected: Play, ops: str, *, compare_state: bool = True, is_optional: bool = True, **ways: Any
    ) -> bool:
        """Whether a play gives what an earlier one did. Autograd raises an error for some of the ways not to.

        A way that `is_optional` is only left out if it fails, so it does not matter whose error that is.
        """
        trial = self._trial
        try:
            actual = trial.play(ops, **ways)
        except Exception as error:
            if is_internal(error) and not is_optional:
                raise
            return False
        if compare_state and differ(expected.state(), actual.state(), trial.tolerance):
            return False
        return not (trial.outputs_differ(expected, actual) or trial.differing_gradient(expected, actual))

    def _warn(self, text: str) -> None:
        self._findings.warn(self._index, text)


def note_order_dependence(trial: LayerTrial, findings: Findings, carrier: str) -> None:
    findings.order_dependent[trial.index] = carrier
    if trial.context.job.data_parallel.ranks > 1:
        trial.context.job.refuse(
            Check.ORDER,
            f"workload: the output of layer {trial.index} depends on the micro-batches before, through {carrier}, but "
            "each replica sees only its own. Work that out from the step, or set data_parallel.ranks to 1.",
        )


def _less(outcome: Play, gradients: dict[str, list[float]]) -> Play:
    """Subtract gradients. Only a fingerprint's projections are linear, so the norm is estimated from them."""
    rest = {}
    for name, (_, *projections) in outcome.gradients.items():
        left = [a - b for a, b in zip(projections, gradients.get(name, [0, 0, 0])[1:], strict=True)]
        rest[name] = [sum(map(abs, left)), *left]
    return Play(gradients=rest)
