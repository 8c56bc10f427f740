"""Trains dummy parameters with the workload's own optimizer and scheduler.

Each rank has an optimizer of its own, for its part of the model. That equals one optimizer for the whole model only if
no parameter's update depends on the others. And after a recovery it has to go on as if nothing had happened.

The generators are seeded alike on all ranks before each update. So an optimizer may draw one number for a whole step
under any layout, but may draw for each parameter only if one rank has them all.
"""

import pickle
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NoReturn

import torch
from torch import nn

from stageward.errors import BadInput
from stageward.spec.checks import Check
from stageward.spec.sizes import fixed_cut
from stageward_worker.private_torch import gradient_hooks, has_accumulation_hooks
from stageward_worker.rank.pipeline.blame import is_internal
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.findings import Findings
from stageward_worker.rank.rehearsal.dummy_training import (
    MOST_STEPS,
    DummyParameter,
    DummyTraining,
    ParameterSpec,
    Weights,
    dummies_by_size,
)
from stageward_worker.rank.rehearsal.unpicklable import (
    CURE,
    UnpicklableValue,
    not_made_again,
    note_made_again,
    unpicklable_in,
)
from stageward_worker.rank.rehearsal.used_parameters import UsedParameters
from stageward_worker.rank.state.objects import (
    Change,
    Outside,
    Reach,
    UnknownObject,
    save_optimizer,
    save_outside_state,
)
from stageward_worker.rank.state.pickling import SplitPickler, unpickle_all
from stageward_worker.workloads.contract import layer_of
from stageward_worker.workloads.optimizers import members_of

_TOLERANCE = 1e-4

Division = Mapping[str, Hashable]
"""Says which part each parameter is in."""


