"""Models as their authors would write them, each with a workload that hands it over whole."""

import functools
import math
import os
import random
import signal
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

VOCABULARY, WIDTH = 31, 16


class Whole:
    """What the workloads below share. They are in float64, so that a plain loop can be matched closely."""

    def __init__(self, kill=None, weights=None, dtype="float64", **options):
        self.kill, self.weights, self.dtype, self.options = kill, weights, getattr(torch, dtype), options

    def model(self):
        torch.manual_seed(0)
        return self.build().to(self.dtype)

    def microbatch(self, step, index):
        if self.kill and (step, os.environ.get("RANK")) == (4, "0") and not Path(self.kill).exists():
            Path(self.kill).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return self.data(torch.Generator().manual_seed(100 * step + index), index)

    def eval_microbatch(self, index):
        return self.data(torch.Generator().manual_seed(index), index)

    def loss(self, output, target):
        logits = getattr(output, "logits", output)
        total = functional.cross_entropy(logits.flatten(0, -2), target.flatten(), reduction="sum")
        return total, (target != -100).sum()

    def optimizer(self, parameters):
        biases = [parameter for name, parameter in parameters.items() if name.endswith("bias")]
        others = [parameter for name, parameter in parameters.items() if not name.endswith("bias")]
        return torch.optim.SGD([{"params": others}, {"params": biases, "lr": 0.02}], lr=0.05, momentum=0.9)


def tokens(generator, *shape):
    return torch.randint(3, VOCABULARY, shape, generator=generator)


class Text(Whole):
    def data(self, generator, index):
        rows = tokens(generator, 2, 7 + index % 3)
        return rows[:, :-1], rows[:, 1:]


class Images(Whole):
    def data(self, generator, index):
        return torch.randn(3, 3, 8, 8, generator=generator, dtype=self.dtype), tokens(generator, 3) % 5


class Block(nn.Module):
    def __init__(self, width=WIDTH, dropout=0.0, mlp=None):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, 2, batch_first=True)
        self.mlp = mlp or nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, mask=None):
        y = self.norm(x)
        x = x + self.dropout(self.attention(y, y, y, attn_mask=mask, need_weights=False)[0])
        return x + self.mlp(x)


class GptModel(nn.Module):
    def __init__(self, depth=3, width=WIDTH, dropout=0.0, block=Block):
        super().__init__()
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.body = nn.ModuleDict(
            {
                "tokens": nn.Embedding(VOCABULARY, width),
                "positions": nn.Embedding(16, width),
                "blocks": nn.ModuleList(block(width, dropout) for _ in range(depth)),
                "norm": nn.LayerNorm(width),
            }
        )
        self.body.tokens.weight = self.head.weight
        self.register_buffer("causal", torch.ones(16, 16).triu(1).bool(), persistent=False)
        self.dropout = dropout

    def embed(self, ids):
        x = self.body.tokens(ids) + self.body.positions(torch.arange(ids.size(1), device=ids.device))
        return functional.dropout(x, self.dropout, self.training)

    def forward(self, ids):
        x = self.embed(ids)
        mask = self.causal[: ids.size(1), : ids.size(1)]
        for block in self.body.blocks:
            x = block(x, mask=mask)
        return self.head(self.body.norm(x))


class Gpt(Text):
    tensor_parallel = {"*.mlp.0": "column", "body.blocks.*.mlp.2": "row"}  # noqa: RUF012

    def build(self):
        return GptModel(**self.options)


class CompiledGpt(Text):
    def build(self):
        model = GptModel()
        model.body.blocks[1].compile(backend="eager")
        return torch.compile(model, backend="eager")


