"""Tensors that take the parameters' place while the optimizer is rehearsed, and an optimizer at work on them."""

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.rehearsal.trial import generator_states
from stageward_worker.rank.state.attributes import outside_roots
from stageward_worker.rank.state.optimizers import OptimizerState

_GRADIENT_SCALES = (1.0, 0.01, 30.0, 0.3, 3.0, 0.1, 10.0, 1.0, 0.03, 3.0, 1.0, 0.3)
"""One for each step. They vary, so that thresholds such as that of clipping are crossed both ways."""
MOST_STEPS = len(_GRADIENT_SCALES)
_SMALL_SIZE = 8
_SMALL_ELEMENTS = 512
_MEDIUM_ELEMENTS = 1 << 16
_SMALL_MODEL_ELEMENTS = 1 << 18
_MOST_ELEMENTS = 1 << 25
"""Of all stand-ins together."""

Weights = dict[str, torch.Tensor]


class ParameterForm(NamedTuple):
    """What an optimizer can know of a parameter, apart from its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    marks: dict[str, Any]

    @classmethod
    def of(cls, parameter: nn.Parameter) -> "ParameterForm":
        return cls(tuple(parameter.shape), parameter.dtype, parameter.device, dict(vars(parameter)))

    def shrunk(self, most_elements: int, largest_size: float = math.inf) -> "ParameterForm":
        root = round(most_elements ** (1 / max(1, len(self.shape))))
        largest = int(max(2, min(largest_size, root)))
        return self._replace(shape=tuple(min(size, largest) for size in self.shape))


class StandIn:
    """A tensor in a parameter's place: its first value, its gradient in each step, and the parameter's marks."""

    def __init__(self, name: str, form: ParameterForm) -> None:
        self.form = form
        self._seed = zlib.crc32(name.encode())
        self.value = self._noise(-1) * 1e-3
        # Methods that tune their own step size respond only to gradients that agree from step to step.
        self._drift = self._noise(-2)

    def gradient(self, step: int) -> torch.Tensor:
        return (self._drift + self._noise(step) / 2) * _GRADIENT_SCALES[step]

    def _noise(self, number: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(self._seed + number)
        return torch.randn(self.form.shape, generator=generator).to(self.form.device, self.form.dtype)


def stand_ins_by_size(forms: Mapping[str, ParameterForm]) -> Iterator[dict[str, StandIn]]:
    """Yield ever larger stand-ins, up to the real shapes if those fit. A small model gets its real shapes at once."""
    sizings = [dict(forms)]
    if _elements(forms) > _SMALL_MODEL_ELEMENTS:
        small = {name: form.shrunk(_SMALL_ELEMENTS, _SMALL_SIZE) for name, form in forms.items()}
        medium = {name: form.shrunk(_MEDIUM_ELEMENTS) for name, form in forms.items()}
        sizings = [small, *(each for each in (medium, dict(forms)) if _elements(each) <= _MOST_ELEMENTS)]
    for sizing in sizings:
        yield {name: StandIn(name, form) for name, form in sizing.items()}


def _elements(forms: Mapping[str, ParameterForm]) -> int:
    return sum(math.prod(form.shape) for form in forms.values())


class StandInTraining:
    """An optimizer and its scheduler at work on some of the stand-ins."""

    def __init__(self, context: RankContext, stand_ins: Mapping[str, StandIn]) -> None:
        self._context = context
        self._stand_ins = stand_ins
        self.step = 0
        self.parameters = {name: nn.Parameter(stand_in.value.clone()) for name, stand_in in stand_ins.items()}
        for name, parameter in self.parameters.items():
            vars(parameter).update(stand_ins[name].form.marks)
        context.seeds.all_for("optimizer")
        self.optimizer = context.workload.optimizer(self.parameters)
        self.scheduler = context.workload.scheduler(self.optimizer)
        self.draws = False
        """Whether an update has drawn from a global random generator."""
        self.toggled: set[str] = set()
        """The parameters that have been frozen in some step."""

    def track(self) -> OptimizerState:
        """Return its state, which leaves out whatever cannot be pickled."""
        context = self._context
        source = context.workload.source
        outside = outside_roots(source, context.findings.outside_of_optimizer)
        return OptimizerState(
            self.optimizer, self.scheduler, self.parameters, context.device, {id(source)}, outside, lambda _: True
        )

    def train(self, until: int) -> Weights:
        context = self._context
        while self.step < until:
            for name, parameter in self.parameters.items():
                gradient = self._stand_ins[name].gradient(self.step)
                dimensions = context.findings.sparse.get(name)
                parameter.grad = gradient.to_sparse(dimensions) if dimensions else gradient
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
