"""Whole models that pass values on in Python objects. The values matter only for rows of length 8, which come late."""

from argparse import Namespace
from types import SimpleNamespace

import torch
from torch import nn

from tests.support.whole_models import Block, GptModel, Text

IS_WARM = False


def is_late(x):
    return x.size(1) == 8


class Table(nn.Module):
    """Grows with the rows, as a table of rotations does."""

    def __init__(self):
        super().__init__()
        self.ramp = None

    def forward(self, x):
        if self.ramp is None or len(self.ramp) < x.size(1):
            self.ramp = torch.arange(x.size(1), device=x.device)[:, None] / 10
        return x + self.ramp[: x.size(1)]


class Talker(Block):
    """Runs the method that `deed` names, if any, on its input. All blocks have one `board` and one `table`."""

    def __init__(self, board, table):
        super().__init__()
        self.board = board
        self.table = table
        self.deed = None
        self.is_warm = False
        self.phase = "cold"
        self.choice = torch.zeros((), dtype=torch.long)
        self.level = 0.0
        self.notes = []

    def forward(self, x, context=None):
        return super().forward(getattr(self, self.deed)(x, context) if self.deed else x)

    def warms_up(self, x, context):
        self.is_warm = True
        self.phase = "warm"
        self.choice = x.argmax() % 3 + 1
        self.level = x.mean().item()
        return x

    def warms_up_late(self, x, context):
        if is_late(x):
            self.is_warm = True
        return x

    def counts_late(self, x, context):
        if is_late(x):
            self.choice += 1
        return x

    def posts(self, x, context):
        (context or self.board).level = x.mean().item()
        return x

    def posts_late(self, x, context):
        return self.posts(x, context) if is_late(x) else x

    def looks(self, x, context):
        return x * (1 + is_late(x) * (context or self.board).level)

    def uses_its_level(self, x, context):
        return x * (1 + self.level + self.board.level)

    def sets_a_global(self, x, context):
        global IS_WARM
        IS_WARM = True
        return x

    def reads_the_global_late(self, x, context):
        return x * 2 if is_late(x) and IS_WARM else x  # HERE global

    def takes_notes(self, x, context):
        self.notes.append(x.size(1))
        return x * len(self.notes) if is_late(x) else x

    def uses_the_table(self, x, context):
        return self.table(x)

    def keeps_its_first(self, x, context):
        self.level = self.level or x.mean().item()
        return x * (1 + is_late(x) * self.level)