class Bert(Whole):
    """The rows of every other micro-batch have no padding, for which the model makes no mask."""

    def build(self):
        from transformers import BertConfig, BertForMaskedLM

        sizes = {"hidden_size": WIDTH, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
        config = BertConfig(vocab_size=VOCABULARY, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
        return BertForMaskedLM(config)

    def data(self, generator, index):
        ids = tokens(generator, 2, int(torch.randint(5, 12, (), generator=generator)))
        mask = torch.ones_like(ids)
        if index >= 2:
            mask[0, -2:] = 0
        return {"input_ids": ids, "attention_mask": mask}, ids.masked_fill(mask == 0, -100)


class T5(Whole):
    """The model computes its own loss."""

    def build(self):
        from transformers import T5Config, T5ForConditionalGeneration

        sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
        return T5ForConditionalGeneration(
            T5Config(vocab_size=VOCABULARY, dropout_rate=0, decoder_start_token_id=0, **sizes)
        )

    def data(self, generator, index):
        ids, labels = tokens(generator, 2, 6 + index), tokens(generator, 2, 5 - index % 2)
        mask = torch.ones_like(ids)
        mask[1, -2:] = 0
        return {"input_ids": ids, "attention_mask": mask, "labels": labels}, labels

    def loss(self, output, target):
        return output.loss * target.numel(), target.numel()


class Mixtral(T5):
    """Hooks collect the routers' logits, of which the model makes a balancing loss."""

    def build(self):
        from transformers import MixtralConfig, MixtralForCausalLM

        sizes = {"hidden_size": WIDTH, "intermediate_size": 16, "num_hidden_layers": 3, "num_local_experts": 4}
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "experts_implementation": "eager"}
        config = MixtralConfig(vocab_size=VOCABULARY, output_router_logits=True, router_aux_loss_coef=0.5, **sizes)
        return MixtralForCausalLM(config)

    def data(self, generator, index):
        ids = tokens(generator, 2, 6 + index)
        return {"input_ids": ids, "labels": ids, "use_cache": False}, ids


class VitModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, 4, 4)
        self.cls = nn.Parameter(torch.randn(1, 1, WIDTH))
        self.positions = nn.Parameter(torch.randn(1, 5, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout=0, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 3, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, 5)

    def forward(self, images):
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.cls.expand(len(x), -1, -1), x], 1) + self.positions
        return self.head(self.encoder(x)[:, 0])


class Vit(Images):
    build = VitModel


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.conv = nn.Conv2d(before, after, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(after)
        self.relu = nn.ReLU(inplace=True)
        self.shortcut = nn.Conv2d(before, after, 1) if before != after else nn.Identity()

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += self.shortcut(x)
        return self.relu(y)


class ResNetModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
        self.stage1 = nn.Sequential(Residual(4, 4), Residual(4, 4))
        self.stage2 = nn.Sequential(Residual(4, 8), Residual(8, 8))
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        x = self.relu(self.norm(self.conv(x)))
        return self.head(self.stage2(self.stage1(x)).mean((2, 3)))


class ResNet(Images):
    build = ResNetModel


def double_conv(before, after):
    return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(2, after), nn.SiLU())


class UNetModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.ups = nn.ModuleList([double_conv(16, 4), double_conv(8, 4)])
        self.downs = nn.ModuleList([double_conv(3, 4), double_conv(4, 8)])
        self.middle, self.pool, self.out = double_conv(8, 8), nn.MaxPool2d(2), nn.Conv2d(4, 3, 1)

    def forward(self, images, scale):
        x, skips = images, []
        for down in self.downs:
            skips.append(down(x))
            x = self.pool(skips[-1])
        x = self.middle(x)
        for up in self.ups:
            skip = skips.pop()
            x = functional.interpolate(x, scale_factor=2)
            if x.shape[2:] != skip.shape[2:]:
                x = functional.interpolate(x, size=skip.shape[2:])
            x = up(torch.cat([x, skip], 1))
        return {"image": images + scale * self.out(x)}


class UNet(Whole):
    """Only later micro-batches have odd sizes, for which the forward takes another branch."""

    build = UNetModel

    def data(self, generator, index):
        size = 8 if index < 2 else 7 + index
        images = torch.randn(2, 3, size, size, generator=generator, dtype=self.dtype)
        return (images, 0.5), images.flip(1)

    def loss(self, output, target):
        return (output["image"] - target).square().sum(), target.numel()


