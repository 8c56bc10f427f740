"""Reads single tensors of a pretrained model, so that a rank fetches and opens only what its layers need."""

import json
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.utils.hub import cached_file

from stageward.errors import BadInput
from stageward_worker.workloads.huggingface.cut import Cut

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Weights:
    """Finds each tensor of the model in its safetensors files, and fetches a file when it is first needed."""

    def __init__(self, model: str, cut: Cut) -> None:
        self._model, self._cut = model, cut
        self._fetch = cache(self._fetch_file)
        if single := self._fetch(_SINGLE):
            with self._open(single) as file:
                files = dict.fromkeys(file.keys(), _SINGLE)
        elif index := self._fetch(_INDEX):
            files = json.loads(Path(index).read_bytes())["weight_map"]
        else:
            raise BadInput(
                f"workload.huggingface: {model} has no {_SINGLE}. Save it with save_pretrained, or set "
                "'from_scratch: true' under workload.args to train it from its config."
            )
        self._stored = {self._current_name(key): (key, file) for key, file in files.items()}
        """Maps the model's name for each stored tensor to its key in the files, and the file that has it."""

    def check_complete(self) -> None:
        for name in self._cut.first_name:
            self._locate(name)

    def read(self, name: str, like: torch.Tensor) -> torch.Tensor:
        if not like.is_meta and name not in self._stored:
            return like  # A buffer that the config determines.
        key, file = self._locate(name)
        with self._open(self._fetch(file) or file) as opened:
            value: torch.Tensor = opened.get_tensor(key)
        if value.shape != like.shape:
            raise BadInput(
                f"workload.huggingface: {name} has the shape {list(value.shape)} in {self._model}, but the config "
                f"asks for {list(like.shape)}. Mend the config."
            )
        return value.to(like.dtype, copy=True)

    def _locate(self, name: str) -> tuple[str, str]:
        """Return a tensor's key and file. A tied parameter may be stored under any of its names."""
        first_name = self._cut.first_name
        for alias in (name, *(other for other, first in first_name.items() if first == first_name.get(name))):
            if alias in self._stored:
                return self._stored[alias]
        raise self._cut.refusal(f"its files hold no tensor {name}")

    def _current_name(self, key: str) -> str:
        """Turn a key of the files into the model's name. Files may use an older one, or be of the base model alone."""
        model = self._cut.model
        for renaming in self._renamings:
            key = renaming.rename_source_key(key)[0]
        prefixed = f"{model.base_model_prefix}.{key}"
        return prefixed if prefixed in self._cut.first_name else key

    @cached_property
    def _renamings(self) -> list[WeightRenaming]:
        return [rule for rule in get_model_conversion_mapping(self._cut.model) if isinstance(rule, WeightRenaming)]

    def _fetch_file(self, name: str) -> str | None:
        return cached_file(self._model, name, _raise_exceptions_for_missing_entries=False)

    def _open(self, path: str) -> Any:
        try:
            return safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            raise BadInput(f"workload.huggingface: cannot read {path} ({error}). Fetch or save it again.") from None
