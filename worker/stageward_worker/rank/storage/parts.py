"""One rank's part of a checkpoint, made of its live tensors. It can be written at once, or kept in a snapshot."""

import copy
import zlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from stageward.spec.checks import Check
from stageward_proto import control_pb2 as pb
from stageward_worker.private_torch import tree_leaves
from stageward_worker.rank.parallel.sharding import Place, Sharding
from stageward_worker.rank.state.copies import Copy, copies_in
from stageward_worker.rank.state.objects import ParameterState
from stageward_worker.rank.state.training_state import Captured, Part, TrainingState, Use, Values
from stageward_worker.rank.storage.manifests import VERSION, Manifest
from stageward_worker.rank.storage.pieces import Piece
from stageward_worker.rank.storage.settings import Settings, workload_for_export


class _Entry(NamedTuple):
    """A value, and where it lies in the whole if it is a piece of a tensor."""

    value: Any
    place: Place | None = None

    def on_host(self) -> Any:
        """Return a copy in the CPU's memory, in the form in which it is written."""
        value, place = self
        if not isinstance(value, torch.Tensor):
            tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
            copies_by_id = {id(tensor): tensor.detach().to("cpu", copy=True) for tensor in tensors}
            return copy.deepcopy(value, memo=copies_by_id)
        tensor = value.detach().to_dense()
        if not place or place.is_whole:
            return tensor.to("cpu", copy=True)
        if tensor.numel() > place.stop - place.start:  # The rest is for other replicas to save.
            tensor = tensor.reshape(-1)[place.start : place.stop]
        return Piece(tensor.to("cpu", copy=True), place)


@dataclass(frozen=True)
class CheckpointPart:
    """What one rank contributes to a checkpoint. Writing it needs neither a model nor a GPU.

    It refers to the live tensors, so it is good only until training goes on.
    """

    entries: dict[str, _Entry]
    manifest: Manifest
    """It lacks the files' checksums, which are added when the checkpoint is sealed."""
    copies: dict[str, Copy]
    """What has to equal that of other ranks, if no audit has shown that yet."""

    def on_host(self) -> Values:
        return {key: entry.on_host() for key, entry in self.entries.items()}


def part_after_step(state: TrainingState, settings: Settings) -> CheckpointPart:
    """Return the part for a step that has been audited and evaluated, and whose weights the replicas have synced."""
    entries = dict(_entries(state, state.capture(Use.CHECKPOINT), shards={}))
    return CheckpointPart(entries, _manifest(state, settings), copies={})


def part_after_update(state: TrainingState, settings: Settings, captured: Captured) -> CheckpointPart | None:
    """Return the part for a step of which only the update is done. `captured` is for a snapshot or for a checkpoint.

    Under `sharding`, each replica then has only its own share of the new weights. Those shares cannot be saved if a
    layer's `state_dict` has something else in a parameter's place, and None is returned.
    """
    weights = captured[Part.WEIGHTS]
    sharding = state.sharding
    shards = _shards_among(weights, sharding)
    if sharding.divides_updates and set(shards.values()) != sharding.trainable.keys():
        return None
    commit = pb.Commit()
    commit.CopyFrom(state.committed)
    commit.stop = False  # This and the attempt mean nothing to another job.
    commit.attempt = 0
    manifest = _manifest(state, settings).model_copy(update={"unfinished_commit": commit.SerializeToString().hex()})
    copies = {} if Check.COPIES in state.workload.job.waive else copies_in(state)
    saved_copies = {subject: duplicate for subject, duplicate in copies.items() if duplicate.name in weights}
    return CheckpointPart(dict(_entries(state, captured, shards)), manifest, saved_copies)


def places_of(sharding: Sharding) -> dict[str, tuple[Any, ...]]:
    """Return the `Place` of each parameter that this rank updates, as the plain tuple that a checkpoint stores."""
    return {name: tuple(sharding.place_of_shard(name)) for name in sharding.shards}


