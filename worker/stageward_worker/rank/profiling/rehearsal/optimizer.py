"""Trains small stand-ins for the parameters with the workload's own optimizer and scheduler.

Each rank has an optimizer of its own, for its part of the model. That equals one optimizer for the whole model only if
no parameter's update depends on the others. And after a recovery it has to go on as if nothing had happened.
"""

import zlib
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from stageward.checks import Check
from stageward.errors import BadInput
from stageward.sizes import fixed_cut
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.findings import Findings
from stageward_worker.rank.profiling.rehearsal.side_channels import UsedParameters
from stageward_worker.rank.profiling.rehearsal.trial import generator_states
from stageward_worker.rank.state.attributes import Outside, outside_roots, save_surroundings
from stageward_worker.rank.state.objects import Change, Saved, name_of
from stageward_worker.rank.state.optimizers import OptimizerState
from stageward_worker.rank.state.pickling import SplitPickler, unpickle_all
from stageward_worker.workloads.contract import layer_of

_LARGEST_SIZE, _MOST_ELEMENTS = 8, 512
_GRADIENT_SCALES = (1.0, 0.01, 30.0, 0.3, 3.0, 0.1, 10.0, 1.0, 0.03, 3.0, 1.0, 0.3)
"""One for each step. They vary, so that thresholds such as that of clipping are crossed both ways."""
_SAVED_AFTER = 7
Weights = dict[str, torch.Tensor]


class StandIn(NamedTuple):
    """A small tensor in a parameter's place: its first value, its gradient in each step, and the parameter's marks."""

    value: torch.Tensor
    gradients: list[torch.Tensor]
    marks: dict[str, Any]

    @classmethod
    def of(cls, name: str, parameter: nn.Parameter) -> "StandIn":
        largest = max(2, min(_LARGEST_SIZE, int(_MOST_ELEMENTS ** (1 / max(1, parameter.ndim)))))
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        shape = [min(size, largest) for size in parameter.shape]
        value, drift, *noises = torch.randn(len(_GRADIENT_SCALES) + 2, *shape, generator=generator).to(parameter)
        # Methods that tune their own step size respond only to gradients that agree from step to step.
        gradients = [(drift + noise / 2) * scale for noise, scale in zip(noises, _GRADIENT_SCALES, strict=True)]
        return cls(value * 1e-3, gradients, dict(vars(parameter)))


class _Training:
    """An optimizer and its scheduler at work on some of the stand-ins."""

    def __init__(self, context: RankContext, stand_ins: Mapping[str, StandIn]) -> None:
        self._context, self._stand_ins, self.step = context, stand_ins, 0
        self.parameters = {name: nn.Parameter(stand_in.value.clone()) for name, stand_in in stand_ins.items()}
        for name, parameter in self.parameters.items():
            vars(parameter).update(stand_ins[name].marks)
        context.seeds.all_for("optimizer")
        self.optimizer = context.workload.optimizer(self.parameters)
        self.scheduler = context.workload.scheduler(self.optimizer)
        self.draws = False
        self.toggled: set[str] = set()
        """The parameters that have been frozen in some step."""

    def track(self) -> OptimizerState:
        context, source = self._context, self._context.workload.source
        outside = outside_roots(source, context.findings.outside_of_optimizer)
        return OptimizerState(self.optimizer, self.scheduler, self.parameters, context.device, {id(source)}, outside)

    def train(self, until: int = len(_GRADIENT_SCALES)) -> Weights:
        context = self._context
        while self.step < until:
            for name, parameter in self.parameters.items():
                gradient, dimensions = self._stand_ins[name].gradients[self.step], context.findings.sparse.get(name)
                parameter.grad = gradient.to_sparse(dimensions) if dimensions else gradient.clone()
                if not parameter.requires_grad:
                    self.toggled.add(name)
            context.seeds.all_for("update", self.step)
            before = generator_states(context)
            self.optimizer.step()
            self.draws |= generator_states(context) != before
            self.schedule()
        return {name: parameter.detach().clone() for name, parameter in self.parameters.items()}

    def schedule(self) -> None:
        """End a step. A scheduler may refuse to go beyond the job's last one."""
        self.step += 1
        if self.scheduler and self.step < self._context.workload.steps:
            self.scheduler.step()