class Experts(nn.Module):
    """Leaves its balancing loss in an attribute. Some experts get no token."""

    def __init__(self, width=WIDTH):
        super().__init__()
        self.router = nn.Linear(width, 6)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(6))

    def forward(self, x):
        rows = x.flatten(0, 1)
        shares = self.router(rows).softmax(-1)
        weight, choice = shares.max(-1)
        self.balance = shares.mean(0).square().sum()
        y = torch.zeros_like(rows)
        for number, expert in enumerate(self.experts):
            chosen = choice == number
            if chosen.any():
                y[chosen] = weight[chosen, None] * expert(rows[chosen])
        return y.view_as(x)


class MoeModel(GptModel):
    def __init__(self):
        super().__init__(block=lambda width, dropout: Block(width, mlp=Experts(width)))

    def forward(self, ids):
        return super().forward(ids), sum(block.mlp.balance for block in self.body.blocks)


class Moe(Text):
    build = MoeModel

    def loss(self, output, target):
        logits, balance = output
        total, count = super().loss(logits, target)
        return total + balance * count, count


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@functools.cache
def cached_ramp(length, device):
    return torch.arange(length, device=device)[:, None] / 10


class Stashing(Block):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last


class OddModel(GptModel):
    """Its forward is the method that `way` names."""

    def __init__(self, way, dropout=0.0):
        super().__init__(dropout=dropout, block=Stashing if way == "stashes_its_result" else Block)
        self.way, self.calls, self.cache, self.memory = way, 0, {}, None
        self.spare = nn.Linear(WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.ones(3, WIDTH))
        self.register_buffer("centre", torch.zeros(WIDTH))
        self.register_buffer("seen", torch.zeros((), dtype=torch.long))

    def forward(self, ids):
        return self.head(self.body.norm(getattr(self, self.way)(ids, self.embed(ids), self.body.blocks)))

    def through(self, x, blocks):
        for block in blocks:
            x = block(x)
        return x

    def branches_on_data(self, ids, x, blocks):
        first = x
        x = blocks[0](x)
        if ids.size(1) == 8 and ids.sum().item() % 2:
            x = self.spare(x) + first
        elif x.mean() > 0:
            x = x * 2
        return self.through(x, blocks[1:])

    def skips_blocks(self, ids, x, blocks):
        for number, block in enumerate(blocks):
            if (ids[0, 0] + number) % 3:
                x = block(x)
        return x

    def exits_early(self, ids, x, blocks):
        return self.through(x, blocks[: 3 if ids.size(1) < 8 else 1])

    def drops_blocks_at_random(self, ids, x, blocks):
        scale = random.uniform(0.5, 1)
        for block in blocks:
            if random.random() > 0.2 and torch.rand(()) > 0.2:
                x = block(x) * scale
        return x

    def keeps_buffers(self, ids, x, blocks):
        self.seen += 1
        scale = math.cos(self.seen.item() / 10)
        x = blocks[0](x)
        self.centre = 0.9 * self.centre + 0.1 * x.detach().mean((0, 1))
        return self.through(x - self.centre, blocks[1:]) * scale

    def uses_parameters_itself(self, ids, x, blocks):
        assert next(self.parameters()).device == x.device
        for gain, block in zip(self.gain, blocks, strict=True):
            x = x + gain * block(x)
        return x + self.body.positions.weight[: ids.size(1)]

    def fills_a_tensor(self, ids, x, blocks):
        total = torch.zeros(3, *x.shape, dtype=x.dtype, device=x.device)
        for number, block in enumerate(blocks):
            total[number] = x = block(x)
        return total.mean(0)

    def applies_a_function(self, ids, x, blocks):
        return self.through(Reverse.apply(blocks[0](x)), blocks[1:])

    def keeps_a_functions_result_later(self, ids, x, blocks):
        kept = Reverse.apply(x) if ids.size(1) == 8 else 0
        return self.through(x, blocks) + kept  # HERE kept

    def runs_twice(self, ids, x, blocks):
        return self.through(x, blocks) + self.through(self.embed(ids.flip(1)), blocks)

    def loops(self, ids, x, blocks):
        for _ in range(ids.size(1)):
            x = self.through(x, blocks[:2]) / 2
        return blocks[2](x)

    def checkpoints(self, ids, x, blocks):
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    def freezes_the_start(self, ids, x, blocks):
        with torch.no_grad():
            x = self.through(x, blocks[:2])
        return blocks[2](x)

    def caches_in_a_dict(self, ids, x, blocks):
        if ids.size(1) not in self.cache:
            self.cache[ids.size(1)] = torch.arange(ids.size(1), device=x.device)[:, None] / 10
        return self.through(x, blocks) + self.cache[ids.size(1)]

    def stashes_its_result(self, ids, x, blocks):
        return self.through(x, blocks) + blocks[0].last

    def teaches_itself(self, ids, x, blocks):
        student = self.through(x, blocks[:2])
        was_training, had_gradients = self.training, torch.is_grad_enabled()
        blocks.eval()
        torch.set_grad_enabled(False)
        teacher = self.through(x, blocks)
        torch.set_grad_enabled(had_gradients)
        blocks.train(was_training)
        return student + teacher

    def hooks_for_a_while(self, ids, x, blocks):
        handle = blocks[0].norm.register_forward_hook(lambda module, inputs, output: output / 2)
        x = self.through(x, blocks)
        handle.remove()
        return x

    def counts_its_calls(self, ids, x, blocks):
        self.calls += 1
        return self.through(x, blocks) * (2 if self.calls > 1000 else 1)

    def counts_only_later(self, ids, x, blocks):
        if ids.size(1) == 8:
            self.calls += 1
        return self.through(x, blocks) / (1 + self.calls)

    def changes_a_shared_buffer_later(self, ids, x, blocks):
        x = self.through(x - self.centre, blocks) - self.centre
        if ids.size(1) == 8:
            self.centre.lerp_(x.detach().mean((0, 1)), 0.5)
        return x

    def replaces_a_buffer_later(self, ids, x, blocks):
        x = self.through(x - self.centre, blocks)
        if ids.size(1) == 8:
            self.centre = x.detach().mean((0, 1))
        return x

    def looks_back_later(self, ids, x, blocks):
        x = self.through(x + self.calls if ids.size(1) == 8 else x, blocks)
        self.calls = ids.size(1)
        return x

    def is_told_the_step(self, ids, x, blocks):
        for block in blocks:
            x = block(x) / (1 + self.calls)
        return x

    def overflows_later(self, ids, x, blocks):
        x = blocks[1](blocks[0](x))
        return blocks[2](x * (math.nan if ids.size(1) == 8 else 1))

    def clamps_early(self, ids, x, blocks):
        with torch.no_grad():
            self.gain.clamp_(max=0.5)
        return self.through(x, blocks) * self.gain[0]

    def remembers_its_first_input(self, ids, x, blocks):
        if self.memory is None:
            self.memory = x.detach().mean()
        return self.through(x - self.memory, blocks)

    def caches_in_a_function(self, ids, x, blocks):
        ramp = cached_ramp(ids.size(1), x.device)
        return self.through(x, blocks) + ramp

    def checkpoints_reentrantly(self, ids, x, blocks):
        return checkpoint(self.through, x, blocks, use_reentrant=True)  # HERE reentrant

    def checkpoints_reentrantly_later(self, ids, x, blocks):
        if ids.size(1) == 8:
            return checkpoint(blocks[0], x, use_reentrant=True)  # HERE later
        return self.through(x, blocks)

    def goes_back_later(self, ids, x, blocks):
        x = self.through(x, blocks)
        return blocks[0](x) if ids.size(1) == 8 else x  # HERE back


