"""A tiny model with every kind of state that a checkpoint holds, each of which has an effect on the weights.

It draws only uniform numbers on the host, which are the same in every version of Python, NumPy and torch.
"""

import random
import time
import weakref
from collections import deque
from pathlib import Path

import numpy
import torch
from torch import nn

WORDS, WIDTH = 6, 4
TOTALS = {"forwards": 0}


class Mean:
    """A class of the user's own, which a checkpoint has to pickle by name."""

    def __init__(self, value):
        self.value = value


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH, affine=False)
        self.up = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)
        self.register_buffer("drift", torch.zeros(WIDTH), persistent=False)

    def forward(self, x):
        if self.training:
            self.drift += 0.1 * x.detach().mean(0)
        return x + self.down(torch.tanh(self.up(self.norm(x) + self.norm.running_mean + self.drift)))


class Remembering(nn.Embedding):
    """It keeps state in plain Python: in its attributes, in the workload and in a global."""

    def __init__(self, workload):
        super().__init__(WORDS, WIDTH)
        self.workload = weakref.proxy(workload)  # This release missed changes made through a plain reference.
        self.calls = 0
        self.is_new = True
        self.recent = deque(maxlen=3)
        self.last = None
        self.in_place = torch.zeros((), dtype=torch.float64)
        self.array = numpy.zeros(2)
        self.generators = random.Random(1), numpy.random.default_rng(2), torch.Generator().manual_seed(3)
        self.noise = 0.0

    def forward(self, words):
        x = super().forward(words)
        if self.training:
            self.remember(x.detach())
        return x + 0.01 * self.remembered()

    def remember(self, x):
        self.calls += 1
        vars(self).pop("is_new", None)
        self.recent.append(Mean(x.mean().item()))
        self.last = x.mean(0) + (0 if self.last is None else self.last / 2)
        self.in_place += 0.5
        self.array += 0.25
        of_python, of_numpy, of_torch = self.generators
        self.noise = of_python.random() + of_numpy.random()
        self.noise += torch.rand((), dtype=torch.float64, generator=of_torch).item()
        self.noise += random.random()  # The job seeds this one.
        self.workload.rows_seen += len(x)
        TOTALS["forwards"] += 1

    def remembered(self):
        own = self.calls + hasattr(self, "is_new") + self.in_place.item() + float(self.array.sum()) + self.noise
        means = sum(mean.value for mean in self.recent) + (0 if self.last is None else self.last)
        return own + means + self.workload.rows_seen / 10 + TOTALS["forwards"]


class Decaying(torch.optim.AdamW):
    """It keeps state in an attribute, in its groups and in the workload, besides AdamW's own."""

    def __init__(self, parameters, workload):
        super().__init__(parameters, lr=0.05)
        self.workload = workload
        self.updates = 0

    def step(self):
        super().step()
        self.updates += 1
        self.workload.temperature *= 0.9
        for group in self.param_groups:
            group["weight_decay"] += 0.01 * self.updates


class Slowing(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.divisor = 0.9
        super().__init__(optimizer)

    def get_lr(self):
        self.divisor += 0.1
        return [rate / self.divisor for rate in self.base_lrs]


class Model:
    def __init__(self):
        self.num_layers = 3
        self.tied = [["0.weight", "2.weight"]]
        self.tensor_parallel = {"*.up": "column", "*.down": "row"}
        self.rows_seen = 0
        self.temperature = 2.0
        print("The workload is built.")

    def layer(self, index):
        layer = (Remembering(self), Block(), nn.Linear(WIDTH, WORDS, bias=False))[index].double()
        for number, parameter in enumerate(layer.parameters(), start=1):
            angles = torch.arange(parameter.numel(), dtype=torch.float64).square() + number
            parameter.data.copy_(angles.sin().view_as(parameter) / 2)
        return layer

    def loss(self, output, target):
        loss = nn.functional.cross_entropy(output / self.temperature, target, reduction="sum")
        return loss, len(target), {"accuracy": (output.argmax(1) == target).sum()}

    def optimizer(self, parameters):
        return Decaying(parameters.values(), self)

    def scheduler(self, optimizer):
        return Slowing(optimizer)


class Workload(Model):
    def __init__(self, fail_at=None, hold_at=None):
        """It raises in step `fail_at`. While a file `hold` lies beside it, it is slow, and waits in step `hold_at`."""
        super().__init__()
        self.fail_at, self.hold_at = fail_at, hold_at

    def microbatch(self, step, index):
        if step == self.fail_at:
            raise RuntimeError("The data has run out.")
        while self.hold_at and Path(__file__).with_name("hold").exists():
            time.sleep(0.2)  # A checkpoint that is written in the background gets done within the next step.
            if step != self.hold_at:
                break
        words = (torch.arange(5) + step + 2 * index) % WORDS
        return words, (words + 1) % WORDS

    def eval_microbatch(self, index):
        return self.microbatch(0, index)


class WithDataset(Model):
    """Its checkpoint holds a place in shuffled data, within the second epoch."""

    batch_size = 4
    num_workers = 0

    def dataset(self):
        return [(index % WORDS, index * index % WORDS) for index in range(19)]
