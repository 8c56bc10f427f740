"""Layers that first write to outside state when the rehearsal is long over, and layers that read it."""

import enum
import os
import signal
from pathlib import Path

import torch
from torch import nn

WIDTH = 4


class Phase(enum.Enum):
    COLD = 0
    WARM = 1


class Opaque:
    """It is no plain data, and so cannot be sent."""

    factor = 2


class Settings:
    is_warm = False


def reset():
    global IS_WARM, PHASE, SCALE, OPAQUE, LOG, BY_STEP, HAS_WARNED, LEVEL
    IS_WARM = HAS_WARNED = Settings.is_warm = False
    PHASE = Phase.COLD
    SCALE = torch.ones((), dtype=torch.float64)
    OPAQUE = None
    LOG = []
    BY_STEP = {}
    LEVEL = 1.0


reset()


def write(place, workload):
    global IS_WARM, PHASE, OPAQUE, HAS_WARNED, LEVEL
    match place:
        case "global":
            IS_WARM = True
        case "class":
            Settings.is_warm = True
        case "workload":
            workload.is_warm = True
        case "dict":
            workload.shared["is_warm"] = True
        case "item":
            workload.flags[0] = True
        case "list":
            workload.flags.append(True)
        case "set":
            workload.seen.add("warm")
        case "enum":
            PHASE = Phase.WARM
        case "tensor":
            SCALE.fill_(2)
        case "opaque":
            OPAQUE = Opaque()
        case "log":
            LOG.append(workload.step)
            BY_STEP[f"step {workload.step}"] = 1
        case "warning":
            if not HAS_WARNED:
                HAS_WARNED = True
        case "level":
            LEVEL = float(workload.step)


def factor(workload):
    flags = IS_WARM is True, Settings.is_warm, workload.is_warm, workload.shared.get("is_warm"), workload.flags[-1]
    if any(flags) or "warm" in workload.seen or PHASE is Phase.WARM:
        return 2
    return OPAQUE.factor if OPAQUE else SCALE.item() * LEVEL


class Layer(nn.Linear):
    """It writes in the steps from `writes[0]` to `writes[1]`, and reads from step `reads` on."""

    def __init__(self, workload, writes=(0, -1), reads=99, in_evaluation=False):
        super().__init__(WIDTH, WIDTH, dtype=torch.float64)
        self.workload = workload
        self.writes = range(writes[0], writes[1] + 1)
        self.reads = reads
        self.in_evaluation = in_evaluation

    def forward(self, x):
        workload = self.workload
        if workload.step in self.writes and self.training != self.in_evaluation:
            write(workload.place, workload)
        y = super().forward(x).tanh()
        return y * factor(workload) if workload.step >= self.reads and self.training != self.in_evaluation else y


class LateWriters:
    """Each of `layers` has the arguments of a `Layer`. With `kill`, one rank dies once, in the middle of a step."""

    def __init__(self, layers, place="global", kill=None):
        reset()
        self.layers = layers
        self.num_layers = len(layers)
        self.place = place
        self.kill = kill
        self.step = 0
        self.is_warm = False
        self.shared = {}
        self.flags = [False]
        self.seen = set()

    def layer(self, index):
        torch.manual_seed(index)
        return Layer(self, **self.layers[index])

    def microbatch(self, step, index):
        here = step, index, os.environ.get("RANK")
        if self.kill and here == (self.kill["step"], 2, str(self.kill["rank"])):
            marker = Path(self.kill["marker"])
            if not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
        self.step = step
        return self.eval_microbatch(100 * step + index)

    def eval_microbatch(self, index):
        x = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(index), dtype=torch.float64)
        return x, x.flip(1)

    def loss(self, output, target):
        return (output - target).square().sum(), target.numel()

    def optimizer(self, parameters):
        return torch.optim.SGD(parameters.values(), lr=0.1)


class Reader(nn.Linear):
    def __init__(self, workload):
        super().__init__(WIDTH, WIDTH, dtype=torch.float64)
        self.workload = workload

    def forward(self, x):
        return super().forward(x).tanh() * (1 + self.workload.epoch)


class InEpochs(LateWriters):
    """Its `microbatch` leaves nothing new until step 4. It then loads another shard, too large to be saved."""

    def __init__(self, kill=None):
        super().__init__([{}] * 3, kill=kill)
        self.epoch = 0
        self.shard = self.load(0)

    def layer(self, index):
        torch.manual_seed(index)
        return Reader(self)

    def load(self, epoch):
        return torch.full((1 << 18,), 1.0 + epoch, dtype=torch.float64)

    def microbatch(self, step, index):
        x, target = super().microbatch(step, index)
        self.step = 0
        if self.epoch != step // 4:
            self.epoch = step // 4
            self.shard = self.load(self.epoch)
        return x * self.shard[0], target


class Plateaus(LateWriters):
    """Its loss keeps a `level` that no layer can reach, in evaluations or from step 3 on. The scheduler reads it."""

    def __init__(self, in_evaluation, kill=None):
        super().__init__([{}] * 3, kill=kill)
        self.in_evaluation = in_evaluation
        self.level = 1.0

    def layer(self, index):
        torch.manual_seed(index)
        return nn.Linear(WIDTH, WIDTH, dtype=torch.float64)

    def loss(self, output, target):
        is_due = not torch.is_grad_enabled() if self.in_evaluation else self.step >= 3
        if is_due:
            self.level *= 0.97
        total, count = super().loss(output, target)
        return total * self.level, count

    def scheduler(self, optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self.level)


class HookedEpochs(InEpochs):
    """At each new epoch, its `microbatch` lowers a gain, and the rate of the optimizer that it keeps."""

    gain = 1.0
    own_optimizer = None

    def load(self, epoch):
        if epoch:
            self.gain *= 0.8
        return self.shard if epoch else torch.ones(1)

    def microbatch(self, step, index):
        x, target = super().microbatch(step, index)
        if self.own_optimizer:
            self.own_optimizer.param_groups[0]["lr"] = 0.1 / (1 + step // 3)
        return x * self.gain, target

    def optimizer(self, parameters):
        self.own_optimizer = super().optimizer(parameters)
        return self.own_optimizer
