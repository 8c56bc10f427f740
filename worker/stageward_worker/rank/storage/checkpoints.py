"""The checkpoint format: one `torch.distributed.checkpoint` folder, keyed by names that no layout changes.

    model.<name>               a parameter or buffer
    volatile.<name>            a buffer that the layer's `state_dict` leaves out
    volatile.<layer>.#attributes   what else that layer has changed, as a list of `trackers.Packed`
    optimizer.<name>/<key>     the optimizer's state for that parameter
    group.<name>               what the optimizer itself has changed in that parameter's group
    kind.<name>/<place>        the classes of the optimizer of each of a rank's parameters, under the first of those
    rest.<name>/<place>        the rest of a rank's optimizer, if it has any, under the first parameter that it updates
    replica.<name>/<data rank> that replica's own buffer, such as its running statistics

A tensor that is spread over ranks is one entry, made of their chunks, so torch's own tools read it whole.

`parts` makes a rank's entries, and `manifests` describes the one file that is Stageward's own.
"""

import errno
import json
import pickle
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from stageward.errors import BadInput
from stageward.spec.checks import Check
from stageward_proto import control_pb2 as pb
from stageward_worker.rank.monitoring.storage_problems import root_cause
from stageward_worker.rank.state.optimizers import ParameterState, Unportable
from stageward_worker.rank.state.trackers import Packed
from stageward_worker.rank.state.training_state import (
    ATTRIBUTES,
    Captured,
    Part,
    TrainingState,
    Use,
    Values,
    WeightsMismatch,
)
from stageward_worker.rank.storage.manifests import (
    Damaged,
    Manifest,
    checkpoint_name,
    checkpoints_in,
    checksums,
)
from stageward_worker.rank.storage.output import CHECKPOINTS, Output, sync, write_durably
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
    name, folder = checkpoint_name(manifest.step), output.folder / CHECKPOINTS
    seal(output.staging / name, manifest, ranks)
    folder.mkdir(exist_ok=True)
    if (folder / name).exists():
        output.discard(folder / name)
    output.publish(f"{CHECKPOINTS}/{name}")
    sync(folder)
    sync(output.folder)
    for old in [path for step, path in checkpoints_in(folder).items() if step <= manifest.step][:-keep]:
        output.discard(old)


def seal(checkpoint: Path, manifest: Manifest, ranks: int) -> None:
    """Make one checkpoint of the ranks' parts, by writing an index of them all, and then the manifest."""
    whole: Any = None
    sums: dict[str, int] = {}
    for rank in range(ranks):
        sums |= json.loads((checkpoint / f"rank-{rank}" / _CHECKSUMS).read_bytes())
        (checkpoint / f"rank-{rank}" / _CHECKSUMS).unlink()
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
    write_durably(checkpoint / ".metadata", pickle.dumps(whole))
    manifest.model_copy(update={"files": sums | checksums(checkpoint, [checkpoint / ".metadata"])}).write(checkpoint)


