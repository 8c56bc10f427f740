"""Workloads that have `dataset()` in place of `microbatch`."""

import os
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence


class Rows:
    """Rows of unequal length, with noise. Each process that reads one leaves its id in `folder`."""

    def __init__(self, count, noise, folder):
        self.count, self.noise, self.folder = count, noise, folder

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.folder:
            Path(self.folder, f"reader-{os.getpid()}").touch()
        row = torch.randn(1 + index % 3, 4, generator=torch.Generator().manual_seed(index))
        return index, row + self.noise * torch.randn(4)


class Sequences:
    num_layers = 4

    def __init__(self, count=37, batch_size=3, noise=0.0, shuffle=True, num_workers=1, folder=""):
        self.batch_size, self.shuffle, self.num_workers = batch_size, shuffle, num_workers
        self.rows = Rows(count, noise, folder)

    def dataset(self):
        return self.rows

    def eval_dataset(self):
        return Rows(5, 0, "")

    def collate(self, examples):
        numbers, rows = zip(*examples, strict=True)
        return pad_sequence(rows, True), (torch.tensor(numbers), pad_sequence(rows, True, torch.inf))

    def layer(self, index):
        torch.manual_seed(index)
        return nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def loss(self, output, target):
        numbers, rows = target
        errors = (output - rows.flip(2)).where(rows.isfinite(), 0)
        return errors.square().sum(), rows.isfinite().sum(), {"example": (numbers.sum(), len(numbers))}

    def optimizer(self, parameters):
        return torch.optim.SGD(parameters.values(), lr=0.1, momentum=0.9)


class Streamed(Sequences):
    def dataset(self):
        return torch.utils.data.DataLoader(self.rows)


class Counting(Sequences):
    def collate(self, examples):
        self.calls = getattr(self, "calls", 0) + 1
        inputs, target = super().collate(examples)
        return inputs + self.calls, target
