"""Workloads that Stageward and its peers both run."""

import json
import os
import threading
import time
from collections import OrderedDict
from pathlib import Path
from typing import ClassVar

import torch
from torch import nn


class Linears:
    kind_of_optimizer = torch.optim.SGD

    def __init__(self, layers=8, width=64, rows=4, log=None):
        self.num_layers, self.width, self.log = layers, width, log
        self.data = torch.randn(4, rows, width, generator=torch.Generator().manual_seed(0))
        self.step = 0

    def layer(self, index):
        torch.manual_seed(index)
        return nn.Linear(self.width, self.width)

    def microbatch(self, step, index):
        self.step = step
        return self.data[(step + index) % 4], self.data[index % 4]

    def loss(self, output, target):
        return nn.functional.mse_loss(output, target, reduction="sum"), target.numel()

    def optimizer(self, parameters):
        optimizer = self.kind_of_optimizer(parameters.values(), lr=1e-3)
        if self.log:
            optimizer.register_step_post_hook(self._record)
        return optimizer

    def _record(self, *_):
        """After each update: when, in which process, and the processor time of the threads that report."""
        reporting = [thread for thread in threading.enumerate() if thread.name == "reporter"]
        line = {
            "time": time.time(),
            "pid": os.getpid(),
            "step": self.step,
            "reporting_s": sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in reporting),
        }
        with Path(self.log, f"rank-{os.environ['RANK']}.jsonl").open("a") as file:
            file.write(json.dumps(line) + "\n")


class Blocks(Linears):
    """Blocks that a tensor group can split, trained with Adam."""

    tensor_parallel: ClassVar = {"*.up": "column", "*.down": "row"}

    def layer(self, index):
        torch.manual_seed(index)
        return nn.Sequential(
            OrderedDict(up=nn.Linear(self.width, self.width), act=nn.Tanh(), down=nn.Linear(self.width, self.width))
        )

    def optimizer(self, parameters):
        return torch.optim.Adam(parameters.values(), lr=1e-4)


class _Busy(nn.Tanh):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def forward(self, x):
        time.sleep(self.seconds)
        return super().forward(x)


class Paced(Linears):
    """Each forward sleeps, as a host would wait for its GPU, so that many ranks can share a few cores."""

    kind_of_optimizer = torch.optim.Adam

    def __init__(self, forward_s=0, **args):
        super().__init__(**args)
        self.forward_s = forward_s

    def layer(self, index):
        torch.manual_seed(index)
        return nn.Sequential(nn.Linear(self.width, self.width), _Busy(self.forward_s))
