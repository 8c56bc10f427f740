"""Follows the tensors that some code makes, to tell how much memory it keeps and how much it needs at once."""

import weakref
from typing import Any

import torch

from stageward_worker.private_torch import OperatorWatch, tree_leaves


class Meter(OperatorWatch):
    """Adds up the bytes of the tensors that are made within it, for as long as they live."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = self.peak = self.made = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = {id(tensor.untyped_storage()) for tensor in dense_tensors((args, kwargs))}
        for storage in {id(each): each for each in (t.untyped_storage() for t in dense_tensors(result))}.values():
            if id(storage) not in given:
                self.live, self.made = self.live + storage.nbytes(), self.made + storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def _free(self, size: int) -> None:
        self.live -= size


def dense_tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided]