class Odd(Text):
    def build(self):
        return OddModel(**self.options)


class Settable(Block):
    """Its result depends on all that `MeddlingModel` may do to it."""

    def __init__(self, width, dropout):
        super().__init__(width)
        self.shift, self.shifts, self.scales, self.runs, self.is_damped = 0.0, [], {}, 0, True
        self.mlp.shift, self.offset = 0.0, torch.zeros(())
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        self.runs += self.training
        x = x + self.shift + self.mlp.shift + sum(self.shifts) + self.offset + self.level + self.runs / 100
        scale = self.scales.get("all", 1) * (0.5 if hasattr(self, "is_damped") else 1)
        return super().forward(x * scale * (1 if self.mlp.training else 2))


MEDDLING = {
    "sets": lambda block, x: setattr(block, "shift", x.detach().mean()),
    "sets_within": lambda block, x: setattr(block.mlp, "shift", 0.5),
    "resets": lambda block, x: setattr(block, "runs", 0),
    "deletes": lambda block, x: hasattr(block, "is_damped") and delattr(block, "is_damped"),
    "appends": lambda block, x: block.shifts.append(0.1),
    "sets_an_item": lambda block, x: block.scales.update(all=0.9),
    "changes_a_tensor": lambda block, x: block.offset.add_(0.1),
    "replaces_a_buffer": lambda block, x: setattr(block, "level", x.detach().mean()),
    "changes_a_buffer": lambda block, x: block.level.add_(0.1),
    "evaluates": lambda block, x: block.eval(),
    "freezes": lambda block, x: block.requires_grad_(False),
    "hooks": lambda block, x: block.register_forward_hook(lambda module, inputs, output: output / 2),
    "leaves_a_note": lambda block, x: setattr(block.mlp, "note", x.detach().mean()),
}


