"""Runs the workload's optimizer on dummy parameters: small tensors with made-up gradients."""

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.rehearsal.trial import generator_states
from stageward_worker.rank.state.objects import OptimizerState

_GRADIENT_SCALES = (1.0, 0.01, 30.0, 0.3, 3.0, 0.1, 10.0, 1.0, 0.03, 3.0, 1.0, 0.3)
"""One for each step. They vary, so that thresholds such as that of clipping are crossed both ways."""
MOST_STEPS = len(_GRADIENT_SCALES)
_SMALL_SIZE = 8
_SMALL_ELEMENTS = 512
_MEDIUM_ELEMENTS = 1 << 16
_SMALL_MODEL_ELEMENTS = 1 << 18
_MOST_ELEMENTS = 1 << 25
"""The most elements of all dummy parameters together."""

Weights = dict[str, torch.Tensor]


class ParameterSpec(NamedTuple):
    """What an optimizer can know of a parameter, apart from its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    attributes: dict[str, Any]
    """What the workload has set on the parameter, such as a mark that excludes it from weight decay."""

    @classmethod
    def of(cls, parameter: nn.Parameter) -> "ParameterSpec":
        return cls(tuple(parameter.shape), parameter.dtype, parameter.device, dict(vars(parameter)))

    def shrunk(self, most_elements: int, largest_size: float = math.inf) -> "ParameterSpec":
        """Return a smaller shape with the same number of dimensions. `largest_size` bounds each of them."""
        root = round(most_elements ** (1 / max(1, len(self.shape))))
        largest = int(max(2, min(largest_size, root)))
        return self._replace(shape=tuple(min(size, largest) for size in self.shape))


class DummyParameter:
    """A tensor in a parameter's place: its initial value, and its gradient in each step."""

    def __init__(self, name: str, spec: ParameterSpec) -> None:
        self.spec = spec
        self._seed = zlib.crc32(name.encode())
        self.value = self._noise(-1) * 1e-3
        # Methods that tune their own step size respond only to gradients that agree from step to step.
        self._drift = self._noise(-2)

    def gradient(self, step: int) -> torch.Tensor:
        return (self._drift + self._noise(step) / 2) * _GRADIENT_SCALES[step]

    def _noise(self, number: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(self._seed + number)
        return torch.randn(self.spec.shape, generator=generator).to(self.spec.device, self.spec.dtype)


def dummies_by_size(specs: Mapping[str, ParameterSpec]) -> Iterator[dict[str, DummyParameter]]:
    """Yield ever larger dummies, up to the real shapes if those fit. A small model gets its real shapes at once."""
    if _elements(specs) <= _SMALL_MODEL_ELEMENTS:
        yield _dummies_for(specs)
        return
    yield _dummies_for({name: spec.shrunk(_SMALL_ELEMENTS, _SMALL_SIZE) for name, spec in specs.items()})
    medium = {name: spec.shrunk(_MEDIUM_ELEMENTS) for name, spec in specs.items()}
    for larger in (medium, specs):
        if _elements(larger) <= _MOST_ELEMENTS:
            yield _dummies_for(larger)


def _dummies_for(specs: Mapping[str, ParameterSpec]) -> dict[str, DummyParameter]:
    return {name: DummyParameter(name, spec) for name, spec in specs.items()}


def _elements(specs: Mapping[str, ParameterSpec]) -> int:
    return sum(math.prod(spec.shape) for spec in specs.values())


class DummyTraining:
    """An optimizer and its scheduler at work on some dummy parameters."""

    def __init__(self, context: RankContext, dummies: Mapping[str, DummyParameter], *, is_whole: bool = False) -> None:
        """`is_whole` says that the dummies stand for all parameters, so that none of the optimizers may be empty."""
        self._context = context
        self._dummies = dummies
        self.step = 0
        self.parameters = {name: nn.Parameter(dummy.value.clone()) for name, dummy in dummies.items()}
        for name, parameter in self.parameters.items():
            vars(parameter).update(dummies[name].spec.attributes)
        context.seeds.all_for("optimizer")
        build_optimizer = context.workload.whole_optimizer if is_whole else context.workload.optimizer
        self.optimizer = build_optimizer(self.parameters)
        self.scheduler = context.workload.scheduler(self.optimizer)
        self.is_random = False
        """Whether an update has drawn from a global random generator."""
        self.ever_frozen: set[str] = set()
        """The parameters that have been frozen in some step."""

    def track(self) -> OptimizerState:
        """Return its state, which leaves out whatever cannot be pickled."""
        context = self._context
        return OptimizerState(
            self.optimizer,
            self.scheduler,
            self.parameters,
            context.device,
            source=context.workload.source,
            outside=context.findings.outside_of_optimizer,
            may_lose=lambda attribute: True,
        )

    def train(self, until: int) -> Weights:
        """Go on until this many steps are done, and return copies of the weights."""
        context = self._context
        while self.step < until:
            for name, parameter in self.parameters.items():
                gradient = self._dummies[name].gradient(self.step)
                sparse_dimensions = context.findings.sparse.get(name)
                parameter.grad = gradient.to_sparse(sparse_dimensions) if sparse_dimensions else gradient
                if not parameter.requires_grad:
                    self.ever_frozen.add(name)
            context.seeds.all_for("update", self.step)
            generators_before = generator_states(context)
            self.optimizer.step()
            self.is_random |= generator_states(context) != generators_before
            self.end_step()
        return {name: parameter.detach().clone() for name, parameter in self.parameters.items()}

    def end_step(self) -> None:
        """Count the step, and advance the scheduler. That may refuse to go beyond the job's last step."""
        self.step += 1
        if self.scheduler and self.step < self._context.workload.steps:
            self.scheduler.step()
