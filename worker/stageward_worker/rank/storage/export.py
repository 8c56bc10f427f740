"""Writes `model.safetensors` without gathering the model: each rank writes a part, and rank 0 splices them.

Torch's `HuggingFaceStorageWriter` can join parts too. But in torch 2.13 that takes more than twice as long, and fails
on integer and boolean tensors, such as a batch norm's count.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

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


def export_model(
    state: TrainingState, workload: CheckedWorkload, group: TensorGroup, output: Output, hosts: HostGroup
) -> None:
    """Extra state that is no tensor, which that format cannot hold, goes to `extra_state.pt` beside it.

    If any rank cannot write, all raise `WriteFailed`.
    """
    tensors, others = set_apart(workload.exported(_whole_weights(state, group)))
    model = ADAPTER if workload.trains_adapter else MODEL
    parts = [output.staging / f"part-{rank}.safetensors" for rank in range(hosts.size)]

    def write_part() -> None:
        output.staging.mkdir(parents=True, exist_ok=True)
        save_file(tensors, parts[hosts.rank])
        if others:
            torch.save(others, parts[hosts.rank].with_suffix(".pt"))

    def publish() -> None:
        output.claim()
        splice(parts, output.staging / model)
        extras.mkdir()
        workload.export_extras(extras)
        _join([part.with_suffix(".pt") for part in compress(parts, has_others)], extras / EXTRA_STATE)
        for path in extras.iterdir():
            path.replace(output.folder / path.name)
        output.publish_text(MODEL_STEP, str(state.committed.step))
        output.publish(model)
        sync(output.folder)

    extras = output.staging / "extras"
    has_others = hosts.gather("saving the model", torch.tensor([len(others)]))[:, 0].tolist()
    try:
        write_together(hosts, "saving the model", write_part)
        write_together(hosts, "saving the model", publish if hosts.rank == 0 else lambda: None)
    finally:
        for path in (parts[hosts.rank], parts[hosts.rank].with_suffix(".pt")):
            path.unlink(missing_ok=True)
        if hosts.rank == 0:
            (output.staging / model).unlink(missing_ok=True)
            shutil.rmtree(extras, ignore_errors=True)


def set_apart(values: Iterable[tuple[str, Any]]) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """Return the tensors in a form that safetensors takes, and then all other values. Both are on the CPU."""
    tensors, others, seen = {}, {}, set()
    for name, value in values:
        if not isinstance(value, torch.Tensor):
            others[name] = tree_map_only(torch.Tensor, torch.Tensor.cpu, value)
        else:
            tensor = value.cpu().contiguous()
            memory = tensor.untyped_storage().data_ptr()
            tensors[name] = tensor.clone() if memory in seen else tensor  # safetensors refuses shared memory.
            seen.add(memory)
    return tensors, others


def _join(parts: Sequence[Path], whole: Path) -> None:
    """Join the dictionaries that the job's own ranks have just saved, if there are any."""
    if parts:
        torch.save({name: v for part in parts for name, v in torch.load(part, weights_only=False).items()}, whole)


def _whole_weights(state: TrainingState, group: TensorGroup) -> Iterator[tuple[str, Any]]:
    """Yield this rank's weights by name, with tensor-parallel slices joined.

    Of the ranks that hold a stage, only the first yields any. The rest of its tensor group only contribute their
    slices.
    """
    dimensions = state.sharding.splits.dimensions
    for name, value in state.capture(Use.EXPORT)[Part.WEIGHTS].items() if state.sharding.data_rank == 0 else ():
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
