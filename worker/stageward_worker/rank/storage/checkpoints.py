"""The checkpoint format: one `torch.distributed.checkpoint` folder, keyed by names that no layout changes.

    model.<name>               a parameter or buffer
    volatile.<name>            a buffer that the layer's `state_dict` leaves out
    volatile.<layer>.#attributes   what else that layer has changed, as a list of `objects.Packed`
    volatile.<layer>.#late#attributes   the outside state that its rank has first seen change in training
    optimizer.<name>/<key>     the optimizer's state for that parameter
    group.<name>               what the optimizer itself has changed in that parameter's group
    kind.<name>/<place>        the classes of the optimizer of each of a rank's parameters, under the first of those
    rest.<name>/<place>        the rest of a rank's optimizer, if it has any, under the first parameter that it updates
    scheduler.<name>/<place>   the state of a rank's scheduler, under the same
    replica.<name>/<data rank> that replica's own buffer, such as its running statistics

A tensor that is divided among ranks is one entry, made of their chunks, so torch's own tools read it whole.

`parts` makes a rank's entries, and `manifests` describes the one file that is Stageward's own.
"""

import errno
import json
import pickle
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from stageward.checkpoint_names import CHECKPOINTS, checkpoint_name, checkpoints_in
from stageward.errors import BadInput
from stageward.spec.checks import Check
from stageward_proto import control_pb2 as pb
from stageward_worker.rank.monitoring.storage_problems import root_cause
from stageward_worker.rank.parallel.sharding import Sharding
from stageward_worker.rank.state.objects import Packed, ParameterState, Unportable
from stageward_worker.rank.state.training_state import (
    ATTRIBUTES,
    LATE,
    Captured,
    Part,
    TrainingState,
    Use,
    Values,
    WeightsMismatch,
)
from stageward_worker.rank.storage.manifests import Damaged, Manifest, checksums
from stageward_worker.rank.storage.output import Output, sync, write_durably
from stageward_worker.rank.storage.parts import places_of
from stageward_worker.rank.storage.pieces import PiecePlanner, join_named_pieces
from stageward_worker.workloads.contract import layer_of

_CHECKSUMS = "checksums.json"
"""Where a rank leaves the checksums of its part, for rank 0 to put into the manifest."""

warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")


def write_part(entries: Values, checkpoint: Path, rank: int) -> None:
    part = checkpoint / f"rank-{rank}"
    # To copy ahead, torch would wait for this thread's GPU. That is GPU 0, on which every rank would get a context.
    writer = dcp.FileSystemWriter(part, per_thread_copy_ahead=0)
    dcp.save(entries, storage_writer=writer, planner=PiecePlanner(), no_dist=True)
    (part / _CHECKSUMS).write_text(json.dumps(checksums(checkpoint, part.glob("*.distcp"))))
    sync(part)


def publish(output: Output, manifest: Manifest, ranks: int, keep: int) -> None:
    """Move the checkpoint whose parts are staged to its place, and remove all but the last `keep`."""
    output.claim()
    name = checkpoint_name(manifest.step)
    folder = output.folder / CHECKPOINTS
    seal(output.staging / name, manifest, ranks)
    folder.mkdir(exist_ok=True)
    if (folder / name).exists():
        output.discard(folder / name)
    output.publish(f"{CHECKPOINTS}/{name}")
    sync(folder)
    sync(output.folder)
    oldest_first = [path for step, path in checkpoints_in(folder).items() if step <= manifest.step]
    for old in oldest_first[:-keep]:
        output.discard(old)


def seal(checkpoint: Path, manifest: Manifest, ranks: int) -> None:
    """Make one checkpoint of the ranks' parts, by writing an index of them all, and then the manifest."""
    parts = [checkpoint / f"rank-{rank}" for rank in range(ranks)]
    files: dict[str, int] = {}
    for part in parts:
        files |= json.loads((part / _CHECKSUMS).read_bytes())
        (part / _CHECKSUMS).unlink()
    metadata_file = checkpoint / ".metadata"
    write_durably(metadata_file, pickle.dumps(_merged_metadata(parts)))
    files |= checksums(checkpoint, [metadata_file])
    manifest.model_copy(update={"files": files}).write(checkpoint)


