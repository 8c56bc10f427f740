"""Finds values that pass between layers other than through their outputs, and so would not cross between ranks.

A layer may leave something in a shared object, a global or an attribute, for another layer, the loss, `microbatch` or
the optimizer to read. Leaving it does no harm. So each reader runs with and without it, and the results are compared.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from stageward.plans.builtin_schedules import stage_count
from stageward.spec.checks import Check
from stageward.spec.job import Job, is_csv
from stageward.spec.sizes import fixed_cut
from stageward_worker.private_torch import tree_leaves, tree_map_only
from stageward_worker.rank.comm.messages import shares_memory
from stageward_worker.rank.pipeline.blame import raise_if_internal
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.findings import Findings
from stageward_worker.rank.rehearsal.layers import note_order_dependence
from stageward_worker.rank.rehearsal.trial import LayerTrial, Play
from stageward_worker.rank.state.objects import Change
from stageward_worker.workloads.contract import layer_of

_MOST_SUSPECTS = 16
_TOGETHER = "or give a pipeline.layers_per_stage that keeps the two in one stage"


class SideChannels:
    """Follows what each layer leaves behind, while the layers are rehearsed in order."""

    def __init__(self, context: RankContext, findings: Findings) -> None:
        self._job, self._tied, self._findings = context.job, context.workload.tied, findings
        self._last = context.workload.num_layers - 1
        self.left: list[Change] = []
        """What the layers so far have left in the surroundings after one micro-batch. It is undone in between."""
        self._writers: dict[Hashable, list[int]] = {}
        self._needed: dict[int, list[Change]] = {}
        """For each layer that may read what earlier ones leave, what that is."""
        self._in_turn: list[Change] = []
        self._parameters: WeakValueDictionary[str, nn.Parameter] = WeakValueDictionary()
        """Those of the earlier layers that something still refers to."""
        self._borrowed: list[tuple[int, torch.Tensor]] = []

    def enter(self, trial: LayerTrial) -> None:
        """Look for what this layer reads of the earlier ones. If it may, that stays in place until `leave`."""
        self._in_turn = []
        if self.left and not trial.is_erratic(self.left):
            expected = trial.play("F0", given=self.left)
            self._in_turn = expected.around
            read = needed_change(self.left, lambda given: _gives(trial, given, expected))
            if read := read or _read_without_effect(trial, self.left, expected):
                self._judge(trial.index, read, max(self._writers[read.place]))
                self._needed[trial.index] = self.left
                self._findings.not_recomputed.append(trial.index)
                trial.start_from(self.left)
        self._check_parameters(trial)

    def leave(self, trial: LayerTrial, outcome: Play) -> None:
        for change in self._needed.get(trial.index, ()):
            change.undo()
        buffers = {id(buffer): name for name, buffer in trial.layer.named_buffers(str(trial.index))}
        for change in outcome.around:
            writers = self._writers.setdefault(change.place, [])
            if writers and id(change.owner) in buffers and not together(self._job, writers[0], trial.index):
                self._refuse(
                    f"layers {writers[0]} and {trial.index} both update {buffers[id(change.owner)]}", "Copy it"
                )
            writers.append(trial.index)
        for change in self._in_turn:
            self._writers.setdefault(change.place, [trial.index])
        self.left = list({change.place: change for change in (*outcome.around, *self._in_turn)}.values())

    def needed_by(self, index: int) -> list[Change]:
        """Return what the earlier layers leave, if this one may read it."""
        return self._needed.get(index, [])

    def from_later(self, index: int) -> list[Change]:
        return [change for change in self.left if max(self._writers[change.place]) > index]

    def enter_again(self, trial: LayerTrial) -> Play:
        """Look for what this layer reads of the later ones, in the next micro-batch. Return its usual outcome."""
        needed, later = self.needed_by(trial.index), self.from_later(trial.index)
        usual = trial.play("F0", given=needed)
        if not (_gives(trial, [*later, *needed], usual) or trial.is_erratic(needed)):
            suspects = (each for each in later[:_MOST_SUSPECTS] if not _gives(trial, [each, *needed], usual))
            read = next(suspects, later[0])
            self._judge(trial.index, read, max(self._writers[read.place]))
            note_order_dependence(trial, self._findings, str(read))
        return usual

    def name_writer(self, change: Change) -> str:
        return self._name(max(self._writers[change.place]))

    def _judge(self, reader: int, read: Change, writer: int) -> None:
        what = f"{self._name(reader)} reads {read}, which {self._name(writer)} sets"
        if any(torch.is_tensor(leaf) and leaf.grad_fn for leaf in tree_leaves(read.new)):
            cure = "Return it with the layer's output, and pass it on from layer to layer."
            self._job.refuse(Check.SIDE_CHANNELS, f"workload: {what}, and which carries a gradient. {cure}")
        if not together(self._job, reader, writer):
            self._refuse(
                what, "Pass it on with the layers' outputs" if writer < reader else "Work it out from the step"
            )

    def _check_parameters(self, trial: LayerTrial) -> None:
        """Refuse a layer that uses another's parameter, or its memory, without `tied` saying so."""
        own = {id(parameter): name for name, parameter in trial.parameters.items()}
        reached = (*trial.own.birth.objects.values(), *trial.around.objects.values())
        if any(isinstance(each, nn.Parameter) and id(each) not in own for each in reached):
            trial.play("F0", watch=(used := UsedParameters()))
            self._borrowed += [(trial.index, each) for key, each in used.found.items() if key not in own]
        earlier = dict(self._parameters)
        self._parameters.update({name: each for name, each in trial.parameters.items() if each.requires_grad})
        names = {id(each): name for name, each in self._parameters.items()}
        for user, parameter in self._borrowed:
            if (name := names.get(id(parameter))) and not together(self._job, user, layer_of(name)):
                self._refuse(f"{self._name(user)} uses {name}", "Make it a parameter of both, named in 'tied'")
        for name, tensor in (*trial.parameters.items(), *trial.layer.named_buffers(str(trial.index))):
            for other, parameter in earlier.items():
                is_apart = parameter is not tensor and self._tied.get(name, name) != self._tied.get(other, other)
                if (
                    is_apart
                    and shares_memory(tensor, parameter)
                    and not together(self._job, trial.index, layer_of(other))
                ):
                    self._refuse(f"{other} and {name} share memory", "Make them one parameter, named in 'tied'")

    def _refuse(self, what: str, cure: str) -> None:
        self._job.refuse(Check.SIDE_CHANNELS, f"workload: {what}, but they may be on two ranks. {cure}, {_TOGETHER}.")

    def _name(self, index: int) -> str:
        return f"layer {index}" + " or the loss" * (index == self._last)


