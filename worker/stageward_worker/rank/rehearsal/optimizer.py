"""Trains stand-ins for the parameters with the workload's own optimizer and scheduler.

Each rank has an optimizer of its own, for its part of the model. That equals one optimizer for the whole model only if
no parameter's update depends on the others. And after a recovery it has to go on as if nothing had happened.
"""

import pickle
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from itertools import accumulate, product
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
from stageward_worker.rank.rehearsal.side_channels import UsedParameters
from stageward_worker.rank.rehearsal.stand_ins import (
    MOST_STEPS,
    ParameterForm,
    StandIn,
    StandInTraining,
    Weights,
    stand_ins_by_size,
)
from stageward_worker.rank.rehearsal.unpicklable import CURE, UnpicklableValue, not_made_again, unpicklable_in
from stageward_worker.rank.state.attributes import Outside, save_surroundings
from stageward_worker.rank.state.objects import Change, Saved, name_of
from stageward_worker.rank.state.pickling import SplitPickler, unpickle_all
from stageward_worker.rank.state.trackers import UnknownObject
from stageward_worker.workloads.contract import layer_of

_TOLERANCE = 1e-4

Division = Mapping[str, Hashable]
"""Says which part each parameter is in."""


class OptimizerCheck:
    """Adds to `findings` what an update changes in the surroundings, and refuses what would go wrong."""

    def __init__(self, context: RankContext, forms: Mapping[str, ParameterForm], findings: Findings) -> None:
        """`context` has to hold the same `findings`."""
        self._context, self._job, self._forms, self._findings = context, context.job, forms, findings
        self._is_sharded = context.job.data_parallel.ranks > 1 and context.job.data_parallel.sharding != "none"
        self._surroundings = save_surroundings(context.workload.source)
        self._stand_ins: Mapping[str, StandIn] = {}
        self._steps = MOST_STEPS
        self._expected: Weights = {}
        self._draws = False
        self._name = "the optimizer"
        self._hooked: Mapping[str, nn.Parameter] = {}
        """The stand-ins as the optimizer has left them, with any hooks that it has put on them."""
        self._toggled: set[str] = set()
        self._used = UsedParameters()
        self.reach: Collection[int] = ()
        """The ids of the objects that the optimizer and the scheduler refer to."""

    def run(self) -> None:
        if failure := self._find_stand_ins():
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
        """Whether the updates are the usual ones after these changes to the surroundings."""
        for change in changes:
            change.redo()
        return not self._expected or not self._differing(self._trained(self._stand_ins))

    def _find_stand_ins(self) -> str | None:
        """Train on the smallest stand-ins that the optimizer takes. If it takes none, return its last error.

        Some need larger ones, as a projection to a given rank does, and some cannot go beyond the job's last step.
        """
        failure = None
        step_counts = dict.fromkeys([MOST_STEPS, min(MOST_STEPS, self._context.workload.steps)])
        for stand_ins in stand_ins_by_size(self._forms):
            for steps in step_counts:
                self._stand_ins = stand_ins
                self._steps = steps
                try:
                    self._train_whole()
                    return None
                except Exception as error:
                    failure = _symptom(error)
                finally:
                    self._surroundings.put_back()
        return failure

    def _train_whole(self) -> None:
        """Set what is expected of every other way to train."""
        training, source = StandInTraining(self._context, self._stand_ins), self._context.workload.source
        roots = {"optimizer": training.optimizer, "scheduler": training.scheduler}
        own = Saved(roots, {id(source)}, copied_bytes=0)
        built = save_surroundings(source, own.paths.keys() - {id(source)})
        everything = save_surroundings(source)
        self._name, self.reach = f"the optimizer {type(training.optimizer).__name__}", set(own.paths)
        self._hooked = training.parameters
        with self._used:
            training.train(until=1)
        self._expected = training.train(self._steps)
        self._toggled = training.toggled
        self._draws = training.draws
        self._findings.outside_of_optimizer = [*set(map(Outside.of, built.changes()))]
        self._findings.shared_by_optimizer = [*set(map(Outside.of, everything.changes()))]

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
        """Whether the hook is seen to be linear, with a gradient of the stand-in's shape or else of the real one."""

        def changed(gradient: torch.Tensor, scale: float) -> torch.Tensor:
            scaled = gradient * scale
            result = hook(scaled)
            return (scaled if result is None else result) / scale

        for form in (self._stand_ins[name].form, self._forms[name]):
            gradient = StandIn(name, form).gradient(0)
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
        if self._toggled:
            refuse(f"{self._name} or its scheduler freezes {min(self._toggled)}")
        for key, path in self._surroundings.paths.items():
            if key in self._used.found:
                refuse(f"{self._name} uses {name_of(path)} without having been given it")

    def _check_saving(self) -> None:
        for use in ("snapshot", "checkpoint"):
            try:
                weights, unpicklable = self._resumed(use)
            except (_NotPickled, UnknownObject) as error:
                self._refuse_saving(use, f"its state cannot be loaded ({error})")
            except Exception as error:
                self._refuse_saving(use, f"it raises {_symptom(error)}")
            finally:
                self._surroundings.put_back()
            if differing := self._differing(weights):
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
        first = StandInTraining(self._context, self._stand_ins)
        state = first.track()
        weights = first.train(self._steps // 2 + 1)
        is_complete = not unpicklable_in(state.tracker)
        saved = _through_pickle(state.whole() if use == "snapshot" else (state.by_parameter(), state.rest()))
        self._surroundings.put_back()
        second = StandInTraining(self._context, self._stand_ins)
        state = second.track()
        for name, parameter in second.parameters.items():
            parameter.detach().copy_(weights[name])
        if use == "snapshot":
            state.restore_whole(saved)
            second.step = first.step
        else:
            while second.step < first.step:
                second.schedule()
            state.restore(*saved)
        weights = second.train(self._steps)
        return weights, None if is_complete else unpicklable_in(state.tracker)

    def _check_made_again(self, remade: list[UnpicklableValue]) -> None:
        """Refuse state that cannot be pickled, even if its loss has not shown in these few updates."""
        training = StandInTraining(self._context, self._stand_ins)
        tracker = training.track().tracker
        training.train(self._steps)
        kept = unpicklable_in(tracker)
        self._surroundings.put_back()
        if missed := not_made_again(kept, remade, _TOLERANCE):
            raise Check.OPTIMIZER.refusal(
                f"workload: {self._name} or its scheduler keeps state in {missed}, which cannot be pickled, so a "
                f"replaced rank or a resume would go on without it. {CURE}"
            )
        self._findings.made_again = [*(self._findings.made_again or ()), *(change.attribute for change, _ in kept)]

    def _check_parts(self) -> None:
        """Train the parts that ranks may get. If each parameter can be trained alone, any division is covered."""
        # Tensor ranks have pieces of the same parameters, and so would draw the same numbers for different elements.
        if self._is_sharded or (self._draws and self._job.tensor_parallel.ranks > 1):
            if not self._try_parts({name: name for name in self._forms}):
                return
            self._check_any_of([_dealt_out(self._forms)])
        if self._job.pipeline.ranks > 1:
            self._check_any_of(self._cuts())

    def _cuts(self) -> list[Division]:
        """Return ways to divide the layers, from the finest that the job may use to coarser ones."""
        layers, ranks = self._context.workload.num_layers, self._job.pipeline.ranks
        given = fixed_cut(self._job)
        divisions: list[Division] = []
        # A rank may hold several stages, which then go round the ranks.
        for cut, parts in product([given], (layers, ranks)) if given else (([1] * layers, layers), ([layers // 2], 2)):
            bounds = list(accumulate(cut))
            divisions.append({name: sum(bound <= layer_of(name) for bound in bounds) % parts for name in self._forms})
        return divisions

    def _check_any_of(self, divisions: Sequence[Division]) -> None:
        """An optimizer may need several layers' parameters, which a rank may well have. So one division will do."""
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
        parts: dict[Hashable, dict[str, StandIn]] = {}
        for name, stand_in in self._stand_ins.items():
            parts.setdefault(division[name], {})[name] = stand_in
        for part in parts.values() if len(parts) > 1 else ():
            try:
                found = self._trained(part)
            except Exception as error:
                return _symptom(error)
            if differing := self._differing(found, exactly=self._draws):
                self._refuse_parts(differing)
        return None

    def _refuse_parts(self, name: str) -> NoReturn:
        if self._draws:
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

    def _trained(self, stand_ins: Mapping[str, StandIn]) -> Weights:
        try:
            return StandInTraining(self._context, stand_ins).train(self._steps)
        finally:
            self._surroundings.put_back()

    def _differing(self, found: Weights, *, exactly: bool = False) -> str | None:
        """Name a weight that is not as expected. Random numbers may be as small as rounding, so they need `exactly`."""
        for name, weight in found.items():
            expected, start = self._expected[name], self._stand_ins[name].value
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


def _dealt_out(forms: Mapping[str, ParameterForm]) -> Division:
    """Divide the parameters in two, so that each half has some with every number of dimensions."""
    seen: Counter[int] = Counter()
    division = {}
    for name, form in forms.items():
        seen[len(form.shape)] += 1
        division[name] = seen[len(form.shape)] % 2
    return division
