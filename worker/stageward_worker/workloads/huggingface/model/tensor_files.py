"""Opens a file of named tensors, in safetensors' format or in torch's, and reads them one at a time."""

import pickle
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from stageward.errors import BadInput


def open_tensors(path: str, setting: str) -> Mapping[str, torch.Tensor]:
    """Map a file's tensors into memory, so that only what is used of them is read. No code in the file is run."""
    try:
        if path.endswith(".bin"):
            tensors: dict[str, torch.Tensor] = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            return tensors
        return _SafeTensors(safe_open(path, "pt"))
    except (OSError, SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        cause = str(error).partition("\n")[0]
        raise BadInput(f"{setting}: cannot read {path} ({cause}). Fetch or save it again.") from None


class _SafeTensors(Mapping[str, torch.Tensor]):
    """An open safetensors file."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def __getitem__(self, key: str) -> torch.Tensor:
        return self._file.get_tensor(key)  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[str]:
        keys: list[str] = self._file.keys()
        return iter(keys)

    def __len__(self) -> int:
        return len(self._file.keys())