class Patient(Settable):
    """Looks at its attributes only for rows of length 8."""

    def forward(self, x):
        return super().forward(x) if x.size(1) == 8 else Block.forward(self, x)


class Counting(Settable):
    """Counts its calls from the first on, and depends on that only for rows of length 8."""

    def forward(self, x):
        self.runs += 1
        return Block.forward(self, x * self.runs if x.size(1) == 8 else x)


class Unchanging(Settable):
    """Changes nothing in itself."""

    def forward(self, x):
        x = x + self.shift + self.mlp.shift + sum(self.shifts) + self.offset + self.level
        return Block.forward(self, x * (1 if self.mlp.training else 2))


class Caching(Block):
    """Has a table that grows with the rows, and leaves a note that it never reads."""

    ramp = ()

    def forward(self, x):
        if len(self.ramp) < x.size(1):
            self.ramp = torch.arange(x.size(1), device=x.device)[:, None] / 10
        self.note = x.detach().mean()
        return super().forward(x + self.ramp[: x.size(1)])


BLOCKS = {kind.__name__: kind for kind in (Settable, Patient, Counting, Unchanging, Caching)}


class MeddlingModel(GptModel):
    """Does something to one block, "before", "after" or "around" all of them, for rows of these lengths.

    The rehearsal sees no row of length 8. With `twice`, the first block is called again after the last.
    """

    def __init__(self, deed=None, block=0, when="after", lengths=(8,), reads=False, made_of="Settable", twice=False):
        super().__init__(block=BLOCKS[made_of])
        self.deed, self.block, self.when, self.reads = deed, block, when, reads
        self.lengths = lengths if deed else ()
        self.order = [0, 1, 2, 0] if twice else [0, 1, 2]

    def forward(self, ids):
        x = self.embed(ids)
        target = self.body.blocks[self.block]
        if self.reads:
            x = x + target.mlp.shift
        if self.when != "after" and ids.size(1) in self.lengths:
            MEDDLING[self.deed](target, x)
        for number in self.order:
            x = self.body.blocks[number](x)
        logits = self.head(self.body.norm(x))
        if self.when != "before" and ids.size(1) in self.lengths:
            MEDDLING[self.deed](target, x)
        return logits


