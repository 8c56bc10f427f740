"""Layers, optimizers and data that do what real ones do beyond the textbook, and a workload that combines them."""

import itertools
import os
import random
import signal
import sys
import threading
import weakref
from collections import deque
from pathlib import Path

import numpy
import torch
from torch import nn

WIDTH = 8
WIDE = 20_000
CALLS = {}
BUILT = []
IS_WARM = False
TOTAL_CALLS = 0
LOG = []


class Plain(nn.Linear):
    def __init__(self, workload, index):
        super().__init__(WIDTH, WIDTH, dtype=torch.float64)
        self.prepare(workload, index)

    def prepare(self, workload, index):
        pass

    def forward(self, x):
        return torch.tanh(self.linear(x))

    def linear(self, x):
        return nn.functional.linear(x, self.weight, self.bias)


class Wide(nn.Module):
    """Too large for the rehearsal to begin with stand-ins of its real shapes."""

    def __init__(self, workload, index):
        super().__init__()
        self.up = nn.Linear(WIDTH, WIDE, dtype=torch.float64)
        self.down = nn.Linear(WIDE, WIDTH, dtype=torch.float64)

    def forward(self, x):
        return self.down(self.up(x).tanh()).tanh()


class Known(Plain):
    def prepare(self, workload, index):
        BUILT.extend(map(weakref.ref, self.parameters()))


class BreaksOurCode(Plain):
    """Its first forward takes away what Stageward's own code needs next, as a bug in that would."""

    def prepare(self, workload, index):
        self.module, self.name = workload.broken

    def linear(self, x):
        setattr(sys.modules[f"stageward_worker.rank.{self.module}"], self.name, None)
        return super().linear(x)


class Counter(Plain):
    calls = 0

    def linear(self, x):
        self.calls += self.training
        return super().linear(x) * min(1, self.calls / 30)


class Iterating(Plain):
    def prepare(self, workload, index):
        self.calls = itertools.count(1)

    def linear(self, x):
        self.last = next(self.calls)
        return super().linear(x) * min(1, self.last / 30)


class ExtraState(Iterating):
    last = 0

    def get_extra_state(self):
        return {"last": self.last}

    def set_extra_state(self, state):
        self.last, self.calls = state["last"], itertools.count(state["last"] + 1)


class InClosure(Plain):
    def prepare(self, workload, index):
        calls = 0

        def warm_up(module, inputs, output):
            nonlocal calls
            calls += 1
            return output * min(1, calls / 30)

        self.register_forward_hook(warm_up)


class InGlobal(Plain):
    def prepare(self, workload, index):
        self.index, CALLS[index] = index, 0

    def linear(self, x):
        CALLS[self.index] += 1
        return super().linear(x) * min(1, CALLS[self.index] / 30)


class OwnGenerators(Plain):
    def prepare(self, workload, index):
        self.generators = torch.Generator().manual_seed(index), numpy.random.default_rng(index), random.Random(index)

    def linear(self, x):
        torchs, numpys, pythons = self.generators
        return super().linear(x) * (torch.rand((), generator=torchs).item() + numpys.random() + pythons.random())


class GlobalGenerators(Plain):
    def linear(self, x):
        return nn.functional.dropout(super().linear(x), 0.2) * (random.random() + numpy.random.rand())


class Unseeded(Plain):
    def linear(self, x):
        return super().linear(x) * numpy.random.default_rng().random()


class RunningMean(Plain):
    """Keeps it in a plain tensor, which `state_dict` does not see."""

    def prepare(self, workload, index):
        self.mean = torch.zeros(WIDTH, dtype=torch.float64)

    def linear(self, x):
        self.mean.lerp_(x.detach().mean(0).cpu(), 0.3)
        return super().linear(x - self.mean.to(x.device))


class MemoryBank(Plain):
    def prepare(self, workload, index):
        self.bank = deque(maxlen=3)

    def linear(self, x):
        self.bank.append(x.detach())
        return super().linear(x + self.bank[0])


class Cached(Plain):
    table = None

    def linear(self, x):
        if self.table is None:
            self.table = torch.arange(WIDTH, device=x.device).cos()
        return super().linear(x + self.table)


