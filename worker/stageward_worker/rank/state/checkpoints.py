"""The checkpoint format: one `torch.distributed.checkpoint` folder, keyed by names that no layout changes.

    model.<name>               a parameter or buffer
    volatile.<name>            a buffer that the layer's `state_dict` leaves out
    optimizer.<name>/<key>     the optimizer's state for that parameter
    group.<name>               what the optimizer itself has changed in that parameter's group
    replica.<name>/<data rank> that replica's own buffer, such as its running statistics

A tensor that is spread over ranks is one entry, made of their chunks, so torch's own tools read it whole.

`stageward.json` holds the version and the step. The step is also the scheduler's state, the random state and
the place in the data.
"""

import copy
import json
import os
import pickle
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from stageward.errors import BadInput
from stageward_proto import control_pb2 as pb
from stageward_worker.rank.parallel.sharding import Place, Sharding
from stageward_worker.rank.state.output import CHECKPOINTS
from stageward_worker.rank.state.pieces import Piece, PiecePlanner, join_named_pieces
from stageward_worker.rank.state.training_state import (
    Captured,
    ParameterState,
    Part,
    TrainingState,
    Use,
    Values,
    WeightsMismatch,
)
from stageward_worker.workloads.contract import layer_of

VERSION = 1
MANIFEST = "stageward.json"

warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def whole_checkpoints(output: Path) -> list[Path]:
    """Return the output folder's complete checkpoints, oldest first."""
    return sorted((path.parent for path in output.glob(f"{CHECKPOINTS}/step-*/{MANIFEST}")), key=step_of)


def find_checkpoint(resume: Path) -> Path:
    if (resume / MANIFEST).exists():
        return resume
    if found := whole_checkpoints(resume):
        return found[-1]
    raise BadInput(f"resume: there is no whole checkpoint in {resume}. Name a job's output folder, or one checkpoint.")


def step_of(checkpoint: Path) -> int:
    try:
        manifest = json.loads((checkpoint / MANIFEST).read_bytes())
        version, step = manifest["version"], int(manifest["step"])
    except (ValueError, KeyError, TypeError):
        raise BadInput(f"resume: {checkpoint / MANIFEST} is damaged. Name an earlier checkpoint.") from None
    if version != VERSION:
        raise BadInput(f"resume: {checkpoint} has format version {version}. It needs a newer Stageward.")
    return step


def entries_of(state: TrainingState) -> Values:
    """Return this rank's entries as copies on the CPU, so that training can go on while they are written."""
    captured, sharding = state.capture(Use.CHECKPOINT), state.sharding
    weights = captured.pop(Part.WEIGHTS)
    volatile = {name: b for name, b in captured.pop(Part.BUFFERS).items() if name not in weights and b is not None}
    entries = dict(_layer_entries("model", weights, sharding))
    entries.update(_layer_entries("volatile", volatile, sharding))
    entries.update(_optimizer_entries(captured.pop(Part.OPTIMIZER), sharding))
    assert captured.keys() == {Part.SCHEDULER, Part.POSITION}, "The manifest's step stands for these two alone."
    return entries


def _layer_entries(section: str, values: Values, sharding: Sharding) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        is_split = name in sharding.splits.dimensions
        if not is_split and sharding.tensor_rank > 0:
            continue
        if sharding.data_rank == 0:
            yield f"{section}.{name}", _entry(value, sharding.place_of_slice(name) if is_split else None)
        elif name not in sharding.parameters:
            yield f"replica.{name}/{sharding.data_rank}", _entry(value)


def _optimizer_entries(by_name: dict[str, ParameterState], sharding: Sharding) -> Iterator[tuple[str, Any]]:
    for name, known in by_name.items():
        if not sharding.speaks_for(name):
            continue
        for key, value in known.state.items():
            is_elementwise = isinstance(value, torch.Tensor) and value.shape == sharding.shards[name].parameter.shape
            yield f"optimizer.{name}/{key}", _entry(value, sharding.place_of_shard(name) if is_elementwise else None)
        if known.group:
            yield f"group.{name}", _entry(known.group)


def _entry(value: Any, place: Place | None = None) -> Any:
    if not isinstance(value, torch.Tensor):
        return copy.deepcopy(value)
    tensor = value.detach().to_dense().to("cpu", copy=True)
    return Piece(tensor, place) if place and not place.is_whole else tensor


def write_part(entries: Values, checkpoint: Path, rank: int) -> None:
    dcp.save(entries, checkpoint_id=checkpoint / f"rank-{rank}", planner=PiecePlanner(), no_dist=True)


