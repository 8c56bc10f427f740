"""One GPT as a whole model, and as a chain of layers."""

import torch
from torch import nn
from torch.nn import functional

VOCABULARY, HEAD_WIDTH = 2048, 64


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class Gpt(nn.Module):
    def __init__(self, blocks, width, length, vocabulary=VOCABULARY):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(blocks))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.size(1), device=ids.device))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


class Training:
    def __init__(self, blocks, width, length, weights=None, trained="all", vocabulary=VOCABULARY):
        self.blocks, self.width, self.length, self.weights, self.trained = blocks, width, length, weights, trained
        self.vocabulary = vocabulary

    def microbatch(self, step, index):
        generator = torch.Generator().manual_seed(100 * step + index)
        ids = torch.randint(self.vocabulary, (2, self.length + 1), generator=generator)
        return ids[:, :-1].contiguous(), ids[:, 1:].contiguous()

    def loss(self, logits, target):
        return functional.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="sum"), target.numel()

    def optimizer(self, parameters):
        return torch.optim.SGD(parameters.values(), lr=1e-3)

    def frozen_as_asked(self, model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad = self.trained == "all" or "norm" in name
        return model


class Whole(Training):
    def model(self):
        return self.frozen_as_asked(Gpt(self.blocks, self.width, self.length, self.vocabulary))


class Embeddings(nn.Module):
    def __init__(self, width, length, vocabulary):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)

    def forward(self, ids):
        return self.tokens(ids) + self.positions(torch.arange(ids.size(1), device=ids.device))


class Chain(Training):
    @property
    def num_layers(self):
        return self.blocks + 2

    def layer(self, index):
        if index == 0:
            return Embeddings(self.width, self.length, self.vocabulary)
        if index <= self.blocks:
            return Block(self.width)
        return nn.Sequential(nn.LayerNorm(self.width), nn.Linear(self.width, self.vocabulary, bias=False))
