"""Reads single tensors of a pretrained model, so that a rank fetches and opens only what its layers need."""

import json
import re
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.utils.hub import cached_file

from stageward.checks import Check
from stageward.errors import BadInput
from stageward.job import Job
from stageward_worker.workloads.huggingface.cut import Cut

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ADAPTER = "adapter_config.json"
_ONCE_STORED = r"\.inv_freq$", r"\.masked_bias$", r"\.(attn|attention)\.bias$", r"\.position_ids$", r"\.causal_mask$"
"""Constants that older versions of transformers saved with the weights."""
_ROWS_AT_ONCE = 1024
_DEQUANTISE = "Name the model at full precision, or dequantise it and save that."


class Weights:
    """Finds each tensor of the model in its safetensors files, and fetches a file when it is first needed."""

    def __init__(self, model: str, cut: Cut, job: Job) -> None:
        self._model, self._cut, self._job = model, cut, job
        self._names = cut.model.state_dict().keys()
        if getattr(cut.model.config, "quantization_config", None):
            job.refuse(
                Check.WEIGHTS,
                f"workload.huggingface: {model} is quantised, as its quantization_config says. {_DEQUANTISE}",
            )
        self._fetch = cache(self._fetch_file)
        if self._fetch(_SINGLE):
            with self._opened(_SINGLE) as file:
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

    def account(self) -> list[str]:
        """Refuse files that lack a parameter, or hold more of one than is read. Warn of any other extras."""
        model, place = self._cut.model, f"workload.huggingface: {self._model}"
        for name in self._cut.first_name:
            self._locate(name)
        if self._fetch(_ADAPTER):
            self._job.refuse(Check.WEIGHTS, f"{place} has an adapter, which would be left out. Merge it in and save.")
        harmless = (*_ONCE_STORED, *(model._keys_to_ignore_on_load_unexpected or ()))
        known = self._names | dict(model.named_buffers(remove_duplicate=False)).keys()
        unused = [name for name in self._stored if name not in known and not re.search("|".join(harmless), name)]
        weighted = tuple({f"{name.rpartition('.')[0]}." for name in self._cut.first_name})
        for name in unused:
            if name.startswith(weighted) or f"{model.base_model_prefix}.{name}".startswith(weighted):
                self._job.refuse(
                    Check.WEIGHTS,
                    f"{place} holds {self._stored[name][0]}, which the model has no place for, though it uses the "
                    "weight beside it. That may be a quantised weight's scale, an adapter, or a bias that the config "
                    "leaves out. Mend the config, or save the model with plain weights.",
                )
        listed = ", ".join(unused[:3]) + f" and {len(unused) - 3} more" * (len(unused) > 3)
        return [f"{self._model} holds tensors that {type(model).__name__} does not use: {listed}."] * bool(unused)

    def are_tied_apart(self) -> bool:
        """Whether the files hold different values for two names that the config makes one parameter."""
        for name, first in self._cut.first_name.items():
            if name != first and {name, first} <= self._stored.keys():
                one, other = (self._opened(file).get_slice(key) for key, file in map(self._locate, (name, first)))
                rows = [slice(row, row + _ROWS_AT_ONCE) for row in range(0, one.get_shape()[0], _ROWS_AT_ONCE)]
                if one.get_shape() != other.get_shape() or not all(torch.equal(one[r], other[r]) for r in rows):
                    return True
        return False

    def read(self, name: str, like: torch.Tensor) -> torch.Tensor:
        if not like.is_meta and name not in self._stored:
            return like  # A buffer that the config determines.
        key, file = self._locate(name)
        with self._opened(file) as opened:
            value: torch.Tensor = opened.get_tensor(key)
        if like.is_floating_point() and (value.itemsize == 1 or not value.is_floating_point()):
            self._job.refuse(
                Check.WEIGHTS,
                f"workload.huggingface: {self._model} holds {key} quantised, as {value.dtype}. {_DEQUANTISE}",
            )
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
        return prefixed if prefixed in self._names else key

    @cached_property
    def _renamings(self) -> list[WeightRenaming]:
        return [rule for rule in get_model_conversion_mapping(self._cut.model) if isinstance(rule, WeightRenaming)]

    def _fetch_file(self, name: str) -> str | None:
        return cached_file(self._model, name, _raise_exceptions_for_missing_entries=False)

    def _opened(self, file: str) -> Any:
        path = self._fetch(file) or file
        try:
            return safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            raise BadInput(f"workload.huggingface: cannot read {path} ({error}). Fetch or save it again.") from None