def together(job: Job, one: int, other: int) -> bool:
    """Whether two layers are sure to be in one stage, before the job has been planned."""
    pipeline = job.pipeline
    if cut := fixed_cut(job):
        return not any(min(one, other) < bound <= max(one, other) for bound in accumulate(cut))
    is_known = not (pipeline.plan or is_csv(pipeline.schedule))
    return one == other or (is_known and stage_count(pipeline.schedule, pipeline.ranks, pipeline.chunks) == 1)


def needed_change(changes: Sequence[Change], is_same_with: Callable[[Sequence[Change]], bool]) -> Change | None:
    """Return a change without which a result is not the same as with all of them, if there is one."""
    if is_same_with(()):
        return None
    suspects = changes[-_MOST_SUSPECTS:]
    return next(
        (one for one in suspects if not is_same_with([each for each in changes if each is not one])), changes[0]
    )


def _gives(trial: LayerTrial, given: Sequence[Change], expected: Play) -> bool:
    try:
        return not trial.outputs_differ(trial.play("F0", given=given), expected)
    except Exception as error:  # It has missed what it wanted to read.
        raise_if_internal(error)
        return False


def _read_without_effect(trial: LayerTrial, left: Sequence[Change], expected: Play) -> Change | None:
    """Return a change whose tensors reach the layer's output, though they happen to make no difference to it yet.

    That is so for a mask that hides nothing, or a term whose weight warms up from zero. What the layer would fill in by
    itself is a cache, and does not count.
    """
    if not (suspects := [change for change in left if any(map(torch.is_tensor, tree_leaves(change.new)))]):
        return None
    filled = {change.place for change in trial.play("F0").around}

    def matters(changes: Sequence[Change]) -> bool:
        """A layer that only looks at them, for a log or an assertion, may raise at a NaN, but not at other numbers."""
        # A play cannot undo a change to a tensor that was too large for it to copy.
        originals = [change._replace(new=change.owner.clone()) for change in changes if torch.is_tensor(change.owner)]
        for factor in (torch.nan, 0.5):
            spoil = partial(_spoiled, factor=factor)
            spoiled = [change._replace(new=tree_map_only(torch.Tensor, spoil, change.new)) for change in changes]
            try:
                return trial.outputs_differ(trial.play("F0", given=[*left, *spoiled]), expected)
            except Exception as error:
                raise_if_internal(error)
            finally:
                for change in originals:
                    change.redo()
        return True

    suspects = [change for change in suspects if change.place not in filled]
    if not (suspects and matters(suspects)):
        return None
    return next((change for change in suspects[-_MOST_SUSPECTS:] if matters([change])), suspects[0])


def _spoiled(tensor: torch.Tensor, factor: float) -> torch.Tensor:
    """Return other values in the same form. Indices stay within their range."""
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.detach() * factor
    every_other = torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape) % 2 == 1
    return tensor ^ every_other if tensor.dtype == torch.bool else tensor * every_other


class UsedParameters(TorchFunctionMode):
    """Notes each parameter whose values are used. Reading its shape, its dtype or its device does not count."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[int, nn.Parameter] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling():  # The compiler traces this method too, and could not follow the rest of it.
            return result
        if torch.is_tensor(result) or isinstance(result, float) or type(result) is tuple or "_foreach_" in str(func):
            self.found |= {id(each): each for each in tree_leaves((args, kwargs)) if isinstance(each, nn.Parameter)}
        return result