class Spectral(Plain):
    def prepare(self, workload, index):
        nn.utils.parametrizations.spectral_norm(self)


class Clamped(Plain):
    def linear(self, x):
        self.weight.data.clamp_(-0.2, 0.2)
        return super().linear(x)


class ShrunkLate(Plain):
    """It changes its weight only from the third step on, which the rehearsal cannot see."""

    def prepare(self, workload, index):
        self.workload = workload

    def linear(self, x):
        if self.workload.step >= 3:
            self.weight.data.mul_(0.9)
        return super().linear(x)


class ClampedOpenly(Plain):
    """Autograd sees this change, and refuses the backward of any earlier forward."""

    def linear(self, x):
        with torch.no_grad():
            self.weight.clamp_(-0.2, 0.2)
        return super().linear(x)


class InitialisedByData(Plain):
    def prepare(self, workload, index):
        self.register_buffer("ready", torch.tensor(0))

    def linear(self, x):
        if not self.ready:
            self.bias.data.copy_(-x.detach().mean(0))
            self.ready += 1
        return super().linear(x)


class MergedForEvaluation(Plain):
    def prepare(self, workload, index):
        self.weight.requires_grad, self.merged = False, False
        self.adapter = nn.Parameter(torch.zeros_like(self.weight))

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += self.adapter.data * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def linear(self, x):
        return super().linear(x) + (0 if self.merged else x @ self.adapter.T)


class Annealed(Plain):
    """Reads the step that `microbatch` has noted."""

    def prepare(self, workload, index):
        self.factor = lambda: 1.0 if workload.step < 3 else 0.5

    def linear(self, x):
        return super().linear(x) * self.factor()


class SeededByWorkload(Plain):
    def prepare(self, workload, index):
        nn.init.normal_(self.weight, std=0.3, generator=workload.generator)


class Hooked(Plain):
    """Changes its output's gradient."""

    def linear(self, x):
        y = super().linear(x)
        if y.requires_grad:
            self.latest = y.detach()
            y.register_hook(self.change)
        return y


class ClipsGradient(Hooked):
    def change(self, gradient):
        return gradient.clamp(-0.1, 0.1)


class StashesForBackward(Hooked):
    def change(self, gradient):
        return gradient * (self.latest > 0)


class DropsGradient(Hooked):
    def change(self, gradient):
        return nn.functional.dropout(gradient, 0.3) * random.random()


class Injected(torch.autograd.Function):
    """Passes `x` on, and gives `loss` a gradient of 1, as if it had been added to the sum that `loss()` returns."""

    @staticmethod
    def forward(ctx, x, loss):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


class Router(Plain):
    def linear(self, x):
        y = super().linear(x)
        return Injected.apply(y, self.penalty(y))

    def penalty(self, y):
        """A mean over the micro-batch, times its count of terms."""
        return 0.1 * y.square().mean() * y.numel()


class RouterOfMean(Router):
    def penalty(self, y):
        return 0.1 * y.square().mean()


class RouterOfFaintMean(Router):
    """Beside the gradient of the loss, its own is lost in the rounding."""

    def penalty(self, y):
        return 1e-6 * y.square().mean()


class RouterOfBoth(Router):
    def linear(self, x):
        y = nn.functional.linear(x, self.weight)
        return Injected.apply(y + self.bias, self.penalty(y) + self.bias.square().mean())


class NoisyRouter(Router):
    def penalty(self, y):
        return super().penalty(y * torch.rand_like(y))


class RouterToldTheCount(Router):
    def prepare(self, workload, index):
        self.count = lambda: workload.count

    def penalty(self, y):
        return 0.1 * y.square().mean() * self.count()


class PassesTheCount(Plain):
    def forward(self, x):
        return super().forward(x), torch.full((), x.numel(), device=x.device)


class RouterGivenTheCount(Plain):
    def forward(self, x, count):
        y = self.linear(x)
        return Injected.apply(y, 0.1 * y.square().mean() * count).tanh()


class RescalesGradient(Hooked):
    """Like a quantiser, it divides by the largest value, which is 0 for a gradient of zeros."""

    def change(self, gradient):
        return gradient / gradient.abs().max() * gradient.abs().max()


