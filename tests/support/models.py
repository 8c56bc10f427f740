"""Workloads for tests. Each seeds its own layers, so that the reference needs nothing of Stageward's."""

import gc
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from pathlib import Path

import numpy
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WIDTH, VOCABULARY, IGNORED = 8, 12, -100


class Base:
    def __init__(self, layers=8, adam=False):
        self.num_layers, self.adam = layers, adam
        self.dtype = torch.float64 if adam else torch.float32

    def layer(self, index):
        torch.manual_seed(index)
        layer = self.build(index)
        return layer.double() if self.adam else layer

    def build(self, index):
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())

    def microbatch(self, step, index):
        x = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(100 * step + index), dtype=self.dtype)
        return x, x.flip(1)

    def eval_microbatch(self, index):
        return self.microbatch(0, index)

    def loss(self, output, target):
        return (output - target).square().sum(), target.numel()

    def optimizer(self, parameters):
        assert parameters
        if not self.adam:
            return torch.optim.SGD(parameters.values(), lr=0.1)
        matrices, others = ([p for p in parameters.values() if (p.ndim >= 2) == wanted] for wanted in (True, False))
        return torch.optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0}], lr=0.01)

    def scheduler(self, optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


class Mlp(Base):
    pass


class _Embedding(nn.Embedding):
    def forward(self, tokens, mask):
        return super().forward(tokens), mask


class _Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x, mask):
        eye = torch.eye(x.shape[1], dtype=torch.bool, device=x.device)
        mixed = functional.scaled_dot_product_attention(x, x, x, attn_mask=mask[:, None, :].tril() | eye)
        return x + self.down(torch.tanh(self.up(self.norm(mixed)))), mask


class _Head(nn.Linear):
    def forward(self, x, mask):
        return super().forward(x)


class Language(Base):
    """Tied weights, left padding, and unequal counts of labels: the second micro-batch has none."""

    def __init__(self, layers=8, adam=False, lengths=((6,),), rows=2, empty_step=None):
        super().__init__(layers, adam)
        self.lengths, self.rows, self.empty_step = lengths, rows, empty_step
        self.tied = [["0.weight", f"{layers - 1}.weight"]]
        self.tensor_parallel = {"*.up": "column", "*.down": "row"}

    def build(self, index):
        if index == 0:
            return _Embedding(VOCABULARY, WIDTH)
        return _Head(WIDTH, VOCABULARY) if index == self.num_layers - 1 else _Attention()

    def microbatch(self, step, index):
        """Rows depend on their number alone, so that other sizes of micro-batch see the same data."""
        lengths = self.lengths[(step - 1) % len(self.lengths)]
        return self._rows(step, range(index * self.rows, (index + 1) * self.rows), lengths[index % len(lengths)])

    def eval_microbatch(self, index):
        return self._rows(0, range(index, index + 2), 3)

    def _rows(self, step, numbers, length):
        seeded = (torch.Generator().manual_seed(100 * step + number) for number in numbers)
        tokens = torch.stack([torch.randint(VOCABULARY, (length + 1,), generator=generator) for generator in seeded])
        mask = torch.arange(length) >= torch.tensor(numbers)[:, None] % 3
        labelled = (
            mask & torch.tensor([number not in (2, 3) and step != self.empty_step for number in numbers])[:, None]
        )
        return (tokens[:, :-1], mask), tokens[:, 1:].where(labelled, IGNORED)

    def loss(self, logits, target):
        total = functional.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="sum")
        return total, (target != IGNORED).sum()


class Formula(nn.Module):
    """A layer given as a function of itself and its arguments."""

    def __init__(self, formula):
        super().__init__()
        self.formula = formula
        self.linear, self.other = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.shift = nn.Parameter(torch.randn(4 * WIDTH))
        self.register_buffer("memory", torch.zeros(4, WIDTH))

    def forward(self, *values):
        return self.formula(self, *values)


def _remember(self, x):
    result, self.memory = self.linear(x) + self.memory, x.detach()
    return result


