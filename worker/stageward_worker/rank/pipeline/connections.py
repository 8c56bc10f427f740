"""An attempt's channels and groups, opened in one order that all ranks share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import cast

import torch

from stageward.plans import ops
from stageward.streams import CollectiveKind
from stageward.topology import Topology
from stageward_proto import control_pb2 as pb
from stageward_worker.rank.comm.backends.base import Backend
from stageward_worker.rank.comm.channels import AnnouncedChannel, Channel, InlineChannel
from stageward_worker.rank.comm.groups import MonitoredGroup
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.monitoring.progress import Progress
from stageward_worker.rank.parallel.data import Replica
from stageward_worker.rank.parallel.presence import Presence
from stageward_worker.rank.parallel.sparse import SparseRows
from stageward_worker.rank.pipeline import audit
from stageward_worker.rank.pipeline.forecast import Forecast, ForecastChannel, may_repeat_steps
from stageward_worker.rank.pipeline.model import Model
from stageward_worker.rank.pipeline.stage import Batch
from stageward_worker.workloads.contract import layer_of


class Connections:
    """All that one attempt has open to other ranks, and the collectives that come before and after its op list."""

    def __init__(
        self,
        model: Model,
        order: pb.Order,
        backend: Backend,
        hosts: HostGroup,
        progress: Progress,
        before_change: Callable[[int], None],
    ) -> None:
        """`before_change` is called with a layer's index before anything that may change its state."""
        self._model, self._backend, self._progress, self._before_change = model, backend, progress, before_change
        job, program, sharding = model.context.job, order.program, model.sharding
        rank, topology, streams = backend.rank, job.topology, dict(program.collective_streams)
        rank_of_stage = [topology.peer(rank, pipeline) for pipeline in program.rank_of_stage]
        self.channels = open_channels(backend, hosts, rank_of_stage)
        self.training_channels = self.channels
        self.forecast: Forecast | None = None
        if backend.device.type == "cuda" and self.channels and not order.announce_shapes and may_repeat_steps(model):
            self.forecast = forecast = Forecast(backend, hosts, model)
            self.training_channels = {
                way: ForecastChannel(cast(AnnouncedChannel, channel), forecast)
                for way, channel in self.channels.items()
            }
        self._sums = self._open_tied(rank_of_stage, program.layers_per_stage)
        """The groups that sum gradients after the op list, each with the names of its parameters."""
        self.sharing: MonitoredGroup | None = None
        """The tensor group, if it shares out the sending of each message."""
        if topology.tensor_ranks > 1:
            group = model.context.tensor_group
            group.peers, group.backward_stream = (
                open_tensor_group(backend, progress, topology),
                streams[CollectiveKind.TENSOR_BACKWARD],
            )
            self.sharing = group.peers if CollectiveKind.PARTIAL_SEND in streams else None
            self._sums.append((group.peers, sorted(sharding.splits.partial & sharding.trainable.keys())))
        self.replica: Replica | None = None
        if topology.data_ranks > 1:
            peers = MonitoredGroup(backend, progress, "the data group", topology.data_group(rank))
            self.replica = Replica(job.data_parallel.sharding, model.layers, sharding, peers, streams, before_change)

    def batch(
        self, step: int, microbatches: int, *, training: bool, watch: AbstractContextManager[object] | None = None
    ) -> Batch:
        """`microbatches` is how many the op list has."""
        context = self._model.context
        own = context.microbatches(step, training=training)
        batch = Batch(step, training, self._backend.upload, own.start, watch or nullcontext(), self._before_layer)
        batch = replace(batch, padding=microbatches - len(own), without_trace=self._model.replay.without_trace)
        if training:
            batch = replace(batch, audited=audit.is_due(self._model, step), after_layer=self._model.sums.follow)
        if not self.replica:
            return batch
        chunked = context.workload.num_layers - 1 if context.findings.loss_chunk_tokens else None
        return replace(batch, last_backward=partial(self.replica.last_backward, finished_layer=chunked))

    def start_sync(self) -> None:
        if self.replica:
            self.replica.start_sync(self._model.state.committed.step)

    def drain(self) -> None:
        """Leave nothing under way and every parameter current, for an evaluation or a save."""
        self._backend.drain()
        if self.replica:
            self.replica.drain(self._model.state.committed.step)

    def finish_gradients(self) -> tuple[Presence, SparseRows]:
        """Queue the sums that follow the op list: of tied and `partial` gradients, then over the data group."""
        sharding = self._model.sharding
        presence, rows = Presence(self._backend.upload), SparseRows(sharding, self._model.context.findings.sparse)
        for peers, names in self._sums:
            if names:
                self._add_up(peers, {name: sharding.trainable[name] for name in names}, presence)
                rows.add_up(peers, names)
        if self.replica:
            self.replica.finish_gradients(presence)
            rows.add_up(self.replica.peers, sharding.trainable)
        return presence, rows

    def merge_changes(self, names: Iterable[str]) -> None:
        """Make the replicas agree again on these parameters, which their layers may have changed."""
        parameters = self._model.sharding.parameters
        once = {id(parameters[name]): name for name in names if name in parameters}
        if self.replica:
            for name in once.values():
                self.replica.merge_changes(name, parameters[name], self._model.replay.weights_before()[name])

    def _before_layer(self, index: int) -> None:
        self._before_change(index)
        if self.replica:
            self.replica.before_layer(index)

    def _open_tied(self, rank_of_stage: Sequence[int], cut: Iterable[int]) -> list[tuple[MonitoredGroup, list[str]]]:
        """Open a group for each set of ranks that hold copies of the same parameters. Return each with their names."""
        rank_of_layer = [rank for rank, count in zip(rank_of_stage, cut, strict=True) for _ in range(count)]
        holders: dict[str, set[int]] = {}
        for name, first in self._model.context.workload.tied.items():
            holders.setdefault(first, set()).add(rank_of_layer[layer_of(name)])
        shared: dict[tuple[int, ...], list[str]] = {}
        for first, ranks in holders.items():
            if len(ranks) > 1 and first in self._model.sharding.trainable:
                shared.setdefault(tuple(sorted(ranks)), []).append(first)
        return [
            (MonitoredGroup(self._backend, self._progress, "the tied weights", members), names)
            for members, names in sorted(shared.items())
        ]

    def _add_up(self, peers: MonitoredGroup, parameters: Mapping[str, torch.nn.Parameter], presence: Presence) -> None:
        """Sum these parameters' gradients over the group. A rank that has none for a parameter adds zeros."""
        counts = presence.counts({name: parameter.grad is not None for name, parameter in parameters.items()})
        peers.run(CollectiveKind.GRADIENTS, "the sum of shared gradients", peers.communicator.all_reduce, counts)
        presence.summed(list(parameters), counts)
        for parameter in parameters.values():
            own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            parameter.grad = total = own.contiguous()
            peers.run(CollectiveKind.GRADIENTS, "the sum of shared gradients", peers.communicator.all_reduce, total)


def open_tensor_group(backend: Backend, progress: Progress, topology: Topology) -> MonitoredGroup:
    return MonitoredGroup(backend, progress, "the tensor group", topology.tensor_group(backend.rank))


def open_channels(backend: Backend, hosts: HostGroup, rank_of_stage: Sequence[int]) -> dict[ops.ChannelId, Channel]:
    channels: dict[ops.ChannelId, Channel] = {}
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
