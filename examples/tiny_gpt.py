"""A tiny GPT that learns to add two-digit numbers. It needs no download, and does not import Stageward."""

import torch
from torch import nn
from torch.nn import functional

SYMBOLS = "0123456789+="
LENGTH = len("12+34=046") - 1
IGNORED = -100


class Embedding(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.tokens = nn.Parameter(torch.randn(len(SYMBOLS), width) * 0.1)
        self.positions = nn.Parameter(torch.randn(LENGTH, width) * 0.1)

    def forward(self, tokens):
        return functional.embedding(tokens, self.tokens) + self.positions


class Block(nn.Module):
    def __init__(self, width, head_width, dropout):
        super().__init__()
        self.head_width = head_width
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        normed = self.attention_norm(x)
        q, k, v = (
            project(normed).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.out(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(functional.gelu(self.up(self.mlp_norm(x)))))


class Head(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.logits = nn.Linear(width, len(SYMBOLS), bias=False)

    def forward(self, x):
        return self.logits(self.norm(x))


class TinyGPT:
    def __init__(self, blocks=4, width=64, dropout=0.0, batch_size=16, learning_rate=2e-3):
        self.width, self.dropout = width, dropout
        self.batch_size, self.learning_rate = batch_size, learning_rate
        self.num_layers = blocks + 2
        self.tied = [["0.tokens", f"{blocks + 1}.logits.weight"]]

    def layer(self, index):
        if index == 0:
            return Embedding(self.width)
        if index == self.num_layers - 1:
            return Head(self.width)
        return Block(self.width, head_width=16, dropout=self.dropout)

    def microbatch(self, step, index):
        generator = torch.Generator().manual_seed(step * 10_000 + index)
        pairs = torch.randint(100, (self.batch_size, 2), generator=generator).tolist()
        sums = [f"{a:02}+{b:02}={a + b:03}" for a, b in pairs]
        tokens = torch.tensor([[SYMBOLS.index(symbol) for symbol in text] for text in sums])
        target = tokens[:, 1:].clone()
        target[:, :-3] = IGNORED  # Only the answer counts.
        return tokens[:, :-1], target

    def eval_microbatch(self, index):
        return self.microbatch(0, index)

    def loss(self, logits, target):
        total = functional.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="sum")
        return total, (target != IGNORED).sum()

    def optimizer(self, parameters):
        return torch.optim.AdamW(parameters.values(), lr=self.learning_rate)