def restore(state: TrainingState, checkpoint: Path, manifest: Manifest, sections: dict[str, Values]) -> None:
    """Restore `state` from what `read_entries` has returned.

    It has to be at the checkpoint's step or an earlier one.
    """
    sharding = state.sharding
    weights, volatile = sections["model"], sections["volatile"]
    for key, value in sections["replica"].items():
        name, _, data_rank = key.rpartition("/")
        if int(data_rank) == sharding.data_rank:
            (volatile if name in volatile or name.endswith(ATTRIBUTES) else weights)[name] = value
    for name in sharding.splits.dimensions.keys() & weights.keys():
        weights[name] = sharding.place_of_slice(name).cut(weights[name])

    optimizer = {name: ParameterState({}, sections["group"].get(name, {})) for name in sharding.shards}
    for key, value in sections["optimizer"].items():
        name, _, field = key.rpartition("/")
        place = sharding.place_of_shard(name)
        is_elementwise = isinstance(value, torch.Tensor) and list(value.shape) == place.whole_shape()
        optimizer[name].state[field] = place.cut(value) if is_elementwise and not place.is_whole else value

    rest = list(sections["rest"].values())
    if changed := _other_optimizers(state, sections["kind"]):
        name, (before, now) = next(iter(changed.items()))
        state.workload.job.refuse(
            Check.RESUME,
            f"resume: {checkpoint} holds the state of {before} for the parameter {name}, and the job's optimizer is "
            f"{now}. Use the same kind of optimizer. A new one would start with no state.",
        )
        optimizer |= {name: ParameterState({}, {}) for name in changed}
        rest = []

    commit = pb.Commit(step=manifest.step, skipped=manifest.skipped)
    captured: Captured = {
        Part.BUFFERS: weights | volatile,
        Part.WEIGHTS: weights,
        Part.ATTRIBUTES: volatile,
        Part.SCHEDULER: {"steps": manifest.step},
        Part.OPTIMIZER: {"by_parameter": optimizer, "rest": _own_rest(state, rest)},
        Part.DATA: manifest.data,
        Part.POSITION: {"commit": bytes.fromhex(manifest.unfinished_commit) or commit.SerializeToString()},
    }
    try:
        state.restore(captured, Use.CHECKPOINT)
    except WeightsMismatch as error:
        raise BadInput(f"resume: {checkpoint} is of another model. Use the same workload. {error}") from None


def _other_optimizers(state: TrainingState, saved: Values) -> dict[str, tuple[str, str]]:
    """Return the parameters whose optimizer was of another kind, each with the old kind and the new."""
    before = {name: kinds for of_rank in saved.values() for name, kinds in of_rank.items()}
    now = state.optimizer.kinds() if state.optimizer else {}
    changed = [name for name in now if before.get(name, now[name]) != now[name]]
    return {name: (" around ".join(before[name]), " around ".join(now[name])) for name in changed}


def _own_rest(state: TrainingState, saved: list[Values]) -> list[Packed]:
    """Return this rank's share of the optimizers' other state, from the entries of all ranks that saved any."""
    places = places_of(state.sharding)
    if same := [entry["changes"] for entry in saved if entry["places"] == places]:
        return list(same[0])
    rests = [
        ({name: places.get(name) == at for name, at in entry["places"].items()}, entry["changes"]) for entry in saved
    ]
    try:
        return state.optimizer.adapt(rests) if state.optimizer else []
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
            return layer_of(name) in state.layers
        return section in ("kind", "rest") or name.partition("/")[0] in state.sharding.shards

    return read_sections(checkpoint, is_wanted, is_verified=is_verified)


def read_sections(checkpoint: Path, is_wanted: Callable[[str, str], bool], *, is_verified: bool) -> dict[str, Values]:
    """The same for the entries that `is_wanted` picks, by their section and their name."""
    try:
        metadata: Metadata = dcp.FileSystemReader(checkpoint).read_metadata()
        wanted: Values = {
            key: _room_for(key, entry) if isinstance(entry, TensorStorageMetadata) else None
            for key, entry in metadata.state_dict_metadata.items()
            if is_wanted(*key.partition(".")[::2])
        }
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        dcp.load(wanted, checkpoint_id=checkpoint, planner=planner, no_dist=True)
    except (OSError, EOFError, pickle.UnpicklingError, dcp.CheckpointException) as error:
        cause = root_cause(error)
        if isinstance(cause, OSError) and cause.errno not in (errno.ENOENT, errno.EINVAL):
            raise cause from None  # The storage is at fault, and the checkpoint may well be sound.
        if is_verified or isinstance(cause, MemoryError | ImportError | AttributeError):
            raise RuntimeError(f"The checkpoint {checkpoint} cannot be loaded here: {cause!r}") from cause
        raise Damaged(str(cause).strip().rpartition("\n")[2] or type(cause).__name__) from None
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