class KeepsLambda(Plain):
    """What it cannot pickle makes no difference until its tenth call."""

    def prepare(self, workload, index):
        self.calls = lambda: 0

    def linear(self, x):
        calls = self.calls() + self.training
        self.calls = lambda: calls
        return super().linear(x) * (1 if calls < 10 else 0.5)


class StartsGenerator(Plain):
    factors = None

    def linear(self, x):
        self.factors = self.factors or (1 if call < 10 else 0.5 for call in itertools.count())
        return super().linear(x) * next(self.factors)


class KeepsLambdaLater(Plain):
    """From step 2 on, which the rehearsal does not reach, it keeps the step in which it began."""

    def prepare(self, workload, index):
        self.step, self.began = lambda: workload.step, None

    def linear(self, x):
        if (step := self.step()) > 1 and not self.began:
            self.began = lambda: step
        return Plain.linear(self, x) / (self.began() if self.began else 1)


class CachesLambda(Plain):
    """It cannot pickle these, but makes them again when they are missing."""

    activation = None

    def linear(self, x):
        if not self.activation:
            self.activation, self.lock = lambda y: y.sin(), threading.Lock()
        with self.lock:
            return self.activation(super().linear(x))


class LambdaInExtraState(Plain):
    def get_extra_state(self):
        return {"activation": lambda y: y}

    def set_extra_state(self, state):
        pass


class CountsByModule(Plain):
    """Its counts lie under keys that all read alike."""

    def prepare(self, workload, index):
        self.counts = {nn.Identity(): [0], nn.Identity(): [0]}

    def linear(self, x):
        one, other = self.counts.values()
        one[0] += self.training
        other[0] += 2 * self.training
        return super().linear(x) * (1 + one[0]) / (2 + other[0] ** 0.5) / 4


class ReadsCallsOfData(Plain):
    def prepare(self, workload, index):
        self.asked = lambda: workload.asked

    def linear(self, x):
        return super().linear(x) * min(1, self.asked() / 100)


class Leaves(Plain):
    def prepare(self, workload, index):
        self.shared = workload.shared

    def linear(self, x):
        self.shared["mask"] = (x > 0).detach()
        return super().linear(x)


class LeavesGraph(Leaves):
    def linear(self, x):
        self.shared["mask"] = Plain.linear(self, x)
        return self.shared["mask"]


class Reads(Leaves):
    def linear(self, x):
        return Plain.linear(self, x) * self.shared.get("mask", 1)


class ReadsBehindGate(Leaves):
    """Like an adapter, it starts out as if the branch were not there."""

    def prepare(self, workload, index):
        self.shared, self.gate = workload.shared, nn.Parameter(torch.zeros(WIDTH, dtype=torch.float64))

    def linear(self, x):
        return Plain.linear(self, x) + self.gate * self.shared.get("mask", 1)


class RemembersBehindGate(ReadsBehindGate):
    last = 0

    def linear(self, x):
        y, self.last = Plain.linear(self, x) + self.gate * self.last, x.detach().mean(0)
        return y


class LeavesFullMask(Leaves):
    """Its mask hides nothing in the first micro-batches."""

    def linear(self, x):
        self.shared["mask"] = x.detach().abs() < 3.2
        return Plain.linear(self, x)


class LeavesWeights(Leaves):
    def linear(self, x):
        self.shared["weights"] = x.detach().sigmoid()
        return Plain.linear(self, x)


class LogsWeights(Leaves):
    def linear(self, x):
        if "weights" in self.shared:
            round(float(self.shared["weights"].sum()))
        return Plain.linear(self, x)


class FillsCache(Leaves):
    def linear(self, x):
        if "table" not in self.shared:
            self.shared["table"] = torch.linspace(0.5, 1, WIDTH, device=x.device)
        return Plain.linear(self, x) * self.shared["table"]


class Flagged(Plain):
    """The workload's `flag_in` says where its flag is."""

    is_warm = False

    def prepare(self, workload, index):
        global IS_WARM, TOTAL_CALLS
        IS_WARM = Flagged.is_warm = False
        TOTAL_CALLS = 0
        self.workload = workload

    def set_flag(self):
        global IS_WARM
        match self.workload.flag_in:
            case "global":
                IS_WARM = True
            case "class":
                Flagged.is_warm = True
            case "workload":
                self.workload.is_warm = True
            case "dict":
                self.workload.shared["is_warm"] = True
            case "item":
                self.workload.flags[0] = True
            case "list":
                self.workload.flags.append(True)

    def flag(self):
        workload = self.workload
        return IS_WARM or Flagged.is_warm or workload.is_warm or workload.shared.get("is_warm") or workload.flags[-1]


