"""Layers whose code torch captures: by TorchScript, by a higher-order operator, or by the compiler."""

import io
import sys
from pathlib import Path

import torch
from torch import nn
from torch._higher_order_ops import associative_scan, scan, while_loop
from torch._higher_order_ops import map as map_rows
from torch.jit._script import script  # Torch 2.16 has TorchScript only under its private names.
from torch.jit._serialization import load, save
from torch.jit._trace import trace
from torch.nn.attention.flex_attention import flex_attention

sys.path.insert(0, str(Path(__file__).parent))
from traits import WIDTH, Traits


def linear():
    return nn.Linear(WIDTH, WIDTH, dtype=torch.float64)


class Formula(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.one, self.other, self.formula = linear(), linear(), formula

    def forward(self, x):
        return self.formula(self, x)


class Counting(nn.Module):
    """Once it is scripted, its attribute and its buffers lie in C++."""

    def __init__(self):
        super().__init__()
        self.linear, self.calls = linear(), 0
        self.register_buffer("mean", torch.zeros(WIDTH, dtype=torch.float64))

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.mean = 0.7 * self.mean + 0.3 * x.detach().mean(0)
        return torch.tanh(self.linear(x - self.mean)) * min(1.0, self.calls / 30)


class Remembering(nn.Module):
    """Once it is scripted, it changes a list and a plain tensor in place, in C++."""

    seen: list[float]

    def __init__(self):
        super().__init__()
        self.linear, self.seen, self.total = linear(), [], torch.zeros((), dtype=torch.float64)

    def forward(self, x):
        self.seen.append(1.0)
        self.total.add_(0.01)
        return torch.tanh(self.linear(x) + self.total) * min(1.0, len(self.seen) / 30)


def swish(x):
    return x * torch.sigmoid(x)


def branch(self, x):
    return torch.cond(x.sum() > 0, lambda x: self.one(x).tanh(), lambda x: self.other(x).sin(), (x,))


def loop(self, x):
    start = torch.zeros((), dtype=torch.int64, device=x.device)
    return while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, self.one(x).tanh()), (start, x))[1]


def recur(self, x):
    def advance(state, row):
        state = (self.one(row) + state).tanh()
        return state, state.clone()

    return scan(advance, x.new_zeros(WIDTH), x)[1]


def attend(self, x):
    """On the CPU it has no backward, so it weighs what the layer computes."""
    heads = x.detach().float()[None, None]
    weights = flex_attention(heads, heads, heads, score_mod=lambda score, b, h, q, k: score + (q - k) / 4)
    return self.one(x).tanh() * weights[0, 0]


def compiled_module():
    return torch.compile(nn.Sequential(linear(), nn.Tanh()), backend="aot_eager", fullgraph=True)


def exported():
    return torch.export.export(nn.Sequential(linear(), nn.Tanh()), (torch.ones(4, WIDTH).double(),)).module()


def loaded():
    file = io.BytesIO()
    save(script(Counting()), file)
    return load(io.BytesIO(file.getvalue()))


def with_function(function):
    return Formula(lambda self, x: function(self.one(x)))


LAYERS = {
    "scripted submodule": lambda: nn.Sequential(script(linear()), nn.Tanh()),
    "scripted layer": lambda: script(nn.Sequential(linear(), nn.BatchNorm1d(WIDTH).double(), nn.Tanh())),
    "scripted state": lambda: script(Counting()),
    "scripted list": lambda: nn.Sequential(script(Remembering())),
    "loaded": loaded,
    "scripted function": lambda: with_function(script(swish)),
    "traced layer": lambda: trace(nn.Sequential(linear(), nn.Tanh()), torch.ones(4, WIDTH).double()),
    "traced function": lambda: with_function(trace(swish, torch.ones(4, WIDTH).double())),
    "fx": lambda: torch.fx.symbolic_trace(nn.Sequential(linear(), nn.Tanh())),
    "cond": lambda: Formula(branch),
    "while_loop": lambda: Formula(loop),
    "map": lambda: Formula(lambda self, x: map_rows(lambda row: self.one(row).tanh(), x)),
    "scan": lambda: Formula(recur),
    "associative_scan": lambda: with_function(lambda y: associative_scan(lambda a, b: a + b, y, 0, False, "generic")),
    "flex_attention": lambda: Formula(attend),
    "vmap": lambda: Formula(lambda self, x: torch.vmap(self.one)(x).tanh()),
    "jacobian": lambda: with_function(lambda y: torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(y)),
    "compiled": compiled_module,
    "exported": exported,
    "plain": lambda: nn.Sequential(linear(), nn.Tanh()),
}


class Captured(Traits):
    def layer(self, index):
        torch.manual_seed(index)
        return LAYERS[self.kinds[index]]()
