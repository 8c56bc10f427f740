"""A tiny model with every kind of state that a checkpoint holds, each of which has an effect on the weights.

It draws no random numbers, so its results do not depend on torch's generators.
"""

import time
from pathlib import Path

import torch
from torch import nn

WORDS, WIDTH = 6, 4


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


class Workload:
    def __init__(self, fail_at=None, hold_at=None):
        """It raises in step `fail_at`. While a file `hold` lies beside it, it is slow, and waits in step `hold_at`."""
        self.num_layers = 3
        self.tied = [["0.weight", "2.weight"]]
        self.tensor_parallel = {"*.up": "column", "*.down": "row"}
        self.fail_at, self.hold_at = fail_at, hold_at
        print("The workload is built.")

    def layer(self, index):
        layer = (nn.Embedding(WORDS, WIDTH), Block(), nn.Linear(WIDTH, WORDS, bias=False))[index].double()
        for number, parameter in enumerate(layer.parameters(), start=1):
            angles = torch.arange(parameter.numel(), dtype=torch.float64).square() + number
            parameter.data.copy_(angles.sin().view_as(parameter) / 2)
        return layer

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

    def loss(self, output, target):
        return nn.functional.cross_entropy(output, target, reduction="sum"), len(target)

    def optimizer(self, parameters):
        return torch.optim.AdamW(parameters.values(), lr=0.05)

    def scheduler(self, optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
