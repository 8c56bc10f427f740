"""Workloads that do to a GPU what ordinary ones may, and one that records a step with PyTorch's profiler."""

import itertools
import json
import os
import queue
import sys
import threading
import traceback
from pathlib import Path

import torch
from torch import nn

from stageward_worker.rank.state import snapshots

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from models import VOCABULARY, WIDTH, Base, Formula, Language


class Profiled(Language):
    """Records from the end of the update before `step` to the end of that step's own."""

    def __init__(self, folder, step=3, **args):
        super().__init__(**args)
        self.folder, self.recorded_step, self.updates = Path(folder), step, 0
        self.host_waits = queue.SimpleQueue()  # A list would be state that both stages change, which repeats the step.

    def optimizer(self, parameters):
        optimizer = super().optimizer(parameters)
        callers = [frame.f_code.co_qualname for frame, _ in traceback.walk_stack(None)]
        if "Model.__init__" in callers:  # The model's, and not one of those that the probe tries.
            optimizer.register_step_post_hook(self._between_steps)
        return optimizer

    def _between_steps(self, *_):
        self.updates += 1
        if self.updates == self.recorded_step - 1:
            self.profile = torch.profiler.profile(activities=list(torch.profiler.supported_activities()))
            self.profile.start()
            sys.setprofile(self._note_host_waits)
        elif self.updates == self.recorded_step:
            sys.setprofile(None)
            self.profile.stop()
            rank = os.environ["RANK"]
            self.profile.export_chrome_trace(str(self.folder / f"profile-{rank}.json"))
            waits = [self.host_waits.get() for _ in range(self.host_waits.qsize())]
            notes = {"waits": waits, "training thread": threading.get_native_id()}
            (self.folder / f"host-{rank}.json").write_text(json.dumps(notes))

    def _note_host_waits(self, frame, event, _):
        """Every wait for another rank's host goes through `HostGroup.wait`. A query may wait for the driver."""
        if event == "call" and frame.f_code.co_qualname in ("HostGroup.wait", "Event.query", "Stream.query"):
            self.host_waits.put(frame.f_back.f_code.co_name)


class ProfiledSnapshots(Profiled):
    """Each of its steps ends with a snapshot, whatever that costs and however long the last one takes to write."""

    def microbatch(self, step, index):
        snapshots.Snapshots.affordable = lambda self, state: self.finish() or True
        return super().microbatch(step, index)


class Lengths(Base):
    """The messages have the length given for each step, and the last one goes on. Its layers count their calls."""

    def __init__(self, lengths, counts=True):
        super().__init__(4, adam=True)
        self.lengths, self.weight_of_calls = lengths, counts / 100
        self.tensor_parallel = {"*.linear": "column", "*.other": "row"}

    def build(self, index):
        return _Counting(lambda m, x: m.other(torch.tanh(m.linear(x))) + m.calls * self.weight_of_calls)

    def microbatch(self, step, index):
        length = self.lengths[min(step, len(self.lengths)) - 1]
        length = length[index % len(length)] if isinstance(length, list) else length
        x = torch.randn(length, WIDTH, generator=torch.Generator().manual_seed(100 * step + index), dtype=self.dtype)
        return x, x.flip(1)


class _Counting(Formula):
    calls = 0

    def forward(self, *values):
        self.calls += self.training
        return super().forward(*values)

    def get_extra_state(self):
        return torch.tensor(self.calls)

    def set_extra_state(self, state):
        self.calls = int(state)


class LateBranch(Base):
    """From step 4 on, in one micro-batch, the second layer passes on a tensor more, and one gets no gradient."""

    def __init__(self, adam=True):
        super().__init__(4, adam)

    def build(self, index):
        formulas = [
            lambda self, x, late: (self.linear(x), late),
            lambda self, x, late: (self.linear(x), self.other(x), *[x] * late),
            lambda self, x, y, *more: self.linear(x) + (more[0] if more else y),
            lambda self, x: self.linear(x),
        ]
        return Formula(formulas[index])

    def microbatch(self, step, index):
        x, target = super().microbatch(step, index)
        return (x, step >= 4 and index == 2), target


class Stateful(Base):
    """Its first layer has state that no replay restores, changed in the way `how`. Its messages grow in step 4."""

    def __init__(self, how):
        super().__init__(2, adam=True)
        self.how = how

    def build(self, index):
        def forward(module, x, step):
            if self.how == "in place" or (self.how, step) == ("in place, in step 4 alone", 4):
                with torch.no_grad():
                    module.linear.bias.mul_(0.9)
            elif self.how == "through data":
                module.linear.bias.data.mul_(0.9)
            elif self.how == "an attribute":
                module.scale *= 0.9
            return module.scale * module.linear(x) if self.how == "an attribute" else module.linear(x).detach()

        layer = super().build(index) if index else Formula(forward)
        layer.scale = 1.0
        return layer

    def microbatch(self, step, index):
        x, target = (tensor.repeat(1 + (step >= 4), 1) for tensor in super().microbatch(step, index))
        return (x, step), target


SEEN = []