def _doubled_gradient(self, x):
    y = self.linear(x)
    if y.requires_grad:
        y.register_hook(lambda gradient: 2 * gradient)
    return y


class _Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.square()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.square().T, 2 * weight * (x.T @ gradient)


def _plain(self, x):
    return torch.tanh(self.linear(x))


# The middle layers of a chain of four.
ODDITIES = {
    "skip tensor": (lambda s, x: (s.linear(x), x), lambda s, y, skip: (s.linear(y), skip), lambda s, y, skip: y + skip),
    "in place": (lambda s, x: s.linear(x), lambda s, x: s.linear(x.relu_())),
    "unused output": (lambda s, x: (s.linear(x), s.other(x)), lambda s, x, unused: s.linear(x)),
    "detached": (lambda s, x: s.linear(x).detach(), _plain),
    "same tensor twice": (lambda s, x: (y := s.linear(x), y), lambda s, a, b: s.linear(a) * b),
    "integers, booleans and nothing": (
        lambda s, x: (s.linear(x), x.argmax(1), x > 0, None, x.new_empty(0, 3), x.sum()),
        lambda s, x, top, mask, none, empty, total: s.linear(x * mask) + top[:, None] + total / 9 + empty.sum(),
    ),
    "nested values": (
        lambda s, x: ({"x": [s.linear(x)], 1: (2.5, "a", True)}, x.shape),
        lambda s, values, shape: s.linear(values["x"][0].view(shape)) * values[1][0],
    ),
    "two passed on and one changed in place": (
        lambda s, x: (s.linear(x), s.other(x)),
        lambda s, a, b: (a, b),
        lambda s, a, b: s.linear(a.relu_()) + b,
    ),
    "transposed and strided": (
        lambda s, x: (s.linear(x).T, s.other(x)[:, ::2], x[:1].expand(4, -1)),
        lambda s, t, half, wide: s.linear(t.T.view(-1).view(4, -1)) + half.repeat(1, 2) + wide,
    ),
    "complex and half": (
        lambda s, x: (torch.fft.fft(s.linear(x)).conj(), x.detach().bfloat16()),
        lambda s, z, half: s.linear(z.imag) + half / 1024,
    ),
    "gradient handed straight back": (lambda s, x: x + s.shift.view(4, WIDTH), _plain),
    "gradient adopted through a view": (
        lambda s, x: torch.tanh(s.linear(x) + s.shift.view(4, WIDTH)),
        lambda s, x: torch.tanh(s.linear(x) + s.shift.view(4, WIDTH)),
    ),
    "input kept as state": (_remember, _plain),
    "weight used twice": (lambda s, x: s.linear(torch.tanh(s.linear(x))), _plain),
    "custom function": (lambda s, x: _Square.apply(x, s.linear.weight), _plain),
    "gradient hook": (_doubled_gradient, _plain),
    "checkpointed": (
        lambda s, x: checkpoint(_plain, s, x, use_reentrant=False),
        lambda s, x: checkpoint(lambda x: _plain(s, x), x, use_reentrant=True),
    ),
    "branch on the data": (lambda s, x: s.linear(x) if x[0, 0] > x[1, 0] else s.other(x), _plain),
    "overlapping views changed in place": (lambda s, x: (y := s.linear(x), y[:2]), lambda s, a, b: a.relu_() + b.sum()),
    "sparse tensor": (lambda s, x: s.linear(x).to_sparse(), lambda s, x: x.to_dense()),
    "object": (lambda s, x: (x, range(3)), lambda s, x, _: x),
}


class Odd(Base):
    def __init__(self, kind, adam=True):
        super().__init__(4, adam)
        self.formulas = [_plain, *ODDITIES[kind], _plain]

    def build(self, index):
        return Formula(self.formulas[index])


class Sparing(Base):
    """A frozen first layer, a layer with no parameters, and running statistics."""

    def __init__(self, adam=False):
        super().__init__(4, adam)

    def build(self, index):
        frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        return [frozen, nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH)), nn.Tanh(), super().build(3)][
            index
        ]


