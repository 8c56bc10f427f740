"""Takes a state dict out of the ranks that have made it, and fits it to those that there are after a restart.

A DTensor belongs to process groups that end with their attempt. So it is saved as this rank's shard with its place in
the whole, and is rebuilt on one of the script's new meshes. That works for any number of ranks.
"""

import pickle
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import copy
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

_SHARD = "stageward.shard"
"""A key of the dict that stands for a DTensor. A file with a class of ours in it could be read nowhere else."""


class CannotDivide(Exception):
    """The ranks have saved different states, and nothing tells how those make up a whole. The message says where."""


def to_plain(state: Any) -> Any:
    """Return the state dict with a description of this rank's shard in the place of each DTensor."""
    if _is_container(state):
        return _with_children(state, lambda key: to_plain(state[key]))
    if not isinstance(state, DTensor):
        return state
    is_block = all(type(placement) in (Shard, Replicate) for placement in state.placements)
    return {
        _SHARD: state.to_local(),
        "offsets": tuple(state.__create_chunk_list__()[0].offsets) if is_block else None,
        "shape": state.shape,
        "stride": state.stride(),
        "placements": state.placements,
        "mesh_names": state.device_mesh.mesh_dim_names,
        "mesh_ranks": state.device_mesh.mesh.tolist(),
    }


def meshes_in(state: Any) -> Iterator[DeviceMesh]:
    if isinstance(state, DTensor):
        yield state.device_mesh
    elif _is_container(state):
        for key in _keys(state):
            yield from meshes_in(state[key])


class StateFitter:
    """Makes the state that this rank is to load, from its own earlier one, or else from those of all earlier ranks."""

    def __init__(self, meshes: Collection[DeviceMesh]) -> None:
        self._meshes = meshes

    def fit(self, states: Sequence[Any], path: str) -> Any:
        """`path` names the state in messages."""
        first = states[0]
        if isinstance(first, dict) and _SHARD in first:
            return self._rebuild(states, path)
        if _is_container(first):
            if not all(_is_container(state) and _keys(state) == _keys(first) for state in states):
                raise CannotDivide(f"the ranks have different entries in {path}")
            return _with_children(first, lambda key: self.fit([state[key] for state in states], f"{path}[{key!r}]"))
        if not all(_are_equal(first, state) for state in states[1:]):
            raise CannotDivide(f"the ranks differ in {path}")
        return first.clone() if type(first) is torch.Tensor else first  # It is only mapped from its file.

    def _rebuild(self, shards: Sequence[Mapping[str, Any]], path: str) -> DTensor:
        first = shards[0]
        placements = first["placements"]
        alike = [
            mesh for mesh in self._meshes if (mesh.mesh_dim_names, mesh.ndim) == (first["mesh_names"], len(placements))
        ]
        same = [mesh for mesh in alike if mesh.mesh.tolist() == first["mesh_ranks"]]
        if len(shards) == 1 and same:
            local = first[_SHARD].to(same[0].device_type, copy=True)
            return DTensor.from_local(local, same[0], placements, shape=first["shape"], stride=first["stride"])
        if len(alike) != 1:
            raise RuntimeError(f"{path} was sharded, and what keep() was given does not show on which device mesh.")
        return distribute_tensor(_whole_of(shards, path), alike[0], placements, src_data_rank=None)


def _whole_of(shards: Sequence[Mapping[str, Any]], path: str) -> torch.Tensor:
    shape = shards[0]["shape"]
    blocks = {shard["offsets"]: shard[_SHARD] for shard in shards if shard[_SHARD].numel()}
    if None in blocks or sum(block.numel() for block in blocks.values()) != shape.numel():
        raise CannotDivide(f"the shards of {path} are not plain blocks of it")
    whole: torch.Tensor = shards[0][_SHARD].new_empty(shape)
    for offsets, block in blocks.items():
        whole[tuple(slice(start, start + size) for start, size in zip(offsets, block.shape, strict=True))] = block
    return whole


def _is_container(value: Any) -> bool:
    return isinstance(value, dict | list)


def _keys(container: Any) -> list[Any]:
    return list(container) if isinstance(container, dict) else list(range(len(container)))


def _with_children(container: Any, child_at: Callable[[Any], Any]) -> Any:
    """Return a copy with other values. It keeps its class, and the versions that a module's state dict carries."""
    copied = copy(container)
    for key in _keys(container):
        copied[key] = child_at(key)
    return copied


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor):
        return isinstance(second, torch.Tensor) and torch.equal(first, second)
    return pickle.dumps(first) == pickle.dumps(second)
