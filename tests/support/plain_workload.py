"""A small workload with a fault that can be switched off, for the tests of endings and reruns."""

import ctypes
import os
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn


@dataclass
class Calls:
    count: int = 0


class Counting(nn.Linear):
    """Its extra state is of a class that only this file knows."""

    def __init__(self, workload):
        super().__init__(8, 8)
        self.calls, self.on_forward = Calls(), workload.on_forward

    def forward(self, x, step):
        self.calls.count += 1
        self.on_forward(self, step)
        return super().forward(x).tanh(), step

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


class Plain:
    """While `fault` names a file that exists, `kind` happens from step `at` on."""

    num_layers = 4

    def __init__(self, fault="", kind="", at=0, lr=0.01, optimizer="AdamW", secret=""):
        self.fault, self.kind, self.at, self.lr, self.optimizer_name = Path(fault), kind, at, lr, optimizer

    def is_due(self, kind, step):
        return self.kind == kind and step >= self.at and self.fault.is_file()

    def layer(self, index):
        if self.is_due("cannot be built again", self.at) and os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
            time.sleep(3600)
        return Counting(self)

    def on_forward(self, layer, step):
        if self.is_due("raises", step):
            raise ValueError("This step is too much.")

    def microbatch(self, step, index):
        if self.is_due("loses its data", step) or (self.is_due("loses its data", self.at) and self.fault.read_text()):
            self.fault.write_text("From now on, no step can be read.")
            raise ValueError("The token has expired.")
        if self.is_due("blocks in C", step):
            self.fault.write_text(str(os.getpid()))
            ctypes.CDLL(None).sleep(3600)
        if self.is_due("cannot be built again", step) and os.environ["RANK"] == "0":
            os._exit(1)
        time.sleep(0.005)  # So that snapshots are worth their time.
        x = torch.randn(4, 8, generator=torch.Generator().manual_seed(step * 100 + index))
        return (x, step), x.flip(1)

    def loss(self, output, target):
        return (output[0] - target).square().sum(), target.numel()

    def optimizer(self, parameters):
        optimizer = getattr(torch.optim, self.optimizer_name)(parameters.values(), lr=self.lr)
        first = next(iter(parameters.values()))

        def go_wrong(*_):
            step = int(optimizer.state[first].get("step", 0))
            if self.is_due("one weight goes wrong", step) and step == self.at and os.environ.get("RANK") == "1":
                first.detach().view(-1)[0] += 0.5
            if self.is_due("one weight becomes NaN", step) and os.environ.get("RANK") == "1":
                first.detach().view(-1)[0] = torch.nan

        optimizer.register_step_post_hook(go_wrong)
        return optimizer