class OptimizerCheck:
    """Adds to `findings` what an update changes in the surroundings, and refuses what would go wrong."""

    def __init__(self, context: RankContext, stand_ins: Mapping[str, StandIn], findings: Findings) -> None:
        """`context` has to hold the same `findings`."""
        self._context, self._job, self._stand_ins, self._findings = context, context.job, stand_ins, findings
        self._surroundings = save_surroundings(context.workload.source)
        self._expected: Weights = {}
        self._name = "the optimizer"
        self._hooked: Mapping[str, nn.Parameter] = {}
        """The stand-ins as the optimizer has left them, with any hooks that it has put on them."""
        self._toggled: set[str] = set()
        self._used = UsedParameters()
        self.reach: Collection[int] = ()
        """The ids of the objects that the optimizer and the scheduler refer to."""

    def run(self) -> None:
        try:
            draws = self._train_whole()
        except BadInput:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"[:200]
            self._findings.warn(None, f"The optimizer is not checked, as it fails on small stand-ins ({cause}).")
            return
        finally:
            self._surroundings.put_back()
        if Check.OPTIMIZER not in self._job.waive:
            self._check_effects()
            self._check_saving()
            self._check_parts(draws=draws)

    def is_same_with(self, changes: Sequence[Change]) -> bool:
        """Whether the updates are the usual ones after these changes to the surroundings."""
        for change in changes:
            change.redo()
        return not self._expected or not self._differing(self._trained(self._stand_ins))

    def _train_whole(self) -> bool:
        """Set what is expected of every other way to train, and return whether the optimizer draws random numbers."""
        training, source = _Training(self._context, self._stand_ins), self._context.workload.source
        roots = {"optimizer": training.optimizer, "scheduler": training.scheduler}
        own = Saved(roots, {id(source)}, copied_bytes=0)
        built = save_surroundings(source, own.paths.keys() - {id(source)})
        everything = save_surroundings(source)
        self._name, self.reach = f"the optimizer {type(training.optimizer).__name__}", set(own.paths)
        self._hooked = training.parameters
        with self._used:
            training.train(until=1)
        self._expected = training.train()
        self._toggled = training.toggled
        self._findings.outside_of_optimizer = [*set(map(Outside.of, built.changes()))]
        self._findings.shared_by_optimizer = [*set(map(Outside.of, everything.changes()))]
        return training.draws

    def _check_effects(self) -> None:
        """Refuse what the optimizer does to parameters besides updating them, where that would not work."""
        data = self._job.data_parallel
        is_sharded = data.ranks > 1 and data.sharding != "none"

        def refuse_sharding(what: str) -> NoReturn:
            raise Check.OPTIMIZER.refusal(
                f"workload: {what}, but under data_parallel.sharding each replica's optimizer has only a share of the "
                "parameters. Set data_parallel.sharding to none, or do that within the layer."
            )

        for name, parameter in self._hooked.items():
            hooks: Any = parameter._backward_hooks or {}
            after_sum = parameter._post_accumulate_grad_hooks
            if hooks and is_sharded:
                refuse_sharding(f"optimizer() puts a hook on the gradient of {name}")
            gradient = self._stand_ins[name].gradients[0]
            if (after_sum and data.ranks > 1) or not all(_is_linear(hook, gradient) for hook in hooks.values()):
                self._job.refuse(
                    Check.BACKWARD,
                    f"workload: optimizer() puts a hook on the gradient of {name}, which would see only a part of it, "
                    "before the division by the loss's count. Change the gradient in the optimizer's step instead.",
                )
        if is_sharded and self._toggled:
            refuse_sharding(f"{self._name} or its scheduler freezes {min(self._toggled)}")
        if is_sharded and (
            others := [path for key, path in self._surroundings.paths.items() if key in self._used.found]
        ):
            refuse_sharding(f"{self._name} uses {name_of(others[0])} without having been given it")

    def _check_saving(self) -> None:
        for use in ("snapshot", "checkpoint"):
            try:
                differing = self._differing(self._resumed(use))
                symptom = f"it updates {differing} differently" if differing else ""
            except Exception as error:
                symptom = f"it raises {type(error).__name__} ({error})"
            finally:
                self._surroundings.put_back()
            if symptom:
                raise Check.OPTIMIZER.refusal(
                    f"workload: {self._name} or its scheduler does not survive a {use}: afterwards, {symptom}. Keep "
                    "their state in tensors, numbers and containers, not in an iterator, a file or a library's object."
                )

    def _resumed(self, use: str) -> Weights:
        """Train with a save and a load half way, as `TrainingState` does them."""
        first = _Training(self._context, self._stand_ins)
        state = first.track()
        weights = first.train(_SAVED_AFTER)
        pickler = SplitPickler()
        pickler.dump(state.whole() if use == "snapshot" else (state.by_parameter(), state.rest()))
        on_host = [tensor.to("cpu", copy=True) for tensor in pickler.tensors]
        self._surroundings.put_back()
        second = _Training(self._context, self._stand_ins)
        state = second.track()
        for name, parameter in second.parameters.items():
            parameter.detach().copy_(weights[name])
        (saved,) = unpickle_all(pickler.structure, on_host)
        if use == "snapshot":
            state.restore_whole(saved)
            second.step = first.step
        else:
            while second.step < first.step:
                second.schedule()
            state.restore(*saved)
        return second.train()

    def _check_parts(self, *, draws: bool) -> None:
        if draws and self._job.world_size > 1:
            self._findings.warn(None, "The optimizer draws random numbers, which depend on how the model is spread.")
        for part_of in self._ways_to_divide():
            parts: dict[Hashable, dict[str, StandIn]] = {}
            for name, stand_in in self._stand_ins.items():
                parts.setdefault(part_of(name), {})[name] = stand_in
            found: Weights = {}
            # A workload may need several layers' parameters to build its optimizer, which a rank may well have.
            with suppress(Exception):
                for part in list(parts.values())[: 1 if draws else None] if len(parts) > 1 else ():
                    found |= self._among_others(part) if draws else self._trained(part)
                break
        else:
            return
        if differing := self._differing(found):
            sharded = self._job.data_parallel.ranks > 1 and self._job.data_parallel.sharding != "none"
            raise Check.OPTIMIZER.refusal(
                f"workload: how {self._name} updates {differing} depends on other parameters, through a statistic over "
                "them or their number or order, but each rank's optimizer has only its own. Use one that treats each "
                "parameter by itself, with groups chosen by name and with clip_grad_norm for clipping. Or set "
                f"pipeline.ranks to 1{' and data_parallel.sharding to none' * sharded}."
            )

    def _ways_to_divide(self) -> Iterator[Callable[[str], Hashable]]:
        """Yield ways to say which part a parameter is in, from the finest that the job may use to coarser ones."""
        data, pipeline = self._job.data_parallel, self._job.pipeline
        if data.ranks > 1 and data.sharding != "none":
            yield str
            yield lambda name: zlib.crc32(name.encode()) % 2
        if pipeline.ranks > 1:
            layers = self._context.workload.num_layers
            for cut in [given] if (given := fixed_cut(self._job)) else ([1] * layers, [layers // 2]):
                yield partial(_stage_of, list(accumulate(cut)))

    def _trained(self, stand_ins: Mapping[str, StandIn]) -> Weights:
        try:
            return _Training(self._context, stand_ins).train()
        finally:
            self._surroundings.put_back()

    def _among_others(self, part: Mapping[str, StandIn]) -> Weights:
        """Train all stand-ins, to draw the usual random numbers, but give those outside `part` other gradients."""
        others = {name: each._replace(gradients=each.gradients[::-1]) for name, each in self._stand_ins.items()}
        return {name: weight for name, weight in self._trained(others | dict(part)).items() if name in part}

    def _differing(self, found: Weights) -> str | None:
        for name, weight in found.items():
            expected, start = self._expected[name], self._stand_ins[name].value
            rounding = 4 * torch.finfo(weight.dtype).eps * expected.norm()
            if (weight - expected).norm() > 1e-4 * (expected - start).norm() + rounding:
                return name
        return None


def _is_linear(hook: Callable[[torch.Tensor], torch.Tensor | None], gradient: torch.Tensor) -> bool:
    def changed(scale: float) -> torch.Tensor:
        result = hook(scaled := gradient * scale)
        return (scaled if result is None else result) / scale

    with suppress(RuntimeError):  # It may need the real parameter's shape.
        return torch.allclose(changed(2.0**-6), changed(2.0**6), rtol=1e-2)
    return True


def _stage_of(bounds: Sequence[int], name: str) -> int:
    return sum(bound <= layer_of(name) for bound in bounds)