def _merged_metadata(parts: Iterable[Path]) -> Any:
    """Return torch's index of a checkpoint that has these parts, each of which has an index of its own."""
    merged: Any = None
    for part in parts:
        metadata: Any = dcp.FileSystemReader(part).read_metadata()
        if merged is None:
            merged = replace(metadata, state_dict_metadata={}, storage_data={})
        for key, entry in metadata.state_dict_metadata.items():
            earlier = merged.state_dict_metadata.setdefault(key, entry)
            if isinstance(entry, TensorStorageMetadata):
                earlier.chunks += [chunk for chunk in entry.chunks if chunk not in earlier.chunks]
        for index, location in metadata.storage_data.items():
            merged.storage_data[index] = replace(location, relative_path=f"{part.name}/{location.relative_path}")
    return merged


def restore(state: TrainingState, checkpoint: Path, manifest: Manifest, sections: dict[str, Values]) -> None:
    """Restore `state` from what `read_entries` has returned.

    It has to be at the checkpoint's step or an earlier one.
    """
    weights, volatile = _layer_values(sections, state.sharding)
    optimizer = _optimizer_by_parameter(sections, state.sharding)
    rest = list(sections["rest"].values())
    schedulers = list(sections["scheduler"].values())
    changed = _changed_optimizers(state, sections["kind"])
    if changed:
        name = next(iter(changed))
        before, now = changed[name]
        state.workload.job.refuse(
            Check.RESUME,
            f"resume: {checkpoint} holds the state of {before} for the parameter {name}, and the job's optimizer is "
            f"{now}. Use the same kind of optimizer. A new one would start with no state.",
        )
        optimizer |= {name: ParameterState({}, {}) for name in changed}
        rest = []
        schedulers = []

    if manifest.unfinished_commit:
        commit = bytes.fromhex(manifest.unfinished_commit)
    else:
        commit = pb.Commit(step=manifest.step, skipped=manifest.skipped).SerializeToString()
    captured: Captured = {
        Part.BUFFERS: weights | volatile,
        Part.WEIGHTS: weights,
        Part.ATTRIBUTES: volatile,
        Part.SCHEDULER: {"steps": manifest.step, "of_ranks": schedulers},
        Part.OPTIMIZER: {"by_parameter": optimizer, "rest": _own_rest(state, rest)},
        Part.DATA: manifest.data,
        Part.POSITION: {"commit": commit},
    }
    try:
        state.restore(captured, Use.CHECKPOINT)
    except WeightsMismatch as error:
        raise BadInput(f"resume: {checkpoint} is of another model. Use the same workload. {error}") from None


def _layer_values(sections: dict[str, Values], sharding: Sharding) -> tuple[Values, Values]:
    """Return the sections "model" and "volatile", with this replica's own values, and cut to this rank's slices."""
    weights = sections["model"]
    volatile = sections["volatile"]
    for key, value in sections["replica"].items():
        name, _, data_rank = key.rpartition("/")
        if int(data_rank) != sharding.data_rank:
            continue
        if name in volatile or name.endswith(ATTRIBUTES):
            volatile[name] = value
        else:
            weights[name] = value
    for name in sharding.splits.dimensions.keys() & weights.keys():
        weights[name] = sharding.place_of_slice(name).cut(weights[name])
    return weights, volatile


def _optimizer_by_parameter(sections: dict[str, Values], sharding: Sharding) -> dict[str, ParameterState]:
    """Return the optimizer's state for each parameter that this rank updates, cut to this rank's shard of it."""
    by_parameter = {name: ParameterState({}, sections["group"].get(name, {})) for name in sharding.shards}
    for key, value in sections["optimizer"].items():
        name, _, field = key.rpartition("/")
        place = sharding.place_of_shard(name)
        is_elementwise = isinstance(value, torch.Tensor) and list(value.shape) == place.whole_shape()
        if is_elementwise and not place.is_whole:
            value = place.cut(value)
        by_parameter[name].state[field] = value
    return by_parameter


