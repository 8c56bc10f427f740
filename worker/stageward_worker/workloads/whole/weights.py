"""Reads a model's tensors one at a time from the files that `weights` names."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from stageward.errors import BadInput
from stageward.spec.checks import Check
from stageward.spec.job import Job
from stageward.wording import first_few

_INDEX = "model.safetensors.index.json"
_MODEL = "model.safetensors"


class WeightFiles:
    """A safetensors file, or a folder of them."""

    def __init__(self, path: object) -> None:
        if not isinstance(path, str | os.PathLike):
            raise BadInput(f"workload: weights should be the path of a safetensors file or folder, not {path!r:.60}.")
        self._path = Path(path).expanduser().absolute()
        self._files: dict[str, Path] = {}
        self._shapes: dict[str, list[int]] = {}
        for file in self._list_files():
            with _opened(file) as tensors:
                for key in tensors.keys():  # noqa: SIM118
                    if key in self._files:
                        raise BadInput(
                            f"workload: weights has {key} in both {self._files[key]} and {file}. Name the one to use."
                        )
                    self._files[key] = file
                    self._shapes[key] = tensors.get_slice(key).get_shape()

    def check_fit(self, model: nn.Module, names: Sequence[list[str]], job: Job) -> None:
        """Refuse files that do not fit the model. `names` lists those of each tensor in its `state_dict` together."""
        stored = dict(model.named_buffers(remove_duplicate=False)) | model.state_dict(keep_vars=True)
        unused = [key for key in self._files if key not in stored]
        for aliases in names:
            keys = [name for name in aliases if name in self._files]
            shape = list(stored[aliases[0]].shape)
            if not keys:
                guess = f" It has {first_few(unused)}, which the model lacks." if unused else ""
                raise BadInput(
                    f"workload: weights has no tensor {aliases[0]} in {self._path}.{guess} It needs all of the model's "
                    "state_dict(), under the same names. Load the model once and save it, or remove 'weights'."
                )
            if self._shapes[keys[0]] != shape:
                raise BadInput(
                    f"workload: weights has {keys[0]} with the shape {self._shapes[keys[0]]}, and the model with "
                    f"{shape}. Build the model with the settings that it was saved with."
                )
        if unused:
            job.refuse(
                Check.WEIGHTS,
                f"workload: weights holds tensors that the model has no place for: {first_few(unused)}. Unless "
                "they are constants that an older version has saved, build the model as it was when it was saved.",
            )

    def read(self, aliases: Sequence[str], dtype: torch.dtype) -> torch.Tensor:
        """Return a copy of the tensor with these names. Of several that are stored the last counts, as in torch."""
        key = [name for name in aliases if name in self._files][-1]
        with _opened(self._files[key]) as tensors:  # A file that stayed open would keep all that was read in memory.
            value: torch.Tensor = tensors.get_tensor(key)
            return value.to(dtype, copy=True)

    def _list_files(self) -> list[Path]:
        path = self._path
        if path.is_file():
            return [path]
        if (path / _MODEL).is_file():
            return [path / _MODEL]
        if (path / _INDEX).is_file():
            try:
                names = json.loads((path / _INDEX).read_bytes())["weight_map"].values()
                return sorted({path / name for name in names})
            except (ValueError, KeyError, TypeError, AttributeError):
                raise BadInput(f"workload: weights has a damaged {path / _INDEX}. Fetch or save it again.") from None
        files = sorted(path.glob("*.safetensors"))
        if not files:
            raise BadInput(
                f"workload: weights names {path}, which is no safetensors file and no folder with one. Relative paths "
                "start at the job file's folder."
            )
        return files


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, "pt") as tensors:
            yield tensors
    except (FileNotFoundError, SafetensorError) as error:
        raise BadInput(
            f"workload: weights has {file}, which cannot be read as safetensors ({error}). Save the model's "
            "state_dict() with safetensors."
        ) from None