class SetsFlag(Flagged):
    def linear(self, x):
        self.set_flag()
        return super().linear(x)


class ReadsFlagLate(Flagged):
    def linear(self, x):
        return super().linear(x) * (2 if self.workload.step >= 4 and self.flag() else 1)


class ReadsFlagWithLateEffect(Flagged):
    def linear(self, x):
        return super().linear(x) * (1 + self.flag() * (self.workload.step >= 4))


class CountsAndLogs(Flagged):
    def linear(self, x):
        global TOTAL_CALLS
        TOTAL_CALLS += 1
        LOG.append(f"call {TOTAL_CALLS:3d}, warm: {IS_WARM}")
        return super().linear(x)


class CountsAndLogsLate(CountsAndLogs):
    def linear(self, x):
        return super().linear(x) if self.workload.step >= 3 else Plain.linear(self, x)


class WarmsUpByTotalCalls(CountsAndLogs):
    def linear(self, x):
        return super().linear(x) * (2 if TOTAL_CALLS > 30 else 1)


class FrozenReader(Leaves):
    def prepare(self, workload, index):
        self.shared = workload.shared
        self.requires_grad_(False)

    def linear(self, x):
        return Plain.linear(self, x) * self.shared.get("temperature", 1)


def LocalClass(workload, index):
    class Ramp(Plain):
        def linear(self, x):
            return super().linear(x) * min(1, workload.step / 5)

    return Ramp(workload, index)


class Lends(Plain):
    def prepare(self, workload, index):
        workload.shared["lender"] = self


class Borrows(Leaves):
    def linear(self, x):
        return Plain.linear(self, x) @ self.shared["lender"].weight


class SharesMemory(Plain):
    def prepare(self, workload, index):
        self.weight = nn.Parameter(workload.shared["lender"].weight.detach().T)


class SpoilsInput(Plain):
    def linear(self, x):
        return super().linear(x.mul_(2))


class Lookahead(torch.optim.Optimizer):
    """Wraps another optimizer, shares its groups, and keeps its own state in plain attributes."""

    def __init__(self, parameters):
        self.inner = torch.optim.Adam(parameters.values(), lr=0.02)
        self.param_groups, self.defaults, self.steps = self.inner.param_groups, self.inner.defaults, 0
        self.slow = [parameter.detach().clone() for parameter in parameters.values()]

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.steps += 1
        for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True) if self.steps % 2 == 0 else ():
            fast.copy_(slow.lerp_(fast, 0.5))

    def zero_grad(self):
        self.inner.zero_grad()


class OwnMomentum(torch.optim.Optimizer):
    """Keeps its state by `id`, and counts its steps in the group."""

    def __init__(self, parameters):
        super().__init__(parameters.values(), {"lr": 0.1, "steps": 0})
        self.velocity = {}

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["steps"] += 1
        for parameter in group["params"]:
            self.velocity[id(parameter)] = 0.9 * self.velocity.get(id(parameter), 0) + parameter.grad
            parameter -= group["lr"] * self.velocity[id(parameter)] / group["steps"]


def _before_each_step(parameters, change):
    optimizer = torch.optim.SGD(parameters.values(), lr=0.1)
    optimizer.register_step_pre_hook(lambda *_: change() and None)
    return optimizer


def _iterating_optimizer(parameters):
    steps = itertools.count(1)
    return _before_each_step(
        parameters, lambda: torch._foreach_div_([p.grad for p in parameters.values()], next(steps))
    )


def _hooking(change):
    def make(parameters):
        for parameter in parameters.values():
            parameter.register_hook(change)
        return torch.optim.SGD(parameters.values(), lr=0.1)

    return make


def _masking(parameters):
    masks = {parameter: parameter.detach().abs() > 0.15 for parameter in parameters.values()}
    return _before_each_step(parameters, lambda: [p.grad.mul_(mask) for p, mask in masks.items()])


