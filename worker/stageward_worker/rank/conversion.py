"""Makes a checkpoint from the snapshots of a job that has since changed its numbers of ranks.

A snapshot fits only the rank that took it, whereas a checkpoint fits any. So the new ranks share the old ones out, and
play each in turn: they build its model, restore its snapshot, and write its part.
"""

import gc
import shutil
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from stageward_proto import control_pb2 as pb
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.parallel.data_access import data_of
from stageward_worker.rank.parallel.tensor import TensorGroup
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.model import Model
from stageward_worker.rank.resuming import RankState, open_output
from stageward_worker.rank.storage import checkpoints
from stageward_worker.rank.storage.manifests import Manifest, checkpoint_name
from stageward_worker.rank.storage.output import CHECKPOINTS, MANIFEST, Output
from stageward_worker.rank.storage.results import ResultFiles
from stageward_worker.rank.storage.retries import keep_writing, write_together


def convert(kept: RankState, old: RankContext, order: pb.Order, hosts: HostGroup, on_rank: Callable[[], None]) -> None:
    """`old` has the job at the size that it had. `on_rank` is called before each old rank's turn.

    If the disk stays full, this gives up, and the job goes on from its last checkpoint.
    """
    job, topology, name = old.job, old.job.topology, checkpoint_name(order.snapshot.step)
    output = open_output(kept, job, order.attempt)
    if hosts.gather_json("opening the output", (output.folder / CHECKPOINTS / name / MANIFEST).exists())[0]:
        return
    groups = [topology.data_group(rank) for rank in range(job.world_size) if topology.data(rank) == 0]
    manifests: list[Manifest] = []

    def write_parts() -> None:
        for group in groups[hosts.rank :: hosts.size]:
            shards: list[tuple[str, range, torch.Tensor]] = []
            for rank in reversed(group):
                on_rank()
                manifests.append(_write_part(kept, old, order, rank, shards, output))
                gc.collect()

    def begin() -> None:
        output.claim()
        shutil.rmtree(output.staging / name, ignore_errors=True)

    def publish() -> None:
        checkpoints.publish(output, manifests[-1], job.world_size, job.checkpoint.keep)

    def write() -> None:
        write_together(hosts, "opening the output", begin if hosts.rank == 0 else lambda: None)
        write_together(hosts, "converting the snapshots", write_parts)
        write_together(hosts, "finishing a checkpoint", publish if hosts.rank == 0 else lambda: None)

    deadline = time.monotonic() + job.timeouts.checkpoint_s
    keep_writing(hosts, kept.troubles, "The checkpoint for the new size", write, lambda: time.monotonic() > deadline)


def _write_part(
    kept: RankState,
    old: RankContext,
    order: pb.Order,
    rank: int,
    shards: list[tuple[str, range, torch.Tensor]],
    output: Output,
) -> Manifest:
    """Write one old rank's part. The first replica comes last, and takes the `shards` that the others have updated.

    It is the one that saves the weights, and a snapshot is taken before the replicas have synced them.
    """
    topology = old.job.topology
    context = replace(old, rank=rank, tensor_group=TensorGroup(topology.tensor(rank), topology.tensor_ranks))
    model = Model.of_program(context, order.program)
    if unwritten := kept.snapshots.restore(model.state, order.snapshot, rank, order.snapshot_sources[rank]):
        results = ResultFiles(output, kept.troubles, tensorboard=old.job.tensorboard)
        results.take_up(unwritten)
        results.write(durably=True)
    sharding = model.sharding
    if sharding.data_rank == 0:
        for name, elements, values in shards:
            data_of(sharding.trainable[name]).view(-1)[elements.start : elements.stop] = values
    elif sharding.divides_updates:
        shards += [(name, own, data_of(p).flatten().to("cpu", copy=True)) for name, (p, own) in sharding.shards.items()]
    entries, manifest = checkpoints.entries_of(model.state)
    checkpoints.write_part(entries, output.staging / checkpoint_name(order.snapshot.step), rank)
    return manifest.model_copy(update={"unfinished_commit": model.state.committed.SerializeToString().hex()})
