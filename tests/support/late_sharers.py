"""Workloads whose layers all leave something in the outside state, and begin to read it in step 4 or never."""

import enum
import functools
import json
import sys
from dataclasses import dataclass

import numpy
import torch
from torch import nn

WIDTH = 4
LATE_STEP = 4


class Mode(enum.Enum):
    COLD = 0
    WARM = 1


@dataclass
class Note:
    mean: torch.Tensor


class Board:
    def __init__(self):
        self.step = 0
        self.last = None
        self.total = 0.0
        self.peak = 0.0
        self.calls = 0
        self.penalties = []
        self.history = []
        self.load = torch.zeros(WIDTH, dtype=torch.float64)
        self.levels = torch.zeros(8, dtype=torch.float64)
        self.bank = torch.zeros(1 << 15, WIDTH, dtype=torch.float64)
        self.counts = numpy.zeros(8)
        self.by_layer = {}
        self.levels_by_index = {}
        self.ramps = {}
        self.is_warm = False
        self.mode = Mode.COLD
        self.rows = None
        self.slope = None
        self.ramp = None
        self.table = None
        self.mask = None


BOARD = Board()


@functools.cache
def cached_ramp(rows, device):
    return torch.arange(rows, device=device)[:, None] / 10


class Sharer(nn.Linear):
    """Runs the method that `deed` names on its input."""

    def __init__(self, index, deed):
        super().__init__(WIDTH, WIDTH, dtype=torch.float64)
        self.index = index
        self.deed = deed

    def forward(self, x):
        return super().forward(getattr(self, self.deed)(x, BOARD.step >= LATE_STEP)).tanh()

    def adds_the_last_input(self, x, is_late):
        y = x + BOARD.last if is_late and BOARD.last is not None else x
        BOARD.last = x.detach().mean(0)
        return y

    def keeps_and_adds_it_late(self, x, is_late):
        return self.adds_the_last_input(x, is_late) if is_late else x

    def adds_a_large_one(self, x, is_late):
        y = x + BOARD.last[0] if is_late and BOARD.last is not None else x
        BOARD.last = x.detach().mean(0).repeat(5 << 18, 1)
        return y

    def scales_by_a_total(self, x, is_late):
        BOARD.total += x.mean().item()
        return x * (1 + (BOARD.total / 100 if is_late else 0))

    def weighs_a_total(self, x, is_late):
        BOARD.total += x.mean().item()
        return x * (1 + is_late * BOARD.total / 100)

    def weighs_the_last_input(self, x, is_late):
        y = x + is_late * BOARD.load.to(x.device)
        BOARD.load = x.detach().mean(0)
        return y

    def weighs_a_count_in_the_first(self, x, is_late):
        BOARD.calls += 1
        return x * (1 + is_late * BOARD.calls / 1000) if self.index == 0 else x

    def weighs_an_array(self, x, is_late):
        BOARD.counts[self.index] += 1
        return x * (1 + is_late * BOARD.counts.sum().item() / 1000)

    def waits_for_a_peak(self, x, is_late):
        BOARD.peak = max(BOARD.peak, x.abs().max().item())
        return x / 2 if BOARD.peak > 100 else x

    def scales_in_a_window(self, x, is_late):
        factor = BOARD.total if BOARD.step == LATE_STEP and self.index > 0 else 1.0
        BOARD.total = x.std().item()
        return x * factor

    def scales_in_a_compiled_window(self, x, is_late):
        y = nn.functional.linear(x, self.weight) * (BOARD.total if is_late else 1.0)
        BOARD.total = y.detach().std().item()
        return y

    def looks_at_its_weight_too(self, x, is_late):
        if is_late:
            print(self.weight.data.norm(), file=sys.stderr)
        return self.scales_by_a_total(x, is_late)

    def skips_a_reset_in_a_window(self, x, is_late):
        factor = BOARD.total
        BOARD.total = x.std().item()
        if BOARD.step != LATE_STEP:
            factor = 1.0
        return x * factor

    def begins_both_in_a_window(self, x, is_late):
        if BOARD.step != LATE_STEP:
            return x * 1.0
        BOARD.total += x.std().item()
        return x * BOARD.total

    def ramps_up_in_a_window(self, x, is_late):
        BOARD.total += x.mean().item()
        since = BOARD.step - (LATE_STEP - 1)
        return x * (1 + since * BOARD.total if since in (0, 1) else 1.0)

    def scales_one_microbatch(self, x, is_late):
        factor = BOARD.total if BOARD.step == LATE_STEP and len(x) == 4 else 1.0
        BOARD.total = x.std().item()
        return x * factor

    def uses_a_calibration(self, x, is_late):
        if BOARD.step < LATE_STEP - 1:
            BOARD.peak = max(BOARD.peak, x.abs().max().item())
        return x / (BOARD.peak if BOARD.step == LATE_STEP else 1.0)

    def uses_a_late_calibration(self, x, is_late):
        if BOARD.step == LATE_STEP - 2:
            BOARD.load.copy_(BOARD.load.maximum(x.detach().abs().amax(0).cpu()))
        return x / (BOARD.load.to(x.device) if BOARD.step == LATE_STEP else 1.0)

    def looks_up_the_previous_entry(self, x, is_late):
        BOARD.by_layer[self.index] = x.std().item()
        return x * (BOARD.by_layer.get(self.index - 1, 1.0) if BOARD.step == LATE_STEP else 1.0)

    def looks_up_an_old_entry(self, x, is_late):
        if BOARD.step == 1:
            BOARD.by_layer[self.index] = x.std().item()
        return x * (BOARD.by_layer.get(self.index - 1, 1.0) if BOARD.step == LATE_STEP else 1.0)

    def dumps_the_first_ones_total(self, x, is_late):
        if self.index == 0:
            BOARD.total = x.std().item()
        if is_late:
            json.dumps({"total": BOARD.total})
        return x

    def evaluates_with_its_own_scale(self, x, is_late):
        if self.training:
            self.scale = x.std().item()
            BOARD.by_layer[self.index] = 2.0
        return x / self.scale / BOARD.by_layer[self.index]

    def asks_in_a_window(self, x, is_late):
        if self.index == 0:
            BOARD.is_warm = True
        return x * (2 if BOARD.step == LATE_STEP and BOARD.is_warm is True else 1)

    def evaluates_with_a_peak(self, x, is_late):
        if not self.training:
            return x / BOARD.peak
        BOARD.peak = max(BOARD.peak, x.abs().max().item())
        return x

    def scales_in_one_step(self, x, is_late):
        BOARD.total += x.mean().item()
        return x * (1 + BOARD.total / 100) if BOARD.step == LATE_STEP else x

    def adds_the_last_note(self, x, is_late):
        y = x + BOARD.last.mean if is_late and BOARD.last is not None else x
        BOARD.last = Note(x.detach().mean(0))
        return y

    def calls_the_last_function(self, x, is_late):
        y = x + BOARD.last() if is_late and BOARD.last is not None else x
        mean = x.detach().mean(0)
        BOARD.last = (lambda: mean) if is_late else None
        return y

    def looks_in_a_large_bank(self, x, is_late):
        BOARD.bank[self.index] = x.detach().mean(0).cpu()
        return x + BOARD.bank[:4].mean(0).to(x.device) if is_late else x

    def counts_in_an_array(self, x, is_late):
        BOARD.counts[self.index] += 1
        return x * (1 + BOARD.counts.sum().item() / 1000) if is_late else x

    def skips_a_layer(self, x, is_late):
        y = x + BOARD.last if is_late and self.index == 2 else x
        if self.index in (0, 2):
            BOARD.last = x.detach().mean(0)
        return y

    def skips_back(self, x, is_late):
        y = x + BOARD.last if is_late and self.index == 0 else x
        if self.index in (0, 2):
            BOARD.last = x.detach().mean(0)
        return y

    def scales_the_first_by_a_count(self, x, is_late):
        BOARD.calls += 1
        return x * (1 + BOARD.calls / 1000) if is_late and self.index == 0 else x

    def balances_a_load(self, x, is_late):
        BOARD.load.add_(x.detach().abs().mean(0).cpu())
        return x - BOARD.load.to(x.device) / 1000 if is_late else x

    def leaves_a_penalty(self, x, is_late):
        BOARD.penalties.append(x.detach().square().mean())
        return x

    def asks_if_it_is_true(self, x, is_late):
        if self.index == 0:
            BOARD.is_warm = True
        return 2 * x if is_late and BOARD.is_warm is True else x

    def asks_for_the_mode(self, x, is_late):
        if self.index == 3:
            BOARD.mode = Mode.WARM
        return 2 * x if is_late and BOARD.mode is Mode.WARM else x

    def keeps_its_own_input(self, x, is_late):
        y = x + getattr(self, "kept", x).detach().mean(0)
        if is_late:
            self.kept = x.detach()
        return y

    def logs_by_module(self, x, is_late):
        if is_late:
            BOARD.by_layer[self] = x.detach()
            BOARD.levels_by_index[self.index] = x.mean().item()
            print([(layer.index, float(layer.weight.detach().sum())) for layer in BOARD.by_layer], file=sys.stderr)
        return x

    def sums_by_module(self, x, is_late):
        BOARD.by_layer[self] = x.detach().mean()
        return x + sum(BOARD.by_layer.values()) if is_late else x

    def shares_a_table(self, x, is_late):
        if len(x) not in BOARD.ramps:
            BOARD.ramps[len(x)] = torch.arange(len(x), device=x.device)[:, None] / 10
        return x + BOARD.ramps[len(x)] * cached_ramp(len(x), x.device)

    def only_logs(self, x, is_late):
        BOARD.calls += 1
        BOARD.total += x.mean().item()
        BOARD.last = x.detach()
        BOARD.load.add_(x.detach().abs().mean(0).cpu())
        if is_late:
            print(BOARD.total / BOARD.calls, float(BOARD.load.max()), float(BOARD.last.max()), file=sys.stderr)
        return x

    def logs_objects(self, x, is_late):
        if is_late:
            print([float(note.mean.max()) for note in BOARD.history[-4:]], file=sys.stderr)
            BOARD.history.append(Note(x.detach().mean(0)))
            BOARD.last = sys.stderr, x.detach()
        return x * 2 if is_late else x

    def keeps_its_own_entries(self, x, is_late):
        if not is_late:
            return x
        BOARD.by_layer[self.index] = BOARD.by_layer.get(self.index, 0) + 0.01
        BOARD.counts[self.index] += 0.01
        BOARD.bank[self.index] += 0.01
        own = BOARD.by_layer[self.index] + BOARD.counts[self.index].item() + BOARD.bank[self.index, 0].item()
        return x * (1 + own)

    def uses_its_own_parts(self, x, is_late):
        if is_late:
            BOARD.levels[self.index] += 0.01
            BOARD.history.append(self.index)
        return x * (1 + BOARD.levels[self.index].item() + BOARD.history.count(self.index) / 100)

    def makes_a_table_for_all(self, x, is_late):
        BOARD.calls += 1
        if not is_late:
            return x
        if BOARD.table is None:
            BOARD.table = {}
            BOARD.last = torch.zeros(4, dtype=torch.float64)
        if BOARD.step % 2:
            BOARD.last[self.index] += 0.01
        BOARD.table[self.index] = BOARD.table.get(self.index, 0) + 0.01
        return x * (1 + BOARD.table[self.index] + BOARD.last[self.index].item())

    def updates_its_own_entry_at_times(self, x, is_late):
        if len(x) == 4 and BOARD.step % 2 == 0:
            BOARD.by_layer[self.index] = BOARD.by_layer.get(self.index, 0) + 0.01
        return x * (1 + BOARD.by_layer.get(self.index, 0))

    def dumps_its_notes(self, x, is_late):
        BOARD.by_layer[f"{self.training} {self.index}"] = Note(x.detach().mean())
        if is_late:
            json.dumps({name: note.mean.item() for name, note in BOARD.by_layer.items()})
        return x

    def grows_a_mask(self, x, is_late):
        rows = len(x) + self.index + is_late
        if rows > (BOARD.rows or 0):
            BOARD.rows = rows
            BOARD.mask = torch.full((rows, WIDTH), 0.5, dtype=x.dtype, device=x.device).triu_()
        return x + BOARD.mask[torch.arange(rows)].mean(0)

    def fills_a_cache(self, x, is_late):
        slope = 0.2 if self.index in (1, 3) else 0.1
        if len(x) != BOARD.rows or slope != BOARD.slope:
            BOARD.rows = len(x)
            BOARD.slope = slope
            BOARD.ramp = torch.arange(len(x), device=x.device)[:, None] * slope
        return x + BOARD.ramp