class Meddling(Text):
    def build(self):
        return MeddlingModel(**self.options)


class Settings:
    def __init__(self, **fields):
        vars(self).update(fields)


def fields_of(config):
    return config if isinstance(config, dict) else vars(config)


class Keeper(Block):
    """Does what its model's `way` asks of a block."""

    def __init__(self, way, config):
        super().__init__()
        self.way, self.config = way, config
        self.runs, self.level, self.previous, self.notes = 0, 0.0, torch.zeros(()), []

    def forward(self, x):
        self.runs += 1
        self.level = x.mean().item()
        self.previous = x.detach().mean()
        if self.way == "block_sets_a_field":
            fields_of(self.config)["shift"] = self.level
        if self.way == "block_reads_a_field" and x.size(1) == 8:
            x = x + fields_of(self.config)["shift"]
        if self.way == "block_weighs_a_field":
            x = x + (x.size(1) == 8) * fields_of(self.config)["shift"]
        if self.way in ("clears_a_list", "clears_a_list_first"):
            self.notes.append(self.previous)
            x = x * len(self.notes) if x.size(1) == 8 else x
        return super().forward(x)


class WarmingModel(GptModel):
    """Its forward is the method that `way` names. `weight` is 0 but for rows of length 8, as in a warm-up."""

    def __init__(self, way, config="object"):
        shared = {"object": Settings, "namespace": SimpleNamespace, "dict": dict}[config](shift=0.0, scale=0.5)
        super().__init__(block=lambda width, dropout: Keeper(way, shared))
        self.body.blocks[2].way = None
        self.way, self.config, self.memory, self.log = way, shared, None, {}
        self.ramp, self.ramp_length = torch.arange(4)[:, None] / 10, 4

    def forward(self, ids):
        x = self.embed(ids) * fields_of(self.config)["scale"]
        x = getattr(self, self.way)(x, self.body.blocks, weight=float(ids.size(1) == 8))
        return self.head(self.body.norm(x))

    through = OddModel.through

    def weighs_a_tensor(self, x, blocks, weight):
        return self.through(x * (1 + weight * blocks[2].previous), blocks)

    def weighs_a_number(self, x, blocks, weight):
        return self.through(x, blocks) ** 2 + weight * blocks[0].level * x

    def waits_for_a_count(self, x, blocks, weight):
        return self.through(x * (2 if blocks[2].runs > 2 else 1), blocks)

    def weighs_its_memory(self, x, blocks, weight):
        y = self.through(x if self.memory is None else x * (1 + weight * self.memory), blocks)
        self.memory = x.detach().mean()
        return y

    def block_reads_a_field(self, x, blocks, weight):
        x = self.through(x, blocks)
        fields_of(self.config)["shift"] = x.mean().item()
        return x

    block_weighs_a_field = block_reads_a_field

    def block_sets_a_field(self, x, blocks, weight):
        x = self.through(x, blocks)
        return x.roll(1, 0) * fields_of(self.config)["shift"] + x if weight else x

    def clears_a_list(self, x, blocks, weight):
        x = self.through(x, blocks)
        blocks[0].notes.clear()
        return x

    def clears_a_list_first(self, x, blocks, weight):
        for block in blocks:
            block.notes.clear()
        return self.through(x, blocks)

    def sets_a_field_first(self, x, blocks, weight):
        fields_of(self.config)["shift"] = x.mean().item()
        return self.through(x, blocks) + weight * fields_of(self.config)["shift"] * x

    def fills_a_field_once(self, x, blocks, weight):
        if "gain" not in fields_of(self.config):
            fields_of(self.config)["gain"] = 2.0
        return self.through(x * fields_of(self.config)["gain"] if weight else x, blocks)

    def reads_a_field(self, x, blocks, weight):
        return self.through(x * (1 + weight * self.config.shift), blocks)

    def only_logs(self, x, blocks, weight):
        x = self.through(x, blocks)
        self.log["level"] = sum(block.level for block in blocks)
        return x

    def grows_a_table(self, x, blocks, weight):
        if x.size(1) > self.ramp_length:
            self.ramp_length = x.size(1)
            self.ramp = torch.arange(x.size(1), device=x.device)[:, None] / 10
        return self.through(x * self.ramp[: x.size(1)], blocks)

    def caches_for_one_length(self, x, blocks, weight):
        if self.memory is None or len(self.memory) != x.size(1):
            self.memory = torch.linspace(1, 2, x.size(1), device=x.device)[:, None]
        return self.through(x * self.memory, blocks)