class Thawing(torch.optim.SGD):
    """Keeps the biases frozen for two steps."""

    def __init__(self, parameters):
        super().__init__(parameters.values(), lr=0.1)
        self.steps, self.biases = 0, [p.requires_grad_(False) for p in parameters.values() if p.ndim == 1]

    def step(self):
        super().step()
        self.steps += 1
        for bias in self.biases if self.steps == 2 else ():
            bias.requires_grad_(True)


def _noisy(scale):
    def make(parameters):
        return _before_each_step(
            parameters, lambda: [p.grad.add_(torch.randn_like(p), alpha=scale) for p in parameters.values()]
        )

    return make


def _jittering(parameters):
    """It draws one number in each step, which is the same on every rank."""
    return _before_each_step(
        parameters, lambda: torch._foreach_mul_([p.grad for p in parameters.values()], random.random())
    )


def _for_real_shapes(make):
    def checked(parameters):
        if any(size not in (WIDTH, WIDE) for p in parameters.values() for size in p.shape) or not any(
            WIDE in p.shape for p in parameters.values()
        ):
            raise ValueError("These are not the model's shapes.")
        return make(parameters)

    return checked


def _for_marked(parameters):
    """It knows the parameters that the layers were built with, and no others."""
    if not all(any(p is built() for built in BUILT) for p in parameters.values()):
        raise ValueError("These are not the model's parameters.")
    return torch.optim.SGD(parameters.values(), lr=0.1)


def _for_both_ends(parameters):
    return torch.optim.SGD(parameters.values(), lr=0.1 * parameters["0.bias"].ndim * parameters["3.bias"].ndim)


def _by_table(parameters):
    """It has a rate for each of six steps, and no more."""
    factors = [1, 0.9, 0.8, 0.7, 0.6, 0.5]
    return _before_each_step(
        parameters, lambda: torch._foreach_mul_([p.grad for p in parameters.values()], factors.pop(0))
    )


class ByKind(torch.optim.Optimizer):
    """One optimizer for matrices and one for the rest, as Muon is used. It needs parameters of both kinds."""

    def __init__(self, parameters):
        matrices = torch.optim.SGD([p for p in parameters.values() if p.ndim == 2], lr=0.1, momentum=0.9)
        self.parts = matrices, torch.optim.Adam([p for p in parameters.values() if p.ndim != 2], lr=0.01)
        self.param_groups, self.defaults = [group for part in self.parts for group in part.param_groups], {}

    def step(self):
        for part in self.parts:
            part.step()

    def zero_grad(self):
        for part in self.parts:
            part.zero_grad()


class CountsInLambda(torch.optim.SGD):
    """What it cannot pickle makes no difference until its hundredth step."""

    def __init__(self, parameters):
        super().__init__(parameters.values(), lr=0.1)
        self.steps = lambda: 0

    def step(self):
        steps = self.steps() + 1
        self.steps = lambda: steps
        if steps % 100:
            super().step()


class CachesUpdate(torch.optim.SGD):
    update = None

    def __init__(self, parameters):
        super().__init__(parameters.values(), lr=0.1, momentum=0.9)

    def step(self):
        self.update = self.update or (lambda: torch.optim.SGD.step(self))
        self.update()


def _clips_if_wide(gradient):
    return gradient.view(WIDE, -1).clamp(-0.1, 0.1).view_as(gradient)


def _hooking_wide(parameters):
    if "0.up.weight" in parameters:
        parameters["0.up.weight"].register_hook(_clips_if_wide)
    return torch.optim.SGD(parameters.values(), lr=0.1)


