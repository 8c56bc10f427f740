"""Whole models whose first block does something unusual with a weight that is large enough for the speed-ups."""

import os
import signal
from pathlib import Path

import torch
from torch import nn

WIDTH = 512


def mask(weight):
    weight.grad[::2] = 0


class Block(nn.Module):
    """Runs the method that `deed` names."""

    def __init__(self, deed="plain"):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH, dtype=torch.float64)
        self.deed = deed
        self.calls = 0
        if deed == "masks_its_sum":
            self.linear.weight.register_post_accumulate_grad_hook(mask)

    def forward(self, x):
        self.calls += 1
        return x + getattr(self, self.deed)(x).tanh()

    def plain(self, x):
        return self.linear(x)

    masks_its_sum = plain

    def hooks_at_once(self, x):
        if not hasattr(self.linear.weight, "is_hooked"):
            self.linear.weight.is_hooked = True
            self.linear.weight.register_hook(lambda gradient: gradient / 2)
        return self.linear(x)

    def hooks_late(self, x):
        if self.calls == 5:
            self.linear.weight.register_hook(lambda gradient: gradient / 2)
        return self.linear(x)

    def hooks_a_module(self, x):
        if self.calls == 5:
            self.linear.register_forward_hook(lambda module, inputs, output: output * 2)
        return self.linear(x)

    def freezes_late(self, x):
        if self.calls == 5:
            self.linear.bias.requires_grad_(False)
        return self.linear(x)

    def freezes_for_a_while(self, x):
        self.linear.requires_grad_(False)
        x = self.linear(x).tanh()
        for parameter in self.linear.parameters():
            parameter.requires_grad = True
        return self.linear(x)

    def freezes_at_once(self, x):
        self.linear.weight.requires_grad = False
        return self.linear(x)

    def clamps(self, x):
        with torch.no_grad():
            self.linear.weight.clamp_(-0.03, 0.03)
        return self.linear(x)

    def maps(self, x):
        return torch.vmap(self.linear)(x)

    def substitutes(self, x):
        return self.linear(x) + torch.func.functional_call(self.linear, {"weight": self.linear.weight / 2}, (x,))


class OddWeights:
    def __init__(self, deed, others="plain", kill=None):
        self.deed = deed
        self.others = others
        self.kill = kill

    def model(self):
        torch.manual_seed(0)
        return nn.Sequential(Block(self.deed), Block(self.others), Block(self.others))

    def microbatch(self, step, index):
        if self.kill and (step, os.environ["RANK"]) == (4, "0") and not Path(self.kill).exists():
            Path(self.kill).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        x = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(100 * step + index), dtype=torch.float64)
        return x, x.flip(1)

    def loss(self, output, target):
        return (output - target).square().sum(), target.numel()

    def optimizer(self, parameters):
        return torch.optim.SGD(parameters.values(), lr=0.1)


class Between(nn.Module):
    """Its own forward does the `deed`, between its blocks."""

    def __init__(self, deed):
        super().__init__()
        self.deed = deed
        self.rnn = nn.LSTM(WIDTH, WIDTH // 8, dtype=torch.float64) if deed == "flattens" else None
        self.blocks = nn.Sequential(Block(), Block(), Block())

    def forward(self, x):
        first, *others = self.blocks
        x = first(x)
        if self.deed == "flattens":
            self.rnn.flatten_parameters()
            x = x + self.rnn(x)[0].repeat(1, 8)
        if self.deed == "replaces":
            others[1].linear.bias.data = others[1].linear.bias.data / 2
        if self.deed == "freezes":
            self.blocks[1:].requires_grad_(False)
        y = others[1](others[0](x))
        if self.deed == "freezes":
            self.blocks[1:].requires_grad_(True)
        if self.deed == "differentiates":
            y = y + torch.autograd.grad(y.sum(), x, create_graph=True)[0]
        return y


class DeedsBetween(OddWeights):
    def model(self):
        torch.manual_seed(0)
        return Between(self.deed)