class Warming(Text):
    def build(self):
        return WarmingModel(**self.options)


class TellsItsConfig(Text):
    def build(self):
        self.net = WarmingModel("reads_a_field")
        return self.net

    def microbatch(self, step, index):
        self.net.config.shift = 1.0 + index
        return super().microbatch(step, index)


class TellsItsModel(Text):
    def build(self):
        self.net = OddModel("is_told_the_step")
        return self.net

    def microbatch(self, step, index):
        self.net.calls = step
        return super().microbatch(step, index)


class HiddenLoss(Gpt):
    """Its loss reads what the forward leaves in the model."""

    def build(self):
        self.net = MoeModel()
        return self.net

    def loss(self, output, target):
        total, count = super().loss(output[0], target)
        return total + count * sum(getattr(block.mlp, "balance", 0) for block in self.net.body.blocks), count


class KeepsModel(Images):
    """It holds on to its model, for a penalty on the weights."""

    def build(self):
        self.net = ResNetModel()
        return self.net

    def loss(self, output, target):
        total, count = super().loss(output, target)
        return total + sum(weight.square().sum() for weight in self.net.stage1.parameters()), count


class RecurrentModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.lstms = nn.ModuleList(nn.LSTM(WIDTH, WIDTH, batch_first=True) for _ in range(2))
        self.register_buffer("shift", torch.ones(WIDTH, device=self.head.weight.device), persistent=False)

    def forward(self, ids):
        packed = nn.utils.rnn.pack_padded_sequence(self.tokens(ids), [3, ids.size(1)], True, False)
        for lstm in self.lstms:
            packed, _ = lstm(packed)
        return self.head(nn.utils.rnn.pad_packed_sequence(packed, True)[0] + self.shift)


class Recurrent(Text):
    build = RecurrentModel


class PretrainedBert(Bert):
    def build(self):
        from transformers import BertForMaskedLM

        return BertForMaskedLM.from_pretrained(self.weights).train()


class FromDataset:
    batch_size, shuffle, num_workers = 2, False, 0
    model, loss, optimizer = Whole.model, UNet.loss, Whole.optimizer
    build, dtype = UNetModel, torch.float64

    def dataset(self):
        images = torch.randn(40, 3, 8, 8, generator=torch.Generator().manual_seed(0), dtype=self.dtype)
        return [((image, torch.full((1, 1, 1), 0.5)), image.flip(0)) for image in images]


class ToldBlock(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.settings = settings
        self.scale = 1.0

    def forward(self, x):
        return x + torch.tanh(self.linear(x) * self.settings.scale * self.scale)


class TellingModel(GptModel):
    """Tells its blocks something anew in each forward but the first few, by an attribute or a shared object."""

    def __init__(self, way, after):
        super().__init__(dropout=0.0)
        self.way = way
        self.after = after
        self.settings = SimpleNamespace(scale=1.0)
        self.body.blocks = nn.ModuleList(ToldBlock(self.settings) for _ in range(3))
        self.register_buffer("seen", torch.zeros((), dtype=torch.long))

    def forward(self, ids):
        self.seen += 1
        x = self.embed(ids)
        for block in self.body.blocks:
            if self.seen > self.after:
                told = block if self.way == "attribute" else self.settings
                told.scale = 1 + ids.sum().item() % 7
            x = block(x)
        return self.head(self.body.norm(x))


class Telling(Text):
    def build(self):
        return TellingModel(**self.options)
