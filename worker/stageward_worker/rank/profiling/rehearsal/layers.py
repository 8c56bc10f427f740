"""Checks one layer by itself: what it changes, whether that can be put back, and how it may be run."""

from contextlib import suppress
from typing import Any

from stageward.checks import Check
from stageward_worker.rank.pipeline.findings import Findings
from stageward_worker.rank.profiling.rehearsal.trial import LayerTrial, Play
from stageward_worker.rank.state.attributes import Outside
from stageward_worker.sketches import differ

_SMALL = 2.0**-6
"""Stands for one over the loss's count. Being a power of two, it adds no rounding."""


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

    def run(self) -> None:
        self._check_backward()
        self._note_changes(self.first, self._findings.changed_in_forward)
        self._note_changes(self.second, self._findings.changed_in_forward)
        if (carrier := self.first.carrier() or self.second.carrier()) and not self._trial.is_erratic():
            self._check_order(carrier)
            self._check_tied()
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
            quick = trial.play("F0 B0", scale=_SMALL, split=self._split, own_products=True)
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
        if not (own_products := self._agrees(first, "F0 B0", own_products=True)):
            self._findings.plain_products.append(self._index)
        if self._split and (
            first.draws_in_backward or not self._agrees(first, "F0 B0", split=True, own_products=own_products)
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
        else:
            self._warn(
                "adds a gradient of its own in the backward. That counts as part of the loss's sum, and is divided by "
                "the step's count. So scale it as a sum over the micro-batch's terms, not as a mean."
            )

    def _note_changes(self, outcome: Play, weights: list[str]) -> None:
        findings, own = self._findings, self._trial.own
        weights.extend(name for name in outcome.weights if name not in weights)
        attributes = [change for change in outcome.own if "_buffers" not in change.path]
        outside = [change for change in outcome.around if id(change.owner) not in own.birth.paths]
        if (attributes or outside) and self._index not in findings.stateful:
            findings.stateful.append(self._index)
        if outside:
            findings.outside[self._index] = [*{*findings.outside.get(self._index, ()), *map(Outside.of, outside)}]
        for change in (*attributes, *outside):
            if not own.pack([change]):
                self._warn(f"changes {change}, which cannot be pickled. A replaced rank gets it as it was built.")

    def _check_order(self, carrier: str) -> None:
        """The layer has state. See whether the order of its forwards matters, and whether they may run ahead."""
        trial, findings = self._trial, self._findings
        in_turn = trial.play("F0 B0 F1 B1")
        if not self._agrees(in_turn, "F0 F1 B0 B1", compare_state=False):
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

    def _agrees(self, expected: Play, ops: str, *, compare_state: bool = True, **ways: Any) -> bool:
        """Whether a play gives what an earlier one did. Autograd raises an error for some of the ways not to."""
        trial = self._trial
        try:
            actual = trial.play(ops, **ways)
        except Exception:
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
    """Subtract gradients. A sketch's projections are linear and its norm is not, so the norm is estimated from them."""
    rest = {}
    for name, (_, *projections) in outcome.gradients.items():
        left = [a - b for a, b in zip(projections, gradients.get(name, [0, 0, 0])[1:], strict=True)]
        rest[name] = [sum(map(abs, left)), *left]
    return Play(gradients=rest)