MEDDLING = {
    "noise": _noisy(0.01),
    "faint noise": _noisy(1e-9),
    "jitter": _jittering,
    "real shapes": _for_real_shapes(lambda named: torch.optim.SGD(named.values(), lr=0.1, momentum=0.9)),
    "real shapes, clips": _for_real_shapes(lambda named: OPTIMIZERS["clips"](named)),
    "real parameters": _for_marked,
    "both ends": _for_both_ends,
    "table": _by_table,
    "by kind": ByKind,
    "lambda": CountsInLambda,
    "cached lambda": CachesUpdate,
    "wide clipping hook": _hooking_wide,
    "hooks": _hooking(lambda gradient: gradient / 2),
    "clipping hooks": _hooking(lambda gradient: gradient.clamp(-0.1, 0.1)),
    "masks": _masking,
    "thaws": Thawing,
}
"""Optimizers that do more to their parameters than to update them, or that ask more of them."""
OPTIMIZERS = {
    "momentum": lambda parameters: torch.optim.SGD(parameters.values(), lr=0.1, momentum=0.9),
    "wrapper": Lookahead,
    "own state": OwnMomentum,
    "clips": lambda named: _before_each_step(named, lambda: [nn.utils.clip_grad_norm_(named.values(), 0.1)]),
    "by position": lambda named: torch.optim.SGD(
        [{"params": [p], "lr": 0.1 / n} for n, p in enumerate(named.values(), 1)]
    ),
    "iterator": _iterating_optimizer,
}


class Traits:
    """A chain of the named layers. With `kill`, its `rank`, or else any that reads data, dies once in a step."""

    def __init__(
        self,
        layers=("Plain",) * 4,
        optimizer="momentum",
        data="pure",
        kill=None,
        tied=(),
        mean=False,
        broken=(),
        flag_in="global",
    ):
        self.flag_in = flag_in
        self.is_warm = False
        self.flags = [False]
        self.mean, self.broken, self.asked = mean, broken, 0
        self.kinds, self.num_layers, self.kill, self.tied = layers, len(layers), kill, tied
        self.optimizer = (OPTIMIZERS | MEDDLING).get(optimizer) or getattr(self, f"_{optimizer}")
        self.data = getattr(self, f"_{data.replace(' ', '_')}")
        self.generator, self.shared, self.step = torch.Generator().manual_seed(1), {}, 0
        self.numbers, self.kept, self.salt = itertools.count(), {}, random.SystemRandom().randrange(1 << 30)

    def layer(self, index):
        torch.manual_seed(index)
        return globals()[self.kinds[index]](self, index)

    def microbatch(self, step, index):
        is_due = self.kill and (step, index % 4) == (self.kill["step"], 2) and "RANK" in os.environ
        if (
            is_due
            and self.kill["rank"] in (None, int(os.environ["RANK"]))
            and not (marker := Path(self.kill["marker"])).exists()
        ):
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        x, self.step = self.data(step, index), step
        self.count = x.numel()
        return x, x.flip(1)

    def eval_microbatch(self, index):
        return self._pure(0, index), self._pure(0, index).flip(1)

    def loss(self, output, target):
        squares = (output - target).square()
        return (squares.mean(), 1) if self.mean else (squares.sum(), target.numel())

    def scheduler(self, optimizer):
        schedulers = torch.optim.lr_scheduler
        parts = [schedulers.LinearLR(optimizer, 0.5, total_iters=2), schedulers.CosineAnnealingLR(optimizer, 9)]
        return schedulers.SequentialLR(optimizer, parts, [2])

    def _anneals(self, parameters):
        shared = self.shared
        return _before_each_step(parameters, lambda: shared.update(temperature=0.9 * shared.get("temperature", 1)))

    def _averages(self, parameters):
        lender = self.shared.get("lender")
        return _before_each_step(parameters, lambda: lender and [lender.bias.detach().lerp_(lender.weight[0], 0.1)])

    def _pure(self, step, index):
        return torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(100 * step + index), dtype=torch.float64)

    def _counted(self, step, index):
        self.asked += 1
        return self._pure(step, index)

    def _cached(self, step, index):
        return self.kept.setdefault((step, index), self._pure(step, index))

    def _iterator(self, step, index):
        return self._pure(0, next(self.numbers))

    def _own_generator(self, step, index):
        return torch.randn(4, WIDTH, generator=self.generator, dtype=torch.float64)

    def _iterator_by_step(self, step, index):
        if step != self.step:
            self.kept["step"] = next(self.numbers)
        return self._pure(self.kept["step"], index)

    def _cached_iterator(self, step, index):
        return self.kept.setdefault((step, index), self._iterator(step, index))

    def _shuffled_unseeded(self, step, index):
        return self._pure(self.salt + step, index)

    def _curriculum(self, step, index):
        return self._pure(step + ("mask" in self.shared), index)