class StatefulModel(GptModel):
    """Its forward is the method that `way` names, and its blocks do the `deeds`."""

    def __init__(self, way="through", deeds=()):
        board = SimpleNamespace(level=0.0)
        table = Table()
        super().__init__(block=lambda width, dropout: Talker(board, table))
        for block, deed in zip(self.body.blocks, deeds, strict=False):
            block.deed = deed
        self.way = way
        self.is_warm = False
        self.calls = 0
        self.first = None
        self.ramp = torch.arange(6)[:, None] / 10
        self.ramps = {}
        self.settings = SimpleNamespace(phase="cold")
        self.lengths = []
        self.seen = {}
        self.has_hook = False
        self.level = 0.0
        if way == "resets_the_board":
            self.board = board

    def forward(self, ids):
        return self.head(self.body.norm(getattr(self, self.way)(self.embed(ids))))

    def through(self, x, context=None):
        for block in self.body.blocks:
            x = block(x, context)
        return x

    def scales_by_its_level(self, x):
        for block in self.body.blocks:
            x = block(x) * (1 + self.level)
        return x

    def asks_for_a_flag(self, x):
        x = self.through(x)
        return x.sin() if self.body.blocks[0].is_warm and is_late(x) else x

    def asks_for_a_factor(self, x):
        x = self.through(x)
        return (x * (2 if self.body.blocks[0].is_warm else 1)).sin()

    def asks_much_later(self, x):
        self.calls += 1
        x = self.through(x)
        return x.sin() if self.calls > 18 and self.body.blocks[0].is_warm else x

    def asks_for_a_text(self, x):
        x = self.through(x)
        return x.sin() if self.body.blocks[0].phase == "warm" and is_late(x) else x

    def asks_for_an_integer(self, x):
        x = self.through(x)
        return (x * (1 + is_late(x) * self.body.blocks[0].choice)).sin()

    def saves_for_a_branch(self, x):
        x = self.through(x)
        level = self.body.blocks[0].level
        return (x + level).sin() if is_late(x) else x

    def resets_and_asks(self, x):
        self.body.blocks[0].level = 0.0
        x = self.through(x)
        return (x + is_late(x) * self.body.blocks[0].level).sin()

    def asks_ahead(self, x):
        is_warm = self.body.blocks[2].is_warm  # HERE ahead
        return self.through(x * (2 if is_warm and is_late(x) else 1))

    def asks_ahead_for_a_factor(self, x):
        return self.through(x * (2 if self.body.blocks[2].is_warm else 1))  # HERE factor

    def passes_a_context(self, x):
        return self.through(x, SimpleNamespace(level=0.0))

    def passes_a_librarys_object(self, x):
        return self.through(x, Namespace(level=0.0))

    def resets_the_board(self, x):
        self.board.level = 0.5
        return self.through(x)

    def trims_notes(self, x):
        x = self.through(x)
        del self.body.blocks[0].notes[:-3]
        return x

    def calls_one_twice(self, x):
        return self.body.blocks[0](self.through(x))

    def has_a_flag(self, x):
        x = x * (2 if self.is_warm and is_late(x) else 1)
        self.is_warm = True
        return self.through(x)

    def has_a_flag_and_a_hook(self, x):
        if not self.has_hook:
            self.body.norm.register_forward_hook(lambda module, inputs, output: output * 2)
            self.has_hook = True
        return self.has_a_flag(x)

    def notes_a_flag(self, x, has_noted):
        self.seen["flag"] = True
        return self.through(x * (2 if has_noted and is_late(x) else 1))

    def asks_is(self, x):
        return self.notes_a_flag(x, self.seen.get("flag") is True)

    def asks_in(self, x):
        return self.notes_a_flag(x, "flag" in self.seen)

    def asks_len(self, x):
        return self.notes_a_flag(x, len(self.seen) == 1)

    def asks_isinstance(self, x):
        is_number = isinstance(self.settings.phase, int)
        self.settings.phase = x.size(1)
        return self.through(x * (2 if is_number and is_late(x) else 1))

    def asks_is_tensor(self, x):
        is_tensor = torch.is_tensor(self.settings.phase)
        self.settings.phase = x.detach().mean()
        return self.through(x * (2 if is_tensor and is_late(x) else 1))

    def has_a_text(self, x):
        is_warm = self.settings.phase == "warm"
        self.settings.phase = "warm"
        x = self.through(x)
        return x.sin() if is_warm and is_late(x) else x

    def sets_a_flag_at_the_end(self, x):
        x = self.through(x * (2 if self.is_warm and is_late(x) else 1))  # HERE end
        self.is_warm = True
        return x

    def counts(self, x):
        self.calls += 1
        return (self.through(x) * (1 + self.calls // 3 / 10)).sin()

    def counts_quickly(self, x):
        self.calls += 1
        return self.through(x * self.calls)

    def counts_on_late(self, x):
        x = self.counts(x)
        self.calls += is_late(x)
        return x

    def remembers_its_first(self, x):
        x = self.body.blocks[0](x)
        if self.first is None:
            self.first = x.detach().mean()
        x = self.body.blocks[2](self.body.blocks[1](x))
        return (x + self.first).sin() if is_late(x) else x

    def grows_a_table_second(self, x):
        if len(self.ramp) < x.size(1):
            self.ramp = torch.arange(x.size(1), device=x.device)[:, None] / 10
        return self.through(x * self.ramp[: x.size(1)].to(x.device))

    def caches_by_shape(self, x):
        key = (x.size(1), x.device)
        if key not in self.ramps:
            self.ramps[key] = torch.arange(x.size(1), device=x.device)[:, None] / 10
        return self.through(x) * self.ramps[key]

    def collects_afresh(self, x):
        self.lengths.clear()
        return self.collects(x)

    def collects(self, x):
        for block in self.body.blocks:
            x = block(x)
            self.lengths.append(x.norm())
        return (x * sum(self.lengths) / 100).sin()

    def collects_and_clears(self, x):
        x = self.collects(x)
        self.lengths.clear()
        return x

    def collects_and_replaces(self, x):
        x = self.collects(x)
        self.lengths = []
        return x

    def keeps_a_window(self, x):
        self.lengths.append(x.size(1))
        self.lengths = self.lengths[-2:]
        return (self.through(x) * sum(self.lengths) / 10).sin()

    def collects_for_ever(self, x):
        self.lengths.append(x.size(1))
        return self.through(x)


class Stateful(Text):
    def build(self):
        return StatefulModel(**self.options)


class Steered(Text):
    """It keeps its model. From step 3 on, the member named `by` changes what `where` names."""

    def __init__(self, by, where, kill=None):
        super().__init__(kill=kill)
        self.by = by
        self.where = where

    def build(self):
        self.net = StatefulModel(way="scales_by_its_level", deeds=["uses_its_level"] * 3)
        self.board = self.net.body.blocks[0].board
        return self.net

    def microbatch(self, step, index):
        self.steer("microbatch", step)
        inputs, target = super().microbatch(step, index)
        return inputs, (target, step)

    def loss(self, output, target):
        self.steer("loss", target[1])
        return super().loss(output, target[0])

    def steer(self, by, step):
        if by == self.by:
            for block in self.net.body.blocks:
                owner = {"model": self.net, "block": block, "shared": self.board}[self.where]
                owner.level = 0.5 if step >= 3 else 0.0
