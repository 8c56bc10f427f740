"""LoRA, through `peft`: adds the adapter to a model, and translates between its names and those of the files."""

import copy
import re
import zlib
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from stageward.errors import BadInput
from stageward.schema import suggest
from stageward.spec.finetuning import Lora
from stageward_worker.extras import require
from stageward_worker.private_torch import own_children

_NAME = "default"
_ADAPTABLE = nn.Linear, Conv1D, nn.Embedding
_CHECKSUM_SAMPLES = 256


def add_adapter(model: Any, blocks: nn.Module, lora: Lora, initial_config: Any) -> Any:
    """Freeze a model that has no weights yet, and wrap its targets. Return peft's config.

    The adapter is in float32 whatever the model's dtype, as with `get_peft_model`.
    """
    require("peft", "workload.args.lora")
    import peft

    config = copy.deepcopy(initial_config) if initial_config else _new_config(model, blocks, lora)
    try:
        peft.inject_adapter_in_model(config, model, _NAME, low_cpu_mem_usage=True)
    except ValueError as error:
        raise BadInput(f"workload.args.lora: the adapter does not fit {type(model).__name__}. {error}") from None
    for name, parameter in model.named_parameters():
        if is_of_adapter(name):
            parameter.data = parameter.data.float()
    return config


def _new_config(model: Any, blocks: nn.Module, lora: Lora) -> Any:
    import peft

    if lora.targets in (None, ("all-linear",)):
        linear = (name for name, module in blocks.named_modules() if isinstance(module, nn.Linear | Conv1D))
        targets = sorted({name.rpartition(".")[2] for name in linear})
    else:
        targets = list(lora.targets or ())
    _check_targets(model, targets)
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,  # type: ignore[arg-type]
        lora_dropout=lora.dropout,
        target_modules=targets,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in blocks.modules()),
    )


def _check_targets(model: Any, targets: list[str]) -> None:
    """Refuse the targets in which no adaptable module's name ends."""
    names = [name for name, module in model.named_modules() if isinstance(module, _ADAPTABLE)]
    known = dict.fromkeys(name.rpartition(".")[2] for name in names)
    problems = []
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            hint = suggest(target, known)
            problems.append(f"workload.args.lora.targets: the model has no linear layer '{target}'. {hint}")
    if problems:
        raise BadInput("\n".join(problems))


def is_of_adapter(name: str) -> bool:
    return ".lora_" in name


def name_in_base(name: str) -> str:
    """Return the name that a frozen weight has in the model without an adapter."""
    return name.replace(".base_layer.", ".")


def name_in_adapter_file(name: str) -> str:
    """Return the name under which peft saves one of the adapter's weights."""
    return "base_model.model." + re.sub(rf"\.{_NAME}(?=(\.weight)?$)", "", name)


def initialise(layer: nn.Module) -> None:
    """Give a layer's adapters their first values, from the global generator, and add its frozen weights' checksum."""
    for module in _adapted(layer):
        module.reset_lora_parameters(_NAME, True)
    layer.add_module("base", _BaseChecksum(layer))


def merge(layer: nn.Module) -> None:
    """Add a layer's adapters into its frozen weights."""
    for module in _adapted(layer):
        module.merge()


def _adapted(layer: nn.Module) -> list[Any]:
    return [module for module in layer.modules() if "base_layer" in own_children(module)]


class _BaseChecksum(nn.Module):
    """Stands for a layer's frozen weights in a checkpoint, so that the adapter is never restored on top of others."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self._checksum = 0
        for parameter in layer.parameters():
            if parameter.requires_grad:
                continue
            stride = (parameter.numel() // _CHECKSUM_SAMPLES) | 1  # It is odd, so that not all fall in one column.
            sample = parameter.flatten()[::stride].bfloat16().float()  # Rounded, it is the same in any dtype.
            self._checksum = zlib.crc32(sample.contiguous().view(torch.uint8).numpy().data, self._checksum)

    def get_extra_state(self) -> int:
        return self._checksum

    def set_extra_state(self, state: int) -> None:
        if state != self._checksum:
            raise RuntimeError("Its adapter was trained on top of other frozen weights.")