def seal(checkpoint: Path, step: int, ranks: int) -> None:
    """Make one checkpoint of the ranks' parts, by writing an index of them all, and then the manifest."""
    whole: Any = None
    for rank in range(ranks):
        part: Any = dcp.FileSystemReader(checkpoint / f"rank-{rank}").read_metadata()
        files = {
            index: replace(place, relative_path=f"rank-{rank}/{place.relative_path}")
            for index, place in part.storage_data.items()
        }
        whole = whole or replace(part, state_dict_metadata={}, storage_data={})
        for key, entry in part.state_dict_metadata.items():
            earlier = whole.state_dict_metadata.setdefault(key, entry)
            if isinstance(entry, TensorStorageMetadata):
                earlier.chunks += [chunk for chunk in entry.chunks if chunk not in earlier.chunks]
        whole.storage_data.update(files)
    _write_durably(checkpoint / ".metadata", pickle.dumps(whole))
    _write_durably(checkpoint / MANIFEST, json.dumps({"version": VERSION, "step": step}).encode())


def _write_durably(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def load_checkpoint(state: TrainingState, checkpoint: Path, num_layers: int) -> None:
    """Restore `state`, which has to be at the checkpoint's step or an earlier one."""
    step, sharding = step_of(checkpoint), state.sharding
    sections = _read(state, checkpoint, num_layers)
    weights, volatile = sections["model"], sections["volatile"]
    for key, value in sections["replica"].items():
        name, _, data_rank = key.rpartition("/")
        if int(data_rank) == sharding.data_rank:
            (volatile if name in volatile else weights)[name] = value
    for name in sharding.splits.dimensions.keys() & weights.keys():
        weights[name] = sharding.place_of_slice(name).cut(weights[name])

    optimizer = {name: ParameterState({}, sections["group"].get(name, {})) for name in sharding.shards}
    for key, value in sections["optimizer"].items():
        name, _, field = key.rpartition("/")
        place = sharding.place_of_shard(name)
        is_elementwise = isinstance(value, torch.Tensor) and list(value.shape) == place.whole_shape()
        optimizer[name].state[field] = place.cut(value) if is_elementwise and not place.is_whole else value

    captured: Captured = {
        Part.BUFFERS: weights | volatile,
        Part.WEIGHTS: weights,
        Part.SCHEDULER: {"steps": step},
        Part.OPTIMIZER: optimizer,
        Part.POSITION: {"commit": pb.Commit(step=step).SerializeToString()},
    }
    try:
        state.restore(captured, Use.CHECKPOINT)
    except WeightsMismatch as error:
        raise BadInput(f"resume: {checkpoint} is of another model. Use the same workload. {error}") from None


def _read(state: TrainingState, checkpoint: Path, num_layers: int) -> dict[str, Values]:
    """Load, whole, each entry that this rank needs any part of. Return them by section, such as "model"."""
    try:
        metadata: Metadata = dcp.FileSystemReader(checkpoint).read_metadata()
        wanted: Values = {}
        for key, entry in metadata.state_dict_metadata.items():
            section, _, name = key.partition(".")
            if layer_of(name) >= num_layers:
                raise BadInput(f"resume: {checkpoint} is of a model with more layers. Use the same workload.")
            is_of_layer = section in ("model", "volatile", "replica")
            if layer_of(name) in state.layers if is_of_layer else name.partition("/")[0] in state.sharding.shards:
                wanted[key] = _room_for(key, entry) if isinstance(entry, TensorStorageMetadata) else None
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        dcp.load(wanted, checkpoint_id=checkpoint, planner=planner, no_dist=True)
    except (OSError, EOFError, pickle.UnpicklingError, dcp.CheckpointException) as error:
        cause = str(error).strip().splitlines()[-1]
        raise BadInput(f"resume: cannot read {checkpoint} ({cause}). Name an earlier checkpoint.") from None
    sections: dict[str, Values] = defaultdict(dict)
    for key, value in join_named_pieces(wanted).items():
        section, _, name = key.partition(".")
        sections[section][name] = value
    return sections


def _room_for(key: str, entry: TensorStorageMetadata) -> torch.Tensor:
    """Allocate a tensor to load an entry into, after checking that its chunks cover it.

    The library would silently leave any part that no chunk covers uninitialised.
    """
    if sum(chunk.sizes.numel() for chunk in entry.chunks) != entry.size.numel():
        raise EOFError(f"it holds only part of {key}")
    return torch.empty(entry.size, dtype=entry.properties.dtype)