def _manifest(state: TrainingState, settings: Settings) -> Manifest:
    return Manifest(
        version=VERSION,
        step=state.committed.step,
        data=state.read(Part.DATA, Use.CHECKPOINT),
        skipped=state.committed.skipped,
        workload=workload_for_export(state.workload.job),
        settings=settings,
    )


def _shards_among(weights: Values, sharding: Sharding) -> dict[str, str]:
    """Return the weights whose update the replicas divide, each with its name among the trainable parameters."""

    def memory_of(tensor: torch.Tensor) -> Hashable:
        return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()

    if not sharding.divides_updates:
        return {}
    trainable = {memory_of(parameter): name for name, parameter in sharding.trainable.items()}
    shards = {}
    for key, value in weights.items():
        is_dense = torch.is_tensor(value) and value.layout == torch.strided
        if is_dense and memory_of(value) in trainable:
            shards[key] = trainable[memory_of(value)]
    return shards


def _entries(state: TrainingState, captured: Captured, shards: dict[str, str]) -> Iterator[tuple[str, _Entry]]:
    """Yield this rank's entries by key. Of the weights in `shards`, each replica saves the share that it updates."""
    sharding = state.sharding
    weights = captured[Part.WEIGHTS]
    for key, name in shards.items():
        if name in sharding.shards and (sharding.tensor_rank == 0 or name in sharding.splits.dimensions):
            yield f"model.{key}", _Entry(weights[key], sharding.place_of_shard(name))
    unsharded = {key: value for key, value in weights.items() if key not in shards}
    yield from _layer_entries("model", unsharded, sharding)
    buffers = captured[Part.BUFFERS]
    volatile = {name: buffer for name, buffer in buffers.items() if name not in weights and buffer is not None}
    yield from _layer_entries("volatile", volatile | captured[Part.ATTRIBUTES], sharding)
    if state.optimizer:
        optimizer = state.read(Part.OPTIMIZER, Use.CHECKPOINT)
        yield from _entries_by_parameter(optimizer["by_parameter"], sharding)
        yield from _entries_by_rank(state, optimizer["rest"])


def _layer_entries(section: str, values: Values, sharding: Sharding) -> Iterator[tuple[str, _Entry]]:
    for name, value in values.items():
        is_split = name in sharding.splits.dimensions
        if not is_split and sharding.tensor_rank > 0:
            continue
        if sharding.data_rank == 0:
            place = sharding.place_of_slice(name) if is_split else None
            yield f"{section}.{name}", _Entry(value, place)
        elif name not in sharding.parameters:
            yield f"replica.{name}/{sharding.data_rank}", _Entry(value)


def _entries_by_parameter(by_name: dict[str, ParameterState], sharding: Sharding) -> Iterator[tuple[str, _Entry]]:
    for name, (state, group) in by_name.items():
        if not sharding.speaks_for(name):
            continue
        for key, value in state.items():
            is_elementwise = isinstance(value, torch.Tensor) and value.shape == sharding.shards[name].parameter.shape
            place = sharding.place_of_shard(name) if is_elementwise else None
            yield f"optimizer.{name}/{key}", _Entry(value, place)
        if group:
            yield f"group.{name}", _Entry(group)


def _entries_by_rank(state: TrainingState, rest: list[Any]) -> Iterator[tuple[str, _Entry]]:
    assert state.optimizer
    sharding = state.sharding
    if sharding.data_rank > 0 and not sharding.divides_updates:
        return  # The first replica's optimizer is the same.
    places = places_of(sharding)
    first_parameter = next(iter(places))
    places_checksum = zlib.crc32(repr(places).encode())
    key = f"{first_parameter}/{places_checksum:08x}"
    yield f"kind.{key}", _Entry(state.optimizer.kinds())
    if rest:
        yield f"rest.{key}", _Entry({"places": places, "changes": rest})
    for scheduler in state.read(Part.SCHEDULER, Use.CHECKPOINT).get("of_ranks", ()):
        yield f"scheduler.{key}", _Entry(scheduler)
