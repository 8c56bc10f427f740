"""Lets `torch.distributed.checkpoint` store a rank's piece of a tensor as chunks of the whole.

A `DTensor` would do that for a tensor-parallel slice, but it cannot describe the run of elements that a sharded
optimizer holds, and its device mesh wants a default process group, which an abort could not end. So a planner hands
the library the chunks that a `DTensor` would.
"""

import json
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from stageward_worker.rank.parallel.sharding import Place


class Piece:
    """A tensor that is part of a larger one, cut into chunks that are boxes of that one."""

    def __init__(self, tensor: torch.Tensor, place: Place) -> None:
        self._whole_shape = torch.Size(place.whole_shape())
        boxes = list(_boxes(place.shape, place.start, place.stop))
        runs = tensor.reshape(-1).split([prod(sizes) for _, sizes in boxes])
        self.chunks: dict[torch.Size, torch.Tensor] = {}
        """The chunks, each keyed by its offsets in the whole tensor."""
        for (offsets, sizes), run in zip(boxes, runs, strict=True):
            offsets[place.dimension] += place.part * place.shape[place.dimension]
            self.chunks[torch.Size(offsets)] = run.view(sizes)

    def write_items(self, key: str) -> list[WriteItem]:
        return [
            WriteItem(
                MetadataIndex(key, offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(
                    ChunkStorageMetadata(offsets, chunk.shape),
                    TensorProperties.create_from_tensor(chunk),
                    self._whole_shape,
                ),
            )
            for offsets, chunk in self.chunks.items()
        ]


class PiecePlanner(DefaultSavePlanner):
    """Saves a flat dictionary in which some values are pieces."""

    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)

    def create_local_plan(self) -> SavePlan:
        pieces = {key: value for key, value in self.state_dict.items() if isinstance(value, Piece)}
        items = [item for item in super().create_local_plan().items if item.index.fqn not in pieces]
        return SavePlan(items + [item for key, piece in pieces.items() for item in piece.write_items(key)])

    def lookup_object(self, index: MetadataIndex) -> Any:
        value = self.state_dict[index.fqn]
        return value.chunks[torch.Size(index.offset or ())] if isinstance(value, Piece) else value


def _boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[list[int], list[int]]]:
    """Cover a run of a tensor's elements with boxes, in the order of the run. Each is its offsets and its sizes."""
    row_shape = shape[1:]
    row_size = prod(row_shape)
    while start < stop:
        row, start_in_row = divmod(start, row_size)
        whole_rows = (stop - start) // row_size
        if start_in_row == 0 and whole_rows:
            yield [row] + [0] * len(row_shape), [whole_rows, *row_shape]
            start += whole_rows * row_size
        else:
            stop_in_row = min(stop - row * row_size, row_size)
            for offsets, sizes in _boxes(row_shape, start_in_row, stop_in_row):
                yield [row, *offsets], [1, *sizes]
            start += stop_in_row - start_in_row


def join_named_pieces(entries: dict[str, Any]) -> dict[str, Any]:
    """Join the pieces of an older form of checkpoint, in which each is an entry named `<key>#<its place as JSON>`."""
    wholes: dict[str, Any] = {}
    pieces: dict[str, list[tuple[Place, torch.Tensor]]] = {}
    for key, value in entries.items():
        name, mark, place_text = key.partition("#[")
        if mark:
            place = Place(*json.loads(f"[{place_text}"))
            pieces.setdefault(name, []).append((place, value))
        else:
            wholes[key] = value
    for name, pieces_of_tensor in pieces.items():
        pieces_of_tensor.sort(key=lambda piece: piece[0])
        flat = torch.cat([tensor.flatten() for _, tensor in pieces_of_tensor])
        place, _ = pieces_of_tensor[0]
        slices = flat.view(place.parts, *place.shape)
        wholes[name] = torch.cat(list(slices), place.dimension)
    return wholes