class OptimizerCheck:
    """Adds to `findings` what an update changes in the outside state, and refuses what would go wrong."""

    def __init__(self, context: RankContext, specs: Mapping[str, ParameterSpec], findings: Findings) -> None:
        """`context` has to hold the same `findings`."""
        self._context = context
        self._job = context.job
        self._specs = specs
        self._findings = findings
        self._is_sharded = context.job.data_parallel.ranks > 1 and context.job.data_parallel.sharding != "none"
        self._outside = save_outside_state(context.workload.source)
        self._dummies: Mapping[str, DummyParameter] = {}
        self._steps = MOST_STEPS
        self._expected: Weights = {}
        """The weights that one optimizer for all parameters ends with."""
        self._is_random = False
        self._name = "the optimizer"
        self._hooked: Mapping[str, nn.Parameter] = {}
        """The dummies as the optimizer has left them, with any hooks that it has put on them."""
        self._ever_frozen: set[str] = set()
        self._used = UsedParameters()
        self.reach = Reach()
        """The objects that the optimizer and the scheduler refer to."""

    def run(self) -> None:
        failure = self._find_dummies()
        if failure and "empty parameter list" in failure:
            self._job.refuse(
                Check.OPTIMIZER,
                f"workload: optimizer() raises {failure} on stand-ins for the whole model. See how it chooses the "
                f"parameters, whose names are like '{next(iter(self._specs))}', or leave that optimizer out.",
            )
            return
        if failure:
            self._job.refuse(
                Check.OPTIMIZER,
                f"workload: {self._name} or its scheduler raises {failure} on stand-ins for the parameters, so it "
                "cannot be checked. Let it work with any parameters that it is given, by their names and shapes.",
            )
            return
        if Check.BACKWARD not in self._job.waive:
            self._check_hooks()
        if Check.OPTIMIZER not in self._job.waive:
            self._check_sharding()
            self._check_saving()
            self._check_parts()

    def is_same_with(self, changes: Sequence[Change]) -> bool:
        """Whether the updates are the usual ones after these changes to the outside state."""
        for change in changes:
            change.redo()
        if not self._expected:
            return True
        return not self._differing(self._trained(self._dummies))

    def _find_dummies(self) -> str | None:
        """Train on the smallest dummies that the optimizer takes. If it takes none, return its last error.

        Some need larger ones, as a projection to a given rank does, and some cannot go beyond the job's last step.
        """
        failure = None
        step_counts = dict.fromkeys([MOST_STEPS, min(MOST_STEPS, self._context.workload.steps)])
        for dummies in dummies_by_size(self._specs):
            for steps in step_counts:
                self._dummies = dummies
                self._steps = steps
                try:
                    self._train_whole()
                    return None
                except Exception as error:
                    failure = _symptom(error)
                finally:
                    self._outside.put_back()
        return failure

    def _train_whole(self) -> None:
        """Set what is expected of every other way to train."""
        source = self._context.workload.source
        training = DummyTraining(self._context, self._dummies, is_whole=True)
        kinds = [type(member).__name__ for member in members_of(training.optimizer)]
        if not kinds:
            raise BadInput("workload: optimizer() returns a list with no optimizer in it. Return at least one.")
        optimizer_objects = save_optimizer(training.optimizer, training.scheduler, source)
        tracked_with_optimizer = [value for value in optimizer_objects.objects() if value is not source]
        only_outside = save_outside_state(source, skip=tracked_with_optimizer)
        all_outside = save_outside_state(source)
        self._name = f"the optimizer {' with '.join(kinds)}"
        self.reach = optimizer_objects.reach
        self._hooked = training.parameters
        with self._used:
            training.train(until=1)
        self._expected = training.train(self._steps)
        self._ever_frozen = training.ever_frozen
        self._is_random = training.is_random
        self._findings.outside_of_optimizer = list({Outside.of(change) for change in only_outside.changes()})
        self._findings.shared_by_optimizer = list({Outside.of(change) for change in all_outside.changes()})

    def _check_hooks(self) -> None:
        for name, parameter in self._hooked.items():
            hooks = gradient_hooks(parameter)
            is_summed_later = has_accumulation_hooks(parameter) and self._job.data_parallel.ranks > 1
            if is_summed_later or not all(self._is_linear(hook, name) for hook in hooks.values()):
                raise Check.BACKWARD.refusal(
                    f"workload: optimizer() puts a hook on the gradient of {name}, which would see only a part of it, "
                    "before the division by the loss's count. Change the gradient in the optimizer's step instead."
                )

    def _is_linear(self, hook: Callable[[torch.Tensor], torch.Tensor | None], name: str) -> bool:
        """Whether the hook is seen to be linear, with a gradient of the dummy's shape or else of the real one."""

        def changed(gradient: torch.Tensor, scale: float) -> torch.Tensor:
            scaled = gradient * scale
            result = hook(scaled)
            return (scaled if result is None else result) / scale

        for spec in (self._dummies[name].spec, self._specs[name]):
            gradient = DummyParameter(name, spec).gradient(0)
            try:
                return torch.allclose(changed(gradient, 2.0**-6), changed(gradient, 2.0**6), rtol=1e-2)
            except (RuntimeError, IndexError, ValueError, AssertionError):
                continue
        return False

    def _check_sharding(self) -> None:
        """Refuse what the optimizer does to parameters besides updating them, if it has only a share of them."""

        def refuse(what: str) -> NoReturn:
            raise Check.OPTIMIZER.refusal(
                f"workload: {what}, but under data_parallel.sharding each replica's optimizer has only a share of the "
                "parameters. Set data_parallel.sharding to none, or do that within the layer."
            )

        if not self._is_sharded:
            return
        for name, parameter in self._hooked.items():
            if gradient_hooks(parameter):
                refuse(f"optimizer() puts a hook on the gradient of {name}")
        if self._ever_frozen:
            refuse(f"{self._name} or its scheduler freezes {min(self._ever_frozen)}")
        for value in self._outside.objects():
            if id(value) in self._used.by_id:
                refuse(f"{self._name} uses {self._outside.name_of(value)} without having been given it")

    def _check_saving(self) -> None:
        for use in ("snapshot", "checkpoint"):
            try:
                weights, unpicklable = self._resumed(use)
            except (_NotPickled, UnknownObject) as error:
                self._refuse_saving(use, f"its state cannot be loaded ({error})")
            except Exception as error:
                self._refuse_saving(use, f"it raises {_symptom(error)}")
            finally:
                self._outside.put_back()
            differing = self._differing(weights)
            if differing:
                self._refuse_saving(use, f"it updates {differing} differently")
            if use == "snapshot" and unpicklable is not None:
                self._check_made_again(unpicklable)

    def _refuse_saving(self, use: str, symptom: str) -> NoReturn:
        raise Check.OPTIMIZER.refusal(
            f"workload: {self._name} or its scheduler does not survive a {use}: afterwards, {symptom}. Keep "
            "their state in tensors, numbers and containers, not in an iterator, a file or a library's object."
        ) from None

    def _resumed(self, use: str) -> tuple[Weights, list[UnpicklableValue] | None]:
        """Train with a save and a load half way, as `TrainingState` does them.

        If the save has left anything out, return with the weights what cannot be pickled in the end.
        """
        first = DummyTraining(self._context, self._dummies)
        state = first.track()
        weights = first.train(self._steps // 2 + 1)
        is_complete = not unpicklable_in(state.tracker)
        if use == "snapshot":
            saved = _through_pickle(state.whole())
        else:
            saved = _through_pickle((state.by_parameter(), state.rest()))
        self._outside.put_back()

        second = DummyTraining(self._context, self._dummies)
        state = second.track()
        for name, parameter in second.parameters.items():
            parameter.detach().copy_(weights[name])
        if use == "snapshot":
            state.restore_whole(saved)
            second.step = first.step
        else:
            while second.step < first.step:
                second.end_step()
            state.restore(*saved)
        weights = second.train(self._steps)
        if is_complete:
            return weights, None
        return weights, unpicklable_in(state.tracker)

    def _check_made_again(self, remade: list[UnpicklableValue]) -> None:
        """Refuse state that cannot be pickled, even if its loss has not shown in these few updates."""
        training = DummyTraining(self._context, self._dummies)
        tracker = training.track().tracker
        training.train(self._steps)
        usual = unpicklable_in(tracker)
        self._outside.put_back()
        missed = not_made_again(usual, remade, _TOLERANCE)
        if missed:
            raise Check.OPTIMIZER.refusal(
                f"workload: {self._name} or its scheduler keeps state in {missed}, which cannot be pickled, so a "
                f"replaced rank or a resume would go on without it. {CURE}"
            )
        note_made_again(self._findings, usual)

    def _check_parts(self) -> None:
        """Train the parts that ranks may get. If each parameter can be trained alone, any division is covered."""
        # Tensor ranks have pieces of the same parameters, and so would draw the same numbers for different elements.
        if self._is_sharded or (self._is_random and self._job.tensor_parallel.ranks > 1):
            failure = self._try_parts({name: name for name in self._specs})
            if not failure:
                return
            self._check_any_of([_two_alike_halves(self._specs)])
        if self._job.pipeline.ranks > 1:
            self._check_any_of(self._cuts())

    def _cuts(self) -> list[Division]:
        """Return ways to divide the layers, from the finest that the job may use to coarser ones."""
        layers = self._context.workload.num_layers
        layers_per_stage = fixed_cut(self._job)
        if layers_per_stage:
            by_stage = self._divide(layers_per_stage, parts=layers)
            by_rank = self._divide(layers_per_stage, parts=self._job.pipeline.ranks)
            return [by_stage, by_rank]
        by_layer = self._divide([1] * layers, parts=layers)
        in_halves = self._divide([layers // 2], parts=2)
        return [by_layer, in_halves]

    def _divide(self, layers_per_stage: Sequence[int], parts: int) -> Division:
        """Deal the stages out to the parts in turn, as they go round the ranks if each rank holds several."""
        bounds = list(accumulate(layers_per_stage))
        return {name: bisect_right(bounds, layer_of(name)) % parts for name in self._specs}

    def _check_any_of(self, divisions: Sequence[Division]) -> None:
        """Refuse an optimizer that fails on all of these. It may need several layers, and a rank may have those."""
        for division in divisions:
            failure = self._try_parts(division)
            if not failure:
                return
        raise Check.OPTIMIZER.refusal(
            f"workload: {self._name} or its scheduler raises {failure} when it is given only some of the parameters, "
            "as each rank's is. Let it work with any of them, give a pipeline.layers_per_stage that keeps those "
            f"together that it needs, or {self._one_optimizer()}."
        )

    def _try_parts(self, division: Division) -> str | None:
        """Refuse an optimizer that updates a part differently by itself. Return its error, if it fails on one."""
        parts: dict[Hashable, dict[str, DummyParameter]] = {}
        for name, dummy in self._dummies.items():
            parts.setdefault(division[name], {})[name] = dummy
        if len(parts) <= 1:
            return None
        for part in parts.values():
            try:
                weights = self._trained(part)
            except Exception as error:
                return _symptom(error)
            differing = self._differing(weights, exactly=self._is_random)
            if differing:
                self._refuse_parts(differing)
        return None

    def _refuse_parts(self, name: str) -> NoReturn:
        if self._is_random:
            raise Check.OPTIMIZER.refusal(
                f"workload: {self._name} draws random numbers for its parameters, and how it updates {name} depends on "
                "which others it has. Each rank's optimizer has only its own. Give each parameter a generator that is "
                f"seeded from its name, or {self._one_optimizer()}."
            )
        raise Check.OPTIMIZER.refusal(
            f"workload: how {self._name} updates {name} depends on other parameters, through a statistic over "
            "them or their number or order, but each rank's optimizer has only its own. Use one that treats each "
            "parameter by itself, with groups chosen by name and with clip_grad_norm for clipping. Or "
            f"{self._one_optimizer()}."
        )

    def _one_optimizer(self) -> str:
        """Say which settings give one optimizer all the parameters."""
        settings = ["pipeline.ranks to 1"]
        if self._is_sharded:
            settings.append("data_parallel.sharding to none")
        if self._job.tensor_parallel.ranks > 1:
            settings.append("tensor_parallel.ranks to 1")
        return f"set {' and '.join(settings)}"

    def _trained(self, dummies: Mapping[str, DummyParameter]) -> Weights:
        try:
            return DummyTraining(self._context, dummies).train(self._steps)
        finally:
            self._outside.put_back()

    def _differing(self, weights: Weights, *, exactly: bool = False) -> str | None:
        """Name a weight that is not as expected. Random numbers may be as small as rounding, so they need `exactly`."""
        for name, weight in weights.items():
            expected = self._expected[name]
            start = self._dummies[name].value
            rounding = 4 * torch.finfo(weight.dtype).eps * expected.norm()
            allowed = 0 if exactly else _TOLERANCE * (expected - start).norm() + rounding
            if (weight - expected).norm() > allowed or not torch.equal(weight.isfinite(), expected.isfinite()):
                return name
        return None


class _NotPickled(Exception):
    """The optimizer's state holds a value that pickle cannot write, or cannot read again."""


def _through_pickle(state: object) -> Any:
    pickler = SplitPickler()
    try:
        pickler.dump(state)
        (loaded,) = unpickle_all(pickler.structure, [tensor.to("cpu", copy=True) for tensor in pickler.tensors])
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise _NotPickled(error) from None
    return loaded


def _symptom(error: Exception) -> str:
    """Describe an error of the optimizer's. Any other is raised again."""
    if isinstance(error, BadInput | OSError) or is_internal(error):
        raise error
    return f"{type(error).__name__} ({str(error)[:200]})"


def _two_alike_halves(specs: Mapping[str, ParameterSpec]) -> Division:
    """Divide the parameters in two, so that each half has some with every number of dimensions."""
    seen: Counter[int] = Counter()
    division = {}
    for name, spec in specs.items():
        seen[len(spec.shape)] += 1
        division[name] = seen[len(spec.shape)] % 2
    return division
