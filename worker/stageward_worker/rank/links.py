"""Opens an attempt's channels and groups, in one order that all ranks share."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch

from stageward import ops
from stageward.plan import DEFAULT_STREAM
from stageward_worker.rank.backends.base import Backend
from stageward_worker.rank.channels import AnnouncedChannel, Channel, InlineChannel
from stageward_worker.rank.model import Model
from stageward_worker.rank.workloads.contract import layer_of


def open_channels(backend: Backend, rank_of_stage: Sequence[int]) -> dict[ops.Channel, Channel]:
    hosts = backend.hosts
    channels: dict[ops.Channel, Channel] = {}
    directions = [way for pair in pairwise(range(len(rank_of_stage))) for way in (pair, (pair[1], pair[0]))]
    for number, (source, target) in enumerate(directions):
        sender, receiver = rank_of_stage[source], rank_of_stage[target]
        if sender != receiver and hosts.rank in (sender, receiver):
            name = f"the link from stage {source} (rank {sender}) to stage {target} (rank {receiver})"
            wire = backend.wire(name, sender, receiver)
            if backend.device.type == "cpu":
                channels[source, target] = InlineChannel(wire)
            else:
                channels[source, target] = AnnouncedChannel(wire, hosts, sender + receiver - hosts.rank, number)
    return channels


class TiedGradients:
    """Sums the gradients of each parameter that has copies on several ranks."""

    def __init__(self, model: Model, backend: Backend, rank_of_layer: Sequence[int]) -> None:
        self._backend = backend
        holders: dict[str, set[int]] = {}
        for name, first in model.setting.workload.tied.items():
            holders.setdefault(first, set()).add(rank_of_layer[layer_of(name)])
        shared: dict[tuple[int, ...], list[torch.nn.Parameter]] = {}
        for first, ranks in holders.items():
            if len(ranks) > 1 and first in model.trainable:
                shared.setdefault(tuple(sorted(ranks)), []).append(model.trainable[first])
        self._sums = []
        for members, parameters in sorted(shared.items()):
            name = f"the tied weights of ranks {', '.join(map(str, members))}"
            self._sums.append((name, members, backend.group(name, members), parameters))

    def add_up(self) -> None:
        for name, members, group, parameters in self._sums:
            # A parameter that no copy has a gradient for must end with none, or the optimizer would decay it.
            present = torch.tensor(
                [p.grad is not None for p in parameters], dtype=torch.int32, device=self._backend.device
            )
            sums = [(torch.zeros_like(p) if p.grad is None else p.grad.to_dense()).contiguous() for p in parameters]
            size = sum(tensor.nbytes for tensor in sums)
            with self._backend.hosts.progress.meet(name, "summing tied gradients", members, size):
                for tensor in (present, *sums):
                    self._backend.launch(DEFAULT_STREAM, partial(group.all_reduce, tensor))
                self._backend.drain()
            for parameter, total, copies in zip(parameters, sums, present.tolist(), strict=True):
                parameter.grad = total if copies else None
