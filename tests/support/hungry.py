"""Workloads that need more memory than there is."""

import os
import signal
import socket
import sys
import time
import weakref
from importlib import import_module
from pathlib import Path

import psutil
import torch
from torch import nn

WIDTH = 16
# These stand for the device, so they are kept where Stageward does not look for the workload's state.
sys.held_activations = weakref.WeakValueDictionary()
sys.held_layers = weakref.WeakSet()


class _Keep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        activation = torch.zeros(1024)
        sys.held_activations[id(activation)] = activation
        ctx.save_for_backward(activation)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        (_,) = ctx.saved_tensors
        return gradient


class _Layer(nn.Module):
    def __init__(self, room, is_recomputable):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh(), nn.Dropout(0.1))
        self.room = room
        self.is_recomputable = is_recomputable
        self.calls = 0
        sys.held_layers.add(self)

    def forward(self, x, step):
        y = _Keep.apply(self.body(x))
        if not self.is_recomputable:
            self.calls += 1
            y = y * torch.tensor(1 + self.calls % 3 / 4)
        room = self.room
        is_full = len(sys.held_activations) > room["activations"] or len(sys.held_layers) > room["layers"]
        if is_full and step >= room["from_step"] and os.environ["RANK"] in room["ranks"]:
            raise torch.OutOfMemoryError(
                "CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity of 79.15 GiB of which "
                "10.00 MiB is free. Of the allocated memory 70.00 GiB is allocated by PyTorch, and 512.00 MiB is "
                "reserved by PyTorch but unallocated."
            )
        return x + y, step


class Cramped:
    """From a step on, the devices of some ranks hold only so many activations and so many layers."""

    def __init__(self, activations=99, layers=99, from_step=3, ranks="0", num_layers=4, is_recomputable=True):
        self.num_layers = num_layers
        self._room = {"activations": activations, "layers": layers, "from_step": from_step, "ranks": list(ranks)}
        self._is_recomputable = is_recomputable

    def layer(self, index):
        return _Layer(self._room, self._is_recomputable)

    def microbatch(self, step, index):
        x = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(step * 1000 + index))
        return (x, step), x.flip(1)

    def loss(self, output, target):
        return (output[0] - target).square().sum(), target.numel()

    def optimizer(self, parameters):
        return torch.optim.SGD(parameters.values(), lr=1e-2, momentum=0.9)


class _Widening(nn.Linear):
    def __init__(self, activation_mb):
        super().__init__(WIDTH, WIDTH)
        self.copies = activation_mb * 2**20 // (8 * WIDTH * 4)

    def forward(self, x, step):
        return super().forward(x).expand(self.copies, -1, -1).tanh().mean(0), step


class LargeActivations(Cramped):
    """Each layer really keeps `activation_mb` for each micro-batch."""

    def __init__(self, activation_mb, num_layers=4):
        self.num_layers = num_layers
        self._activation_mb = activation_mb

    def layer(self, index):
        return _Widening(self._activation_mb)


class _Ballasted(nn.Linear):
    def __init__(self, ballast_mb):
        super().__init__(WIDTH, WIDTH)
        self.ballast = nn.Parameter(torch.ones(ballast_mb * 2**18), requires_grad=False)

    def forward(self, x, step):
        return super().forward(x).tanh(), step


class LargeState(Cramped):
    """Each layer has `ballast_mb` of frozen weights, which every snapshot holds."""

    def __init__(self, ballast_mb, num_layers=4):
        self.num_layers = num_layers
        self._ballast_mb = ballast_mb

    def layer(self, index):
        return _Ballasted(self._ballast_mb)


class Eating(LargeState):
    """The first time that rank 1 comes to step 3, it takes more than any test's cgroup allows, or is simply killed."""

    def __init__(self, marker, how, ballast_mb=1):
        super().__init__(ballast_mb)
        self._marker = Path(marker)
        self._how = how

    def loss(self, output, target):
        if output[1] == 3 and not self._marker.exists():
            self._marker.touch()
            Path("/proc/self/oom_score_adj").write_text("1000")
            if self._how == "eats":
                torch.ones(3 << 30, dtype=torch.uint8)
            if self._how == "lingers":
                _linger()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().loss(output, target)


def _linger():
    """Works for a while, and then ends as a large process does: its connections close some time before it is gone."""
    time.sleep(3)
    for connection in psutil.Process().net_connections("tcp"):
        if connection.status == psutil.CONN_ESTABLISHED:
            with socket.socket(fileno=os.dup(connection.fd)) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)
    time.sleep(0.5)


def running_out(module, name, folder, times, **args):
    """Another workload of the tests, whose rank 0 runs out of memory in step 3, so many `times`."""
    sys.path.append(str(Path(__file__).parents[2]))

    class RunningOut(getattr(import_module(f"tests.support.{module}"), name)):
        def microbatch(self, step, index):
            if (step, index, os.environ["RANK"]) == (3, 1, "0") and len(os.listdir(folder)) < times:
                Path(folder, str(os.getpid())).touch()
                raise torch.OutOfMemoryError
            return super().microbatch(step, index)

    return RunningOut(**args)


def hungry(name="Cramped", /, **args):
    """A class of this file as a job's workload."""
    return {"python": f"{__file__}:{name}", "args": args}
