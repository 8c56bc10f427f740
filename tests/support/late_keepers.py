"""Workloads whose loss begins to keep something in step 3, and whose loss, layers, data or schedule then read it."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn

WIDTH = 4
FIRST_STEP = 3
TABLE = {}


class Opaque:
    def __init__(self, level):
        self.level = level


class Keeper:
    """With `kill`, one rank dies once, in the middle of a step."""

    num_layers = 3

    def __init__(self, kill=None):
        self.kill = kill
        self.step = 0

    def layer(self, index):
        torch.manual_seed(index)
        return nn.Linear(WIDTH, WIDTH, dtype=torch.float64)

    def microbatch(self, step, index):
        here = step, index, os.environ.get("RANK")
        if self.kill and here == (self.kill["step"], 3, str(self.kill["rank"])):
            marker = Path(self.kill["marker"])
            if not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
        self.step = step
        x = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(100 * step + index), dtype=torch.float64)
        return x, x.flip(1)

    def loss(self, output, target):
        total = (output - target).square().sum()
        if self.step >= FIRST_STEP:
            total = total * self.keep(total.item())
        return total, target.numel()

    def keep(self, loss):
        """Returns a factor for the loss."""
        return 1

    def optimizer(self, parameters):
        return torch.optim.SGD(parameters.values(), lr=0.05)


class Remembering(Keeper):
    """What its loss keeps decides the later losses."""

    def __init__(self, kind, log=None, kill=None):
        super().__init__(kill)
        self.kind = kind
        self.log = log
        self.kept = None
        self.count = 0
        self.bank = torch.zeros(3 << 20 if kind == "vault" else 1 << 18, dtype=torch.float64)
        self.history = {}
        self.criterion = nn.Module()
        self.criterion.register_buffer("centre", torch.zeros((), dtype=torch.float64))

    def keep(self, loss):
        match self.kind:
            case "count":
                self.count += 1
                return 1 + self.count / 20
            case "large":
                if self.kept is None:
                    self.kept = torch.full((1 << 18,), loss, dtype=torch.float64)
                return 1 + self.kept[0].item() / 100
            case "bank" | "vault":
                self.bank.add_(0.05)
                return 1 + self.bank[0].item()
            case "table":
                self.history[f"step {self.step}"] = loss
                return 1 + sum(self.history.values()) / 1000
            case "module":
                if self.kept is None:
                    self.kept = nn.Module()
                    self.kept.level = nn.Parameter(torch.tensor(loss / 100, dtype=torch.float64), requires_grad=False)
                return 1 + self.kept.level.item()
            case "buffer":
                self.criterion.centre.add_(0.05)
                return 1 + self.criterion.centre.item()
            case "lambda":
                self.kept = self.kept or (lambda: 1 + loss / 100)
                return self.kept()
            case "file":
                self.kept = self.kept or open(self.log, "a")  # noqa: SIM115
                print(loss, file=self.kept, flush=True)
                return 1


class Caching(Keeper):
    """From step 3 on, its `microbatch` reads a new shard in each step, and keeps them all."""

    def __init__(self, kill=None):
        super().__init__(kill)
        self.shards = {}

    def microbatch(self, step, index):
        x, target = super().microbatch(step, index)
        if step >= FIRST_STEP and f"shard {step}" not in self.shards:
            self.shards[f"shard {step}"] = torch.full((1 << 18,), 1 + step / 100, dtype=torch.float64)
        return x * self.shards.get(f"shard {step}", [1])[0], target


class LookingUp(nn.Linear):
    def __init__(self, workload, reads):
        super().__init__(WIDTH, WIDTH, dtype=torch.float64)
        self.workload = workload
        self.reads = reads

    def forward(self, x):
        workload = self.workload
        y = super().forward(x)
        return y * TABLE.get(workload.key(workload.step - 1), 1) if workload.step >= self.reads else y


class Tabulating(Keeper):
    """Its loss makes an entry in each step from `writes` on. Layer 0 looks up the last one from step `reads` on."""

    def __init__(self, writes, reads, kill=None):
        super().__init__(kill)
        TABLE.clear()
        self.writes = writes
        self.reads = reads

    def key(self, step):
        return step if self.writes < FIRST_STEP else f"step {step}"

    def layer(self, index):
        torch.manual_seed(index)
        return LookingUp(self, self.reads if index == 0 else 99)

    def loss(self, output, target):
        if self.step >= self.writes:
            TABLE[self.key(self.step)] = 0.5
        return super().loss(output, target)


class Scheduled(Keeper):
    """From step 14 on, its rate goes by a level that cannot be sent, or that its loss sets from the start."""

    def __init__(self, is_late, kill=None):
        super().__init__(kill)
        self.is_late = is_late
        self.kept = Opaque(1.0)

    def loss(self, output, target):
        if self.step >= FIRST_STEP or not self.is_late:
            self.kept = Opaque(1 / (1 + self.step))
        return super().loss(output, target)

    def scheduler(self, optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self.kept.level if step >= 14 else 1)


class LoggingScheduler(Keeper):
    """Its scheduler prints a mean of the losses, and counts its own calls."""

    def __init__(self, kill=None):
        super().__init__(kill)
        self.losses = []
        self.calls = 0

    def loss(self, output, target):
        total, count = super().loss(output, target)
        self.losses.append(total.item())
        return total, count

    def scheduler(self, optimizer):
        def factor(step):
            self.calls += 1
            if step % 5 == 4 and self.losses:
                print(f"Mean loss: {sum(self.losses) / len(self.losses)}")
            return 1 / self.calls

        return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


class Averaging(nn.Linear):
    def __init__(self, workload):
        super().__init__(WIDTH, WIDTH, dtype=torch.float64)
        self.workload = workload
        self.register_buffer("mean", torch.zeros(WIDTH, dtype=torch.float64))

    def forward(self, x):
        if self.workload.use == "momentum":
            self.mean.lerp_(x.detach().mean(0), self.workload.level / 4)
        if self.workload.use == "clock":
            self.called_at = time.time()
        return super().forward(x)


class Lowering(Keeper):
    """Its loss lowers a level in step 3. That sets a rate or a momentum, and so leaves that step's result alone."""

    own_optimizer = None

    def __init__(self, use, kill=None):
        super().__init__(kill)
        self.use = use
        self.level = 1.0

    def layer(self, index):
        torch.manual_seed(index)
        return Averaging(self)

    def microbatch(self, step, index):
        if self.own_optimizer and self.use == "rate":
            self.own_optimizer.param_groups[0]["lr"] = 0.05 * self.level
        return super().microbatch(step, index)

    def keep(self, loss):
        self.level = 0.5
        return 1

    def optimizer(self, parameters):
        self.own_optimizer = super().optimizer(parameters)
        return self.own_optimizer


