"""Writes `model.safetensors` without gathering the model: each rank writes a part, and rank 0 splices them.

Torch's `HuggingFaceStorageWriter` can join parts too. But in torch 2.13 that takes more than twice as long, and fails
on integer and boolean tensors, such as a batch norm's count.
"""

import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file

from stageward.streams import CollectiveKind
from stageward_worker.private_torch import tree_map_only
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.parallel.tensor import TensorGroup
from stageward_worker.rank.state.training_state import Part, TrainingState, Use
from stageward_worker.rank.storage.output import ADAPTER, EXTRA_STATE, MODEL, MODEL_STEP, Output, sync
from stageward_worker.rank.storage.retries import write_together
from stageward_worker.workloads.contract import CheckedWorkload

_BLOCK_BYTES = 16 << 20
_LENGTH_BYTES = 8
"""A safetensors file starts with the length of its JSON header. The header follows, and then the tensors' bytes."""
_ALIGNMENT_BYTES = 8


def export_model(
    state: TrainingState, workload: CheckedWorkload, group: TensorGroup, output: Output, hosts: HostGroup
) -> None:
    """Write the trained model to the output folder. All ranks call this together.

    Extra state that is no tensor, which safetensors cannot hold, goes to `extra_state.pt` beside it.
    If any rank cannot write, all raise `WriteFailed`.
    """
    tensors, others = set_apart(workload.exported(_whole_weights(state, group)))
    model = ADAPTER if workload.trains_adapter else MODEL
    parts = [output.staging / f"part-{rank}.safetensors" for rank in range(hosts.size)]
    own_part = parts[hosts.rank]
    extras = output.staging / "extras"
    counts_of_others = hosts.gather("saving the model", torch.tensor([len(others)])).flatten().tolist()
    files_of_others = [part.with_suffix(".pt") for part, count in zip(parts, counts_of_others, strict=True) if count]

    def write_part() -> None:
        output.staging.mkdir(parents=True, exist_ok=True)
        save_file(tensors, own_part)
        if others:
            torch.save(others, own_part.with_suffix(".pt"))

    def publish() -> None:
        if hosts.rank != 0:
            return
        output.claim()
        splice(parts, output.staging / model)
        extras.mkdir()
        workload.export_extras(extras)
        if files_of_others:
            _join_dictionaries(files_of_others, extras / EXTRA_STATE)
        for path in extras.iterdir():
            path.replace(output.folder / path.name)
        output.publish_text(MODEL_STEP, str(state.committed.step))
        output.publish(model)
        sync(output.folder)

    try:
        write_together(hosts, "saving the model", write_part)
        write_together(hosts, "saving the model", publish)
    finally:
        own_part.unlink(missing_ok=True)
        own_part.with_suffix(".pt").unlink(missing_ok=True)
        if hosts.rank == 0:
            (output.staging / model).unlink(missing_ok=True)
            shutil.rmtree(extras, ignore_errors=True)


def set_apart(values: Iterable[tuple[str, Any]]) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """Return the tensors in a form that safetensors takes, and then all other values. Both are on the CPU."""
    tensors = {}
    others = {}
    seen_addresses = set()
    for name, value in values:
        if not isinstance(value, torch.Tensor):
            others[name] = tree_map_only(torch.Tensor, torch.Tensor.cpu, value)
            continue
        tensor = value.cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if address in seen_addresses else tensor  # safetensors refuses shared memory.
        seen_addresses.add(address)
    return tensors, others


def _join_dictionaries(parts: Sequence[Path], whole: Path) -> None:
    joined = {}
    for part in parts:
        joined.update(torch.load(part, weights_only=False))  # The job's own ranks have just saved it.
    torch.save(joined, whole)


def _whole_weights(state: TrainingState, group: TensorGroup) -> Iterator[tuple[str, Any]]:
    """Yield this rank's weights by name, with tensor-parallel slices joined.

    Of the ranks that hold a stage, only the first yields any. The rest of its tensor group only contribute their
    slices.
    """
    if state.sharding.data_rank != 0:
        return
    dimensions = state.sharding.splits.dimensions
    for name, value in state.capture(Use.EXPORT)[Part.WEIGHTS].items():
        if name in dimensions:
            slices = value.expand(group.size, *value.shape).contiguous()
            group.peers.run(
                CollectiveKind.OUTSIDE_STEP,
                f"the gathering of {name}",
                group.peers.communicator.all_gather,
                slices.view(-1),
            )
            group.peers.settle()
            value = torch.cat(list(slices), dimensions[name])
        if group.index == 0:
            yield name, value


class _StoredTensor(NamedTuple):
    """One tensor of a safetensors file: its entry in the header, and where its bytes lie in the file."""

    name: str
    entry: dict[str, Any]
    file: Path
    start: int
    size_bytes: int


def _tensors_in(path: Path) -> Iterator[_StoredTensor]:
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = json.loads(file.read(header_bytes))
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        yield _StoredTensor(name, entry, path, _LENGTH_BYTES + header_bytes + start, end - start)


def _header_for(tensors: Sequence[_StoredTensor]) -> bytes:
    """Return the start of a file that has these tensors in this order, up to the first tensor's bytes."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for tensor in tensors:
        header[tensor.name] = tensor.entry | {"data_offsets": [offset, offset + tensor.size_bytes]}
        offset += tensor.size_bytes
    text = json.dumps(header).encode()
    padding_bytes = -len(text) % _ALIGNMENT_BYTES
    text += b" " * padding_bytes
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def splice(parts: Sequence[Path], whole: Path) -> None:
    """Join safetensors files into one, without loading their tensors."""
    tensors = [tensor for part in parts for tensor in _tensors_in(part)]
    # Sizes that are multiples of 8 go first, then those of 4 and of 2, which keeps every tensor aligned.
    tensors.sort(key=lambda tensor: math.gcd(tensor.size_bytes, _ALIGNMENT_BYTES), reverse=True)
    with whole.open("wb") as target:
        target.write(_header_for(tensors))
        for tensor in tensors:
            with tensor.file.open("rb") as source:
                source.seek(tensor.start)
                for copied_bytes in range(0, tensor.size_bytes, _BLOCK_BYTES):
                    target.write(source.read(min(_BLOCK_BYTES, tensor.size_bytes - copied_bytes)))
        target.flush()
        os.fsync(target.fileno())
