"""Reads single tensors of a pretrained model, so that a rank fetches and opens only what its layers need."""

import copy
import json
import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from stageward.errors import BadInput
from stageward.spec.checks import Check
from stageward.spec.job import Job
from stageward.wording import first_few
from stageward_worker.workloads.huggingface.hub import Repository
from stageward_worker.workloads.huggingface.model.adapter import is_of_adapter, name_in_base
from stageward_worker.workloads.huggingface.model.cut import Cut
from stageward_worker.workloads.huggingface.model.tensor_files import open_tensors

_FILES = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"
_ADAPTER = "adapter_config.json"
_ONCE_STORED = r"\.inv_freq$", r"\.masked_bias$", r"\.(attn|attention)\.bias$", r"\.position_ids$", r"\.causal_mask$"
"""Constants that older versions of transformers saved with the weights."""
_DEQUANTISE = "Stageward does no quantised training. Name the model at full precision, or dequantise it and save that."
_MXFP4_PART = re.compile(r"(?<=_proj)_(blocks|scales)$")


class _Stored(NamedTuple):
    """A tensor in the files. With a `pattern`, it is one of several that are joined, as the experts of a block are."""

    key: str
    file: str
    pattern: str | None


class Weights:
    """Finds each tensor of the model in its files, and fetches a file when it is first needed."""

    def __init__(self, repository: Repository, cut: Cut, job: Job, stored_vocabulary: int) -> None:
        """The embeddings of tokens beyond the files' `stored_vocabulary` start as the mean of the others."""
        self._repository = repository
        self._cut = cut
        self._job = job
        self._stored_vocabulary = stored_vocabulary
        self._model_tensors = {name_in_base(name): value for name, value in cut.model.state_dict().items()}
        self._first_name = {
            name_in_base(name): name_in_base(first) for name, first in cut.first_name.items() if not is_of_adapter(name)
        }
        quantisation = getattr(cut.model.config, "quantization_config", None)
        self._is_mxfp4 = isinstance(quantisation, dict) and quantisation.get("quant_method") == "mxfp4"
        if quantisation and not self._is_mxfp4:
            job.refuse(
                Check.WEIGHTS,
                f"workload.huggingface: {repository.name} is quantised, as its quantization_config says. {_DEQUANTISE}",
            )
        self._fetch = cache(repository.file)
        rules = get_model_conversion_mapping(cut.model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._stored: dict[str, list[_Stored]] = {}
        """The files' tensors under the model's names. Files may use older names, or be of the base model alone."""
        files = self._list_files()
        for key in sorted(files, key=dot_natural_key):
            plain_key = _MXFP4_PART.sub("", key) if self._is_mxfp4 else key
            name, pattern = rename_source_key(
                plain_key, renamings, self._converters, cut.model.base_model_prefix, self._model_tensors
            )
            self._stored.setdefault(name, []).append(_Stored(key, files[key], pattern))

    def check_files(self) -> list[str]:
        """Refuse files that lack a parameter, or hold more of one than is read. Return a warning of other extras."""
        model = self._cut.model
        place = f"workload.huggingface: {self._repository.name}"
        for name in self._first_name:
            self._locate(name)
        if self._repository.file(_ADAPTER, optional=True):
            self._job.refuse(Check.WEIGHTS, f"{place} has an adapter, which would be left out. Merge it in and save.")
        unused = self._unused_names()
        if not unused:
            return []
        modules_in_use = tuple({f"{name.rpartition('.')[0]}." for name in self._first_name})
        for name in unused:
            if name.startswith(modules_in_use) or f"{model.base_model_prefix}.{name}".startswith(modules_in_use):
                self._job.refuse(
                    Check.WEIGHTS,
                    f"{place} holds {self._stored[name][0].key}, which the model has no place for, though it uses the "
                    "weight beside it. That may be a quantised weight's scale, an adapter, or a bias that the config "
                    "leaves out. Mend the config, or save the model with plain weights.",
                )
        return [f"{self._repository.name} holds tensors that {type(model).__name__} does not use: {first_few(unused)}."]

    def _unused_names(self) -> list[str]:
        """Return the tensors in the files that the model has no place for, but for those known to be harmless."""
        model = self._cut.model
        harmless = "|".join([*_ONCE_STORED, *(model._keys_to_ignore_on_load_unexpected or ())])
        buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
        known = self._model_tensors.keys() | buffers
        return [name for name in self._stored if name not in known and not re.search(harmless, name)]

    def are_tied_apart(self) -> bool:
        """Whether the files hold different values for two names that the config makes one parameter."""
        for name, first in self._first_name.items():
            if name == first or name not in self._stored or first not in self._stored:
                continue
            if not torch.equal(self._tensor(self._stored[name][0]), self._tensor(self._stored[first][0])):
                return True
        return False

    def read(self, name: str, like: torch.Tensor) -> torch.Tensor:
        """Return the value of one of the model's tensors, in the dtype of `like`. An adapter's are zeros for now."""
        if is_of_adapter(name):
            return torch.zeros_like(like, device="cpu")
        name = name_in_base(name)
        if not like.is_meta and name not in self._stored:
            return like  # A buffer that the config determines.
        value = self._joined(name, self._locate(name), like)
        new_tokens = self._cut.vocabulary - self._stored_vocabulary
        if new_tokens and like.shape[:1] == (self._cut.vocabulary,) and len(value) == self._stored_vocabulary:
            mean = value.mean(0, keepdim=True, dtype=torch.float32).to(value.dtype)
            value = torch.cat([value, mean.expand(new_tokens, *value.shape[1:])])
        if value.shape != like.shape:
            raise BadInput(
                f"workload.huggingface: {name} has the shape {list(value.shape)} in {self._repository.name}, but the "
                f"config asks for {list(like.shape)}. Mend the config."
            )
        return value.to(like.dtype, copy=True, memory_format=torch.contiguous_format)

    def _joined(self, name: str, parts: list[_Stored], like: torch.Tensor) -> torch.Tensor:
        """Read a tensor from its parts in the files, of which most have only one."""
        tensors: list[Any] = [self._tensor(part) for part in parts]
        if self._is_mxfp4 and len(parts) == 2 and _MXFP4_PART.search(parts[0].key):
            from transformers.integrations.mxfp4 import convert_moe_packed_tensors

            return convert_moe_packed_tensors(*tensors)
        for part, value in zip(parts, tensors, strict=True):
            is_quantised = value.itemsize == 1 or not value.is_floating_point()
            if is_quantised and like.is_floating_point():
                self._job.refuse(
                    Check.WEIGHTS,
                    f"workload.huggingface: {self._repository.name} holds {part.key} quantised, as {value.dtype}. "
                    f"{_DEQUANTISE}",
                )
        pattern = parts[0].pattern
        if pattern is None:
            return tensors[0]  # type: ignore[no-any-return]
        rule = next(rule for rule in self._converters if pattern in rule.source_patterns)
        converter = copy.deepcopy(rule)  # It collects the tensors that it is given.
        for part, value in zip(parts, tensors, strict=True):
            converter.add_tensor(name, part.key, part.pattern or "", value)
        try:
            return converter.convert(name, model=self._cut.model, config=self._cut.model.config)[name]  # type: ignore[no-any-return]
        except (RuntimeError, KeyError) as error:
            raise self._cut.refusal(f"the parts of {name} in its files do not fit together ({error})") from None

    def _locate(self, name: str) -> list[_Stored]:
        """Return where the files hold a tensor. A tied parameter may be stored under any of its names."""
        first_name = self._first_name.get(name)
        aliases = [alias for alias, first in self._first_name.items() if first == first_name]
        for alias in (name, *aliases):
            if alias in self._stored:
                return self._stored[alias]
        raise self._cut.refusal(f"its files hold no tensor {name}")

    def _list_files(self) -> dict[str, str]:
        """Return the file of each key."""
        path = self._repository.file(*_FILES)
        if not path:
            raise BadInput(
                f"workload.huggingface: {self._repository.name} has no {_FILES[0]} and no {_FILES[2]}. Save it with "
                "save_pretrained, or set 'from_scratch: true' under workload.args to train it from its config."
            )
        if path.endswith(".json"):
            return json.loads(Path(path).read_bytes())["weight_map"]  # type: ignore[no-any-return]
        file = Path(path).name
        return dict.fromkeys(self._opened(file), file)

    def _tensor(self, stored: _Stored) -> torch.Tensor:
        return self._opened(stored.file)[stored.key]

    def _opened(self, file: str) -> Mapping[str, torch.Tensor]:
        return open_tensors(self._fetch(file) or file, "workload.huggingface")


def as_stored(cut: Cut, name: str, value: torch.Tensor) -> Iterable[tuple[str, torch.Tensor]]:
    """Take a weight apart as `save_pretrained` does, if the model's files have its experts one by one."""
    if not _joins_tensors(cut.model):
        return [(name, value)]
    return revert_weight_conversion(cut.model, {name: value}).items()  # type: ignore[no-any-return]


@cache
def _joins_tensors(model: Any) -> bool:
    return any(isinstance(rule, WeightConverter) for rule in get_model_conversion_mapping(model))