class SparseEmbedding(Base):
    def build(self, index):
        return super().build(index) if index else nn.Embedding(VOCABULARY, WIDTH, sparse=True)

    def microbatch(self, step, index):
        x, target = super().microbatch(step, index)
        return x.argmax(1), target


class KnownNorms(Base):
    """The two layers' gradients have the norms 3 and 4."""

    def __init__(self):
        super().__init__(2)

    def build(self, index):
        layer = Formula(lambda self, x: x + (3, 4)[index] * self.shift[0])
        nn.init.zeros_(layer.shift)
        return layer

    def microbatch(self, step, index):
        return torch.zeros(()), None

    def loss(self, output, target):
        return output, 1


class Prebuilt(Base):
    """Hands out the same modules every time, and may share a parameter without saying so."""

    def __init__(self, shares=False):
        super().__init__(4)
        torch.manual_seed(0)
        self.layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)) for _ in range(4)]
        if shares:
            self.layers[3][0].weight = self.layers[0][0].weight

    def layer(self, index):
        return self.layers[index]


class Unusual(Base):
    """Draws from Python's and NumPy's generators, and has optimizer state of another dtype than its weights."""

    def __init__(self):
        super().__init__(2, adam=True)

    def build(self, index):
        return Formula(lambda self, x: self.linear(x) * (random.random() + numpy.random.rand()))

    def optimizer(self, parameters):
        return torch.optim.NAdam(parameters.values())


class Flawed(Base):
    def __init__(self, flaw):
        super().__init__(4)
        vars(self).update(
            {
                "mean loss": {"loss": lambda output, target: functional.mse_loss(output, target)},
                "no module": {"layer": lambda index: torch.relu},
                "no pair": {"microbatch": lambda step, index: torch.zeros(4, WIDTH)},
                "unknown tie": {"tied": [["0.0.weight", "3.0.wieght"]]},
                "unequal tie": {"tied": [["0.0.weight", "3.0.bias"]]},
                "lazy": {"layer": lambda index: nn.LazyLinear(WIDTH)},
                "nothing to train": {"layer": lambda index: nn.Tanh()},
                "lbfgs": {"optimizer": lambda parameters: torch.optim.LBFGS(parameters.values())},
            }[flaw]
        )


class Talkative(Base):
    """Prints, records its environment, and starts a child that ignores SIGTERM in a session of its own."""

    def __init__(self, folder):
        super().__init__(4)
        print("environment of", os.environ["RANK"], "<img src=x onerror=alert(1)>")
        Path(folder, f"environment-{os.environ['RANK']}").write_text(json.dumps(dict(os.environ)))
        stubborn = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)"
        child = subprocess.Popen([sys.executable, "-c", stubborn], start_new_session=True)
        Path(folder, f"pids-{os.environ['RANK']}").write_text(f"{os.getpid()} {child.pid}")


class Gated(Base):
    """Has a parameter between its column and row splits, and may have an optimizer that is not element-wise."""

    def __init__(self, adam=False, rules=None, factored=False):
        super().__init__(2, adam)
        self.tensor_parallel = rules or {"*.up": "column", "*.gate": "partial", "*.down": "row"}
        self.factored = factored

    def build(self, index):
        return nn.Sequential(OrderedDict(up=nn.Linear(WIDTH, 12), gate=nn.PReLU(), down=nn.Linear(12, WIDTH)))

    def optimizer(self, parameters):
        return torch.optim.Adafactor(parameters.values()) if self.factored else super().optimizer(parameters)


class FullDisk(Base):
    """Rank 1's part of these steps' checkpoints goes to /dev/full, where every write meets a real ENOSPC."""

    def __init__(self, output, failing_steps):
        super().__init__(adam=True)
        self.output, self.failing_steps = Path(output), failing_steps

    def microbatch(self, step, index):
        if step in self.failing_steps and (index, os.environ["RANK"]) == (0, "1"):
            (staging,) = (path for path in self.output.glob(".stageward/*.*") if path.is_dir())
            (part := staging / f"step-{step:08}/rank-1").mkdir(parents=True)
            (part / "__0_0.distcp").symlink_to("/dev/full")
        return super().microbatch(step, index)