class Sharing:
    """With `resets`, each micro-batch begins with no last input."""

    def __init__(self, deed, resets=False):
        BOARD.__init__()
        self.deed = deed
        self.resets = resets

    def microbatch(self, step, index):
        BOARD.step = step
        generator = torch.Generator().manual_seed(100 * step + index)
        x = torch.randn(3 + index % 2, WIDTH, generator=generator, dtype=torch.float64)
        return x, x.flip(1)

    def eval_microbatch(self, index):
        x = torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(index), dtype=torch.float64)
        return x, x.flip(1)

    def loss(self, output, target):
        total = (output - target).square().sum()
        if BOARD.step >= LATE_STEP and BOARD.penalties:
            total = total * (1 + sum(BOARD.penalties))
        BOARD.penalties.clear()
        return total, target.numel()

    def optimizer(self, parameters):
        return torch.optim.SGD(parameters.values(), lr=0.05)


class SharingChain(Sharing):
    num_layers = 4

    def layer(self, index):
        torch.manual_seed(index)
        return Sharer(index, self.deed)

    def microbatch(self, step, index):
        if self.resets:
            BOARD.last = None
        return super().microbatch(step, index)


class Stack(nn.Module):
    def __init__(self, deed, resets):
        super().__init__()
        self.blocks = nn.ModuleList(Sharer(index, deed) for index in range(4))
        self.resets = resets

    def forward(self, x):
        if self.resets:
            BOARD.last = None
        for block in self.blocks:
            x = block(x)
        return x


class SharingModel(Sharing):
    def model(self):
        torch.manual_seed(0)
        return Stack(self.deed, self.resets)


class StashingStack(Stack):
    def forward(self, x):
        for index, block in enumerate(self.blocks):
            x = block(x)
            BOARD.by_layer[index] = x.detach()
        return x


class StashingModel(Sharing):
    def model(self):
        torch.manual_seed(0)
        return StashingStack(self.deed, self.resets)


class Smoothing(nn.Linear):
    """Adds the last gradient of its output to the next, from the late step on."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH, dtype=torch.float64)
        self.last = None

    def forward(self, x):
        y = super().forward(x)
        if BOARD.step >= LATE_STEP:
            y.register_hook(self.smooth)
        return y

    def smooth(self, gradient):
        smoothed = gradient if self.last is None else gradient + self.last.mean(0)
        self.last = gradient
        return smoothed


class SmoothingChain(SharingChain):
    def layer(self, index):
        torch.manual_seed(index)
        return Smoothing()

    def microbatch(self, step, index):
        return super().microbatch(step, 2 * index)  # These have as many rows.