class LateState(Base):
    """From step 4 on, when its messages grow, its first layer keeps count in the place `where`, and uses the count."""

    def __init__(self, where):
        super().__init__(2, adam=True)
        self.where, self.field, self.seen, self.total = where, 0, [], torch.zeros(())
        self.numbers = itertools.count(1) if where == "an iterator" else None
        SEEN.clear()

    def count(self):
        if self.where == "a field":
            self.field += 1
        elif self.where == "a tensor":
            self.total += 1
        elif self.where == "an iterator":
            return next(self.numbers)
        else:
            (self.seen if self.where == "a list" else SEEN).append(None)
        return self.field + int(self.total) + len(self.seen) + len(SEEN)

    def build(self, index):
        first = Formula(lambda module, x, step: module.linear(x) / (self.count() if step >= 4 else 1))
        return super().build(index) if index else first

    def microbatch(self, step, index):
        x, target = (tensor.repeat(1 + (step >= 4), 1) for tensor in super().microbatch(step, index))
        return (x, step), target


class Positions(Base):
    """It passes on positions in the target, which gets shorter in step 4. Earlier ones are then too high."""

    def __init__(self):
        super().__init__(2, adam=True)

    def build(self, index):
        def first(self, x):
            return self.linear(x), torch.arange(len(x), device=x.device).flip(0)

        return Formula((first, lambda self, x, positions: (self.linear(x), positions))[index])

    def microbatch(self, step, index):
        return tuple(tensor[: 2 if step >= 4 else 4] for tensor in super().microbatch(step, index))

    def loss(self, output, target):
        return super().loss(output[0], target.index_select(0, output[1]))


class BadData(Base):
    """Its data cannot be read for the third micro-batch of step 4."""

    def microbatch(self, step, index):
        if (step, index, os.environ["RANK"]) == (4, 2, "1"):
            raise OSError("The file has gone.")
        return super().microbatch(step, index)


class HungUpdate(Base):
    """Rank 0's third update leaves a kernel on the GPU that runs for minutes, once."""

    def __init__(self, marker):
        super().__init__(2)
        self.marker, self.step = Path(marker), 0

    def microbatch(self, step, index):
        self.step = step
        return super().microbatch(step, index)

    def optimizer(self, parameters):
        def hang(*_):
            if (os.environ["RANK"], self.step) == ("0", 3) and not self.marker.exists():
                self.marker.touch()
                torch.cuda._sleep(400_000_000_000)

        optimizer = super().optimizer(parameters)
        optimizer.register_step_post_hook(hang)
        return optimizer


class SlowReplica(Base):
    """In step 3 the second replica is slow, and the first launches a new kernel behind the sum that waits for it."""

    def __init__(self):
        super().__init__(3)

    def build(self, index):
        def first(self, x, is_new):
            y = self.linear(x)
            if is_new:
                y.register_hook(lambda gradient: gradient + 0 * gradient.erf())
            return y

        return super().build(index) if index else Formula(first)

    def microbatch(self, step, index):
        threading.Event().wait(1.2 if step == 3 and index >= 4 else 0)
        x, target = super().microbatch(step, index)
        return (x, (step, index % 4) == (3, 3)), target


class Indexed(Base):
    """Indices cross between its two stages, so that garbage in a message is a bad index."""

    def __init__(self, bad_step=None):
        super().__init__(2)
        self.bad_step = bad_step

    def build(self, index):
        return _Lookup(VOCABULARY, WIDTH) if index else Formula(lambda self, x, tokens: (self.linear(x), tokens))

    def microbatch(self, step, index):
        x, target = super().microbatch(step, index)
        return (x, x.argmax(1) + VOCABULARY * (step == self.bad_step)), target


class _Lookup(nn.Embedding):
    def forward(self, x, tokens):
        return x + super().forward(tokens)


class NewKernel(Base):
    """NCCL cannot buffer its messages. In step 3, its first layer launches a kernel for the first time."""

    def __init__(self):
        super().__init__(2)

    def build(self, index):
        def first(self, x, is_new):
            return self.linear(x) + 0 * (x.erf() if is_new else x), x.new_zeros(4 << 20)

        return Formula((first, lambda self, x, ballast: self.linear(x))[index])

    def microbatch(self, step, index):
        x, target = super().microbatch(step, index)
        return (x, (step, index) == (3, 1)), target


class Expanded(Base):
    def microbatch(self, step, index):
        x, target = super().microbatch(step, index)
        return x[:1].expand(4, WIDTH), target


class Careless(Base):
    """Uses its input on a stream of its own, and then frees it. It may or may not tell the allocator."""

    def __init__(self, records):
        super().__init__(2)
        self.records = records

    def build(self, index):
        def forward(module, x):
            side, scratch = torch.cuda.Stream(), x.detach().clone()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                scratch.sum()  # A write would harm whatever has been given that memory since.
            if self.records:
                scratch.record_stream(side)
            return module.linear(x)

        return Formula(forward)


class NoRecordStream(Base):
    """Takes `record_stream` away from its whole process, and so from the back end."""

    def __init__(self):
        super().__init__(2)
        torch.Tensor.record_stream = lambda tensor, stream: None


class SlowUpdate(Base):
    """On rank 0 alone, each update keeps the device busy for about half a second."""

    def optimizer(self, parameters):
        optimizer = super().optimizer(parameters)
        if os.environ["RANK"] == "0" and len(parameters) > 2:
            optimizer.register_step_post_hook(lambda *_: torch.cuda._sleep(1_000_000_000))
        return optimizer