class SparseRows(SparseEmbedding):
    """`SparseAdam` moves only the rows that a step's gradient has, so a dense sum would give other weights."""

    def build(self, index):
        return super().build(index).requires_grad_(index == 0)

    def optimizer(self, parameters):
        return torch.optim.SparseAdam(parameters.values(), lr=0.05)


class Renormalised(SparseEmbedding):
    """The embedding's forward changes the rows that it looks up."""

    def build(self, index):
        return super().build(index) if index else nn.Embedding(VOCABULARY, WIDTH, max_norm=1)


class Fickle(Base):
    """Passes the rehearsal, and goes wrong later. With a `marker`, rank 0 dies once in step 6."""

    def __init__(self, flaw, marker=None):
        super().__init__(4)
        self.flaw, self.marker, self.rank = flaw, marker and Path(marker), int(os.environ["RANK"])
        self.tied = [["0.0.weight", "3.0.weight"]]

    def build(self, index):
        torch.manual_seed(index + self.rank * (self.flaw == "build"))
        layer = super().build(index)
        if self.marker and index == 0:  # Slow snapshots fall behind, so the recovery has steps to do again.
            layer.register_state_dict_pre_hook(lambda *_: time.sleep(0.5))
        return layer

    def microbatch(self, step, index):
        if self.marker and (step, self.rank) == (6, 0) and not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        shift = {"data": self.marker and self.marker.exists(), "rank": self.rank * (step > 2)}.get(self.flaw, 0)
        return super().microbatch(step + shift, index)

    def scheduler(self, optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 + self.rank * (n > 2) * (self.flaw == "copy"))


class Unhurried(Language):
    """Takes its time over each step until the file `until` exists."""

    def __init__(self, until):
        super().__init__(6, adam=True)
        self.until = Path(until)

    def microbatch(self, step, index):
        time.sleep(0 if self.until.exists() else 0.03)
        return super().microbatch(step, index)


class OwnProcessGroup(Base):
    def __init__(self, method):
        super().__init__()
        torch.distributed.init_process_group("gloo", method.format_map(os.environ), rank=0, world_size=2)


class OutOfMemoryInLoad(Mlp):
    def __init__(self):
        super().__init__()

        def run_out(*_):
            raise MemoryError

        torch.distributed.checkpoint.FileSystemReader.read_data = run_out


class EarlyVariables(Base):
    """Prints what only variables that were set before Python and torch started can bring about."""

    def __init__(self):
        super().__init__()
        print("early:", sys.flags.hash_randomization, torch.backends.cpu.get_cpu_capability())


class Stalling(Base):
    """Once, in step 3, rank 1 reports a wait for rank 0 that the plan does not have, so no rule can explain it."""

    def __init__(self, folder):
        super().__init__(2)
        self.marker = Path(folder, "stalled")

    def microbatch(self, step, index):
        if (step, os.environ["RANK"]) == (3, "1") and not self.marker.exists():
            self.marker.touch()
            (progress,) = (each for each in gc.get_objects() if type(each).__name__ == "Progress" and each.step == 3)
            with progress.waiting_for_peers("nobody's group", "nothing", (0, 1)):
                time.sleep(600)
        return super().microbatch(step, index)


class Sleepy(Base):
    def microbatch(self, step, index):
        if (step, os.environ["RANK"]) == (3, "0"):
            threading.Event().wait()
        return super().microbatch(step, index)


class Chatty(Base):
    def __init__(self):
        super().__init__()
        if not hasattr(Chatty, "has_spoken"):  # The probe builds a workload twice.
            Chatty.has_spoken = True
            print("\n".join(f"\x1b[1;32mline\x1b[0m {number:04}" for number in range(1200)))
            print("loading:   0%|  |\rloading:  50%|# |\x1b[A\nloading: 100%|##| done")
