"""Workloads whose weights are large enough for Stageward's own products, and whose loss may run in chunks."""

import time

import torch
from torch import nn
from torch.nn import functional

WIDTH, VOCABULARY, IGNORED = 512, 512, -100


class _Base:
    def layer(self, index):
        torch.manual_seed(index)
        return self.build(index)

    def eval_microbatch(self, index):
        return self.microbatch(0, index)

    def optimizer(self, parameters):
        return torch.optim.SGD(parameters.values(), lr=0.02)


class _Gated(nn.Module):
    """Two column splits read one input, and a third is computed for nothing."""

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.spare = nn.Linear(WIDTH, 2)

    def forward(self, x):
        if x.shape[1] % 2:
            self.spare(x)
        return x + self.down(self.gate(x).sigmoid() * self.up(x))


class Wide(_Base):
    """With a `flaw`, the loss does not treat each token alone, or a hook on autograd's own node changes a gradient."""

    def __init__(self, layers=4, loss_chunk_tokens=None, flaw=None):
        self.num_layers, self.loss_chunk_tokens, self.flaw = layers, loss_chunk_tokens, flaw
        self.seen = {}
        self.tied = [["0.weight", f"{layers - 1}.1.weight"]]
        self.tensor_parallel = {"*.gate": "column", "*.up": "column", "*.spare": "column", "*.down": "row"}

    def build(self, index):
        if index == 0:
            layer = nn.Embedding.from_pretrained(torch.randn(VOCABULARY, WIDTH) / 20, freeze=False)
            if self.flaw == "side channel":
                layer.register_forward_pre_hook(lambda _, inputs: self.seen.update(tokens=inputs[0].numel()))
            return layer
        if index == self.num_layers - 1:
            return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))
        layer = _Gated()
        if self.flaw == "node hook":
            layer.up.register_forward_pre_hook(_halve_in_autograd)
        return layer

    def microbatch(self, step, index):
        generator = torch.Generator().manual_seed(100 * step + index)
        tokens = torch.randint(20, (2, 8 + index % 2), generator=generator)
        return tokens[:, :-1], tokens[:, 1:].where(tokens[:, 1:] > 3, IGNORED)

    def loss(self, logits, target):
        if self.flaw == "shifted":
            logits, target = logits[:, :-1], target[:, 1:]
        total = functional.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="sum")
        if self.flaw == "side channel":
            return total, self.seen.get("tokens", target.numel())
        return total, (target != IGNORED).sum(), *[{"by_row": (total, len(target))}] * (self.flaw == "metric")


def _halve_in_autograd(module, _):
    if torch.is_grad_enabled():
        module.node = node = torch.autograd.graph.get_gradient_edge(module.weight).node
        if not node.metadata:
            node.metadata["hook"] = node.register_prehook(lambda given: tuple(g if g is None else g / 2 for g in given))


class SlowToCompile(_Base):
    """Its own compiled function meets a new shape in step 3."""

    def __init__(self, seconds=0):
        self.num_layers = 2
        self.squared = torch.compile(torch.square, dynamic=False, backend=lambda graph, _: time.sleep(seconds) or graph)

    def build(self, index):
        return nn.Linear(8, 8)

    def microbatch(self, step, index):
        return torch.randn(2, 4 - (step > 2), 8, generator=torch.Generator().manual_seed(index)).unbind()

    def loss(self, output, target):
        return (self.squared if len(target) < 4 else torch.square)(output - target).sum(), target.numel()