def _changed_optimizers(state: TrainingState, saved: Values) -> dict[str, tuple[str, str]]:
    """Return the parameters whose optimizer was of another kind, each with the old kind and the new."""
    if not state.optimizer:
        return {}
    saved_kinds: Values = {}
    for kinds_of_rank in saved.values():
        saved_kinds |= kinds_of_rank
    changed = {}
    for name, kinds in state.optimizer.kinds().items():
        if name in saved_kinds and saved_kinds[name] != kinds:
            changed[name] = " around ".join(saved_kinds[name]), " around ".join(kinds)
    return changed


def _own_rest(state: TrainingState, saved: list[Values]) -> list[Packed]:
    """Return this rank's share of the optimizers' other state, from the entries of all ranks that saved any."""
    places = places_of(state.sharding)
    for entry in saved:
        if entry["places"] == places:
            return list(entry["changes"])
    if not state.optimizer:
        return []
    rests = []
    for entry in saved:
        has_same_piece = {name: places.get(name) == place for name, place in entry["places"].items()}
        rests.append((has_same_piece, entry["changes"]))
    try:
        return state.optimizer.adapt(rests)
    except Unportable as what:
        raise BadInput(
            f"resume: the optimizer keeps {what} in a way that cannot be shared out anew among ranks. Resume with the "
            "layout that wrote the checkpoint: the same numbers of ranks, and its plan.json as 'pipeline.plan'."
        ) from None


def read_entries(
    state: TrainingState, checkpoint: Path, num_layers: int, *, is_verified: bool = False
) -> dict[str, Values]:
    """Load, whole, each entry that this rank needs any part of. Return them by section, such as "model".

    A checkpoint that `is_verified` has matched its checksums, so no error can mean that it is damaged.
    """

    def is_wanted(section: str, name: str) -> bool:
        if layer_of(name) >= num_layers:
            raise BadInput(f"resume: {checkpoint} is of a model with more layers. Use the same workload.")
        if section in ("model", "volatile", "replica"):
            return layer_of(name) in state.layers or LATE in name
        if section in ("kind", "rest", "scheduler"):
            return True
        parameter, _, _ = name.partition("/")
        return parameter in state.sharding.shards

    return read_sections(checkpoint, is_wanted, is_verified=is_verified)


def read_sections(checkpoint: Path, is_wanted: Callable[[str, str], bool], *, is_verified: bool) -> dict[str, Values]:
    """Load the entries that `is_wanted` picks by section and name, and return them as `read_entries` does."""
    try:
        metadata: Metadata = dcp.FileSystemReader(checkpoint).read_metadata()
        wanted: Values = {}
        for key, entry in metadata.state_dict_metadata.items():
            section, _, name = key.partition(".")
            if is_wanted(section, name):
                wanted[key] = _tensor_for(key, entry) if isinstance(entry, TensorStorageMetadata) else None
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        dcp.load(wanted, checkpoint_id=checkpoint, planner=planner, no_dist=True)
    except (OSError, EOFError, pickle.UnpicklingError, dcp.CheckpointException) as error:
        cause = root_cause(error)
        if isinstance(cause, OSError) and cause.errno not in (errno.ENOENT, errno.EINVAL):
            raise cause from None  # The storage is at fault, and the checkpoint may well be sound.
        if is_verified or isinstance(cause, MemoryError | ImportError | AttributeError):
            raise RuntimeError(f"The checkpoint {checkpoint} cannot be loaded here: {cause!r}") from cause
        last_line = str(cause).strip().split("\n")[-1]
        raise Damaged(last_line or type(cause).__name__) from None
    sections: dict[str, Values] = defaultdict(dict)
    for key, value in join_named_pieces(wanted).items():
        section, _, name = key.partition(".")
        sections[section][name] = value
    return sections


def _tensor_for(key: str, entry: TensorStorageMetadata) -> torch.Tensor:
    """Allocate a tensor to load an entry into, after checking that its chunks cover it.

    The library would silently leave any part that no chunk covers uninitialised.
    """
    if sum(chunk.sizes.numel() for chunk in entry.chunks) != entry.size.numel():
        raise EOFError(f"it holds only part of {key}")
    return torch.empty(entry.size, dtype=entry.properties.dtype)
