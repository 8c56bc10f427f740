"""Writes `model.safetensors` without gathering the model: each rank writes a part, and rank 0 splices them."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file

from stageward.streams import CollectiveKind
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.pipeline.model import Model
from stageward_worker.rank.state.output import MODEL, Output

_BLOCK_BYTES = 16 << 20


def export_model(model: Model, output: Output, hosts: HostGroup) -> None:
    workload = model.context.workload
    tensors, seen = {}, set()
    for name, value in _whole_weights(model):
        if exported := workload.exported_name(name):
            tensor = value.cpu().contiguous()
            memory = tensor.untyped_storage().data_ptr()
            tensors[exported] = tensor.clone() if memory in seen else tensor  # safetensors refuses shared memory.
            seen.add(memory)
    parts = [output.staging / f"part-{rank}.safetensors" for rank in range(hosts.size)]
    save_file(tensors, parts[hosts.rank])
    hosts.gather("saving the model", torch.zeros(1))
    if hosts.rank == 0:
        splice(parts, output.staging / MODEL)
        extras = output.staging / "extras"
        extras.mkdir()
        workload.export_extras(extras)
        for path in extras.iterdir():
            path.replace(output.folder / path.name)
        output.publish(MODEL)
        extras.rmdir()
        for part in parts:
            part.unlink()


def _whole_weights(model: Model) -> Iterator[tuple[str, torch.Tensor]]:
    """Only the first of a stage's replicas yields any, after its tensor group has joined the slices."""
    context, group = model.context, model.context.tensor_group
    for name, value in model.weights().items() if context.job.topology.data(context.rank) == 0 else ():
        if name in model.splits.dimensions:
            slices = value.expand(group.size, *value.shape).contiguous()
            group.team.run(
                CollectiveKind.OUTSIDE_STEP, f"the gathering of {name}", group.team.group.all_gather, slices.view(-1)
            )
            group.team.settle()
            value = torch.cat(list(slices), model.splits.dimensions[name])
        if isinstance(value, torch.Tensor) and group.index == 0:
            yield name, value


def splice(parts: Sequence[Path], whole: Path) -> None:
    """Join safetensors files: an 8-byte length, a JSON header of that length, then the tensors' bytes."""
    pieces = []
    for part in parts:
        with part.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            for name, entry in json.loads(file.read(length)).items():
                start, end = entry["data_offsets"]
                pieces.append((name, entry, part, 8 + length + start, end - start))
    # Sizes that are multiples of 8 go first, then those of 4 and of 2, which keeps every tensor aligned.
    pieces.sort(key=lambda piece: -min(piece[-1] & -piece[-1] or 8, 8))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, entry, _, _, size in pieces:
        header[name] = entry | {"data_offsets": [offset, offset + size]}
        offset += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with whole.open("wb") as target:
        target.write(len(text).to_bytes(8, "little") + text)
        for _, _, part, start, size in pieces:
            with part.open("rb") as source:
                source.seek(start)
                for done in range(0, size, _BLOCK_BYTES):
                    target.write(source.read(min(_BLOCK_BYTES, size - done)))
        target.flush()
        os.fsync(target.fileno())