class Setting(nn.Linear):
    def __init__(self, workload):
        super().__init__(WIDTH, WIDTH, dtype=torch.float64)
        self.workload = workload

    def forward(self, x):
        if self.workload.step >= FIRST_STEP:
            self.workload.kept = Opaque(0.5)
        return super().forward(x)


class Curriculum(Keeper):
    """Its middle layer sets a level, by which its data goes from step 5 on."""

    kept = Opaque(1.0)

    def layer(self, index):
        torch.manual_seed(index)
        return Setting(self) if index == 1 else super().layer(index)

    def microbatch(self, step, index):
        x, target = super().microbatch(step, index)
        return x * self.kept.level if step >= 5 else x, target


class OnPlateau:
    def __init__(self, optimizer, workload):
        self.inner = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=2)
        self.workload = workload

    def step(self):
        self.inner.step(self.workload.metric)


class Patient(Keeper):
    """Its scheduler counts the steps for which a metric has not improved. The loss or the data sets that."""

    def __init__(self, by, first_step=FIRST_STEP, kill=None):
        super().__init__(kill)
        self.by = by
        self.first_step = first_step
        self.metric = 9.0

    def note(self, by):
        if by == self.by and self.step >= self.first_step:
            self.metric = float(abs(self.step - 5))

    def microbatch(self, step, index):
        data = super().microbatch(step, index)
        self.note("data")
        return data

    def loss(self, output, target):
        self.note("loss")
        return super().loss(output, target)

    def scheduler(self, optimizer):
        return OnPlateau(optimizer, self)


class Overwriting(nn.Linear):
    def forward(self, x, step):
        if step == FIRST_STEP and not TABLE:
            TABLE["has started anew"] = True
            with torch.no_grad():
                self.weight.fill_(0.1)
        return super().forward(x)


class Irreversible(Keeper):
    """Its first layer sets a global and overwrites its own weight, in the same step."""

    def layer(self, index):
        return Overwriting(WIDTH, WIDTH, dtype=torch.float64) if index == 0 else super().layer(index)

    def microbatch(self, step, index):
        x, target = super().microbatch(step, index)
        return (x, step), target
