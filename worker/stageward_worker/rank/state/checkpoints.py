"""The checkpoint format: one `torch.distributed.checkpoint` folder, keyed by names that no layout changes.

    model.<name>               a parameter or buffer
    volatile.<name>            a buffer that the layer's `state_dict` leaves out
    optimizer.<name>/<key>     the optimizer's state for that parameter
    group.<name>               what the optimizer itself has changed in that parameter's group
    replica.<name>/<data rank> that replica's own buffer, such as its running statistics

A tensor that is spread over ranks is stored as its pieces, with `#` and a `pieces.Place` after the key.

`stageward.json` holds the version and the step. The step is the learning-rate schedule's state too: a fresh
scheduler is stepped that often, since its own state is tied to one rank's parameter groups.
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
from stageward_worker.rank.pipeline.model import Model
from stageward_worker.rank.state.output import CHECKPOINTS
from stageward_worker.rank.state.pieces import Place, assemble
from stageward_worker.workloads.contract import layer_of

VERSION = 1
MANIFEST = "stageward.json"

warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def whole_checkpoints(output: Path) -> list[Path]:
    """Oldest first."""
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


def stage_state(model: Model) -> dict[str, Any]:
    """A copy of this rank's part, on the CPU, which training can go on beside."""
    data, tensor = (
        axis(model.context.rank) for axis in (model.context.job.topology.data, model.context.job.topology.tensor)
    )
    state: dict[str, Any] = {}
    for section, values in (("model", model.weights()), ("volatile", model.volatile_buffers())):
        for name, value in values.items():
            if name in model.splits.dimensions:
                state |= {f"{section}.{name}{model.place(name, value).suffix()}": value} if data == 0 else {}
            elif tensor == 0 and data == 0:
                state[f"{section}.{name}"] = value
            elif tensor == 0 and name not in model.parameters:
                state[f"replica.{name}/{data}"] = value
    return {key: _detached_copy(value) for key, value in (state | dict(_optimizer_state(model))).items()}


def _optimizer_state(model: Model) -> Iterator[tuple[str, Any]]:
    if not (optimizer := model.optimizer):
        return
    for group, initial in zip(optimizer.param_groups, model.initial_groups, strict=True):
        changed = {key: value for key, value in group.items() if key != "params" and _differs(value, initial, key)}
        if model.scheduler:
            changed.pop("lr", None)
        for shard in group["params"]:
            if model.speaks_for(name := model.name_of[id(shard)]):
                for key, value in optimizer.state.get(shard, {}).items():
                    is_piece = isinstance(value, torch.Tensor) and value.shape == shard.shape
                    yield f"optimizer.{name}/{key}{_shard_place(model, name).suffix() if is_piece else ''}", value
                if changed:
                    yield f"group.{name}", changed


def _shard_place(model: Model, name: str) -> Place:
    return model.place(name, model.trainable[name], model.shards[name].elements)


def _differs(value: Any, initial: dict[str, Any], key: str) -> bool:
    return key not in initial or isinstance(value, torch.Tensor) or bool(value != initial[key])


def _detached_copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to_dense().to("cpu", copy=True)
    return copy.deepcopy(value)


def write_part(state: dict[str, Any], checkpoint: Path, rank: int) -> None:
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    dcp.save(state, checkpoint_id=checkpoint / f"rank-{rank}", planner=planner, no_dist=True)


def seal(checkpoint: Path, step: int, ranks: int) -> None:
    """Make one checkpoint of the ranks' parts."""
    whole: Any = None
    for rank in range(ranks):
        part: Any = dcp.FileSystemReader(checkpoint / f"rank-{rank}").read_metadata()
        files = {
            index: replace(place, relative_path=f"rank-{rank}/{place.relative_path}")
            for index, place in part.storage_data.items()
        }
        whole = whole or replace(part, state_dict_metadata={}, storage_data={})
        whole.state_dict_metadata.update(part.state_dict_metadata)
        whole.storage_data.update(files)
    _write_durably(checkpoint / ".metadata", pickle.dumps(whole))
    _write_durably(checkpoint / MANIFEST, json.dumps({"version": VERSION, "step": step}).encode())


def _write_durably(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def load_checkpoint(model: Model, checkpoint: Path) -> None:
    """Into a model that is at the same step or an earlier one."""
    step = step_of(checkpoint)
    sections = _read(model, checkpoint)
    weights, volatile = sections["model"], sections["volatile"]
    for key, value in sections["replica"].items():
        name, _, data = key.rpartition("/")
        if int(data) == model.context.job.topology.data(model.context.rank):
            (volatile if name in volatile else weights)[name] = value
    try:
        for name in model.splits.dimensions.keys() & weights.keys():
            weights[name] = model.place(name, model.parameters[name]).cut(weights[name])
        model.load_weights(weights, volatile)
    except RuntimeError as error:
        raise BadInput(f"resume: {checkpoint} is of another model. Use the same workload. {error}") from None
    if optimizer := model.optimizer:
        for _ in range(step - model.committed.step):
            model.step_scheduler()
        saved: dict[str, dict[str, Any]] = {}
        for key, value in sections["optimizer"].items():
            name, _, field = key.rpartition("/")
            place = _shard_place(model, name)
            is_whole = isinstance(value, torch.Tensor) and list(value.shape) == place.whole_shape()
            saved.setdefault(name, {})[field] = place.cut(value) if is_whole and not place.is_whole else value
        state = optimizer.state_dict()
        for group, numbered in zip(optimizer.param_groups, state["param_groups"], strict=True):
            for parameter, number in zip(group["params"], numbered["params"], strict=True):
                name = model.name_of[id(parameter)]
                numbered.update(sections["group"].get(name, {}))
                if name in saved:
                    state["state"][number] = saved[name]
        model.load_optimizer(state)
    model.committed = pb.Commit(step=step)


def _read(model: Model, checkpoint: Path) -> dict[str, dict[str, Any]]:
    """This rank's entries, by section."""
    sections: dict[str, dict[str, Any]] = defaultdict(dict)
    try:
        metadata: Metadata = dcp.FileSystemReader(checkpoint).read_metadata()
        wanted: dict[str, Any] = {}
        for key, entry in metadata.state_dict_metadata.items():
            section, _, name = key.partition(".")
            if layer_of(name) >= model.context.workload.num_layers:
                raise BadInput(f"resume: {checkpoint} is of a model with more layers. Use the same workload.")
            is_layers = section in ("model", "volatile", "replica")
            if layer_of(name) in model.layers if is_layers else name.partition("/")[0] in model.shards:
                is_tensor = isinstance(entry, TensorStorageMetadata)
                wanted[key] = torch.empty(entry.size, dtype=entry.properties.dtype) if is_tensor else None  # type: ignore[union-attr]
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        dcp.load(wanted, checkpoint_id=checkpoint, planner=planner, no_dist=True)
    except (OSError, EOFError, pickle.UnpicklingError, dcp.CheckpointException) as error:
        cause = str(error).strip().splitlines()[-1]
        raise BadInput(f"resume: cannot read {checkpoint} ({cause}). Name an earlier checkpoint.") from None
    for key, value in assemble(wanted).items():
        section, _, name = key.partition(".")
        sections[section][name] = value
    return sections
