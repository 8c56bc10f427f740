"""A workload with Muon and AdamW, and a plain loop for it that shares no code with Stageward."""

import torch
from torch import nn
from torch.optim import AdamW, Muon
from torch.optim.lr_scheduler import ExponentialLR

WIDTH = 8


class MuonWithAdamW:
    """The first two layers have only matrices, and the last two have none."""

    def __init__(self, form="natural"):
        self.num_layers = 5
        self.form = form

    def layer(self, index):
        torch.manual_seed(index)
        if index > 2:
            return nn.LayerNorm(WIDTH).double()
        return nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=index == 2), nn.Tanh()).double()

    def microbatch(self, step, index):
        x = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(100 * step + index), dtype=torch.float64)
        return x, x.flip(1)

    def loss(self, output, target):
        return (output - target).square().sum(), target.numel()

    def optimizer(self, parameters):
        matrices = [parameter for parameter in parameters.values() if parameter.ndim == 2]
        rest = [parameter for parameter in parameters.values() if parameter.ndim != 2]
        if self.form == "natural":
            return [Muon(matrices, lr=0.02), AdamW(rest, lr=0.01)]
        optimizers = Muon(matrices, lr=0.02) if matrices else None, AdamW(rest, lr=0.01) if rest else None
        return optimizers if self.form == "with None" else [optimizer for optimizer in optimizers if optimizer]

    def scheduler(self, optimizer):
        return ExponentialLR(optimizer, 0.9 if isinstance(optimizer, Muon) else 0.8)


def train_plainly(steps=5, microbatches=4):
    source = MuonWithAdamW()
    chain = nn.Sequential(*map(source.layer, range(source.num_layers)))
    optimizers = source.optimizer(dict(chain.named_parameters()))
    schedulers = [source.scheduler(optimizer) for optimizer in optimizers]
    for step in range(1, steps + 1):
        batches = [source.microbatch(step, index) for index in range(microbatches)]
        sums, counts = zip(*(source.loss(chain(inputs), target) for inputs, target in batches), strict=True)
        (sum(sums) / sum(counts)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for scheduler in schedulers:
            scheduler.step()
    return dict(chain.state_dict())
