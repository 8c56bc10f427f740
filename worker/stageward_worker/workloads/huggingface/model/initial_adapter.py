"""Reads and checks the adapter that `lora.start_from` names, which Stageward or `peft` has saved."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stageward.errors import BadInput
from stageward.spec.checks import Check
from stageward.spec.finetuning import Lora
from stageward.spec.job import Job
from stageward_worker.extras import require
from stageward_worker.workloads.huggingface.hub import Hub
from stageward_worker.workloads.huggingface.model.adapter import is_of_adapter, name_in_adapter_file
from stageward_worker.workloads.huggingface.model.cut import Cut
from stageward_worker.workloads.huggingface.model.tensor_files import open_tensors

_SETTING = "workload.args.lora.start_from"
_NOT_PLAIN = (
    "use_dora",
    "use_qalora",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "layer_replication",
    "target_parameters",
    "alora_invocation_tokens",
)
"""The settings of `peft` under which an adapter is more than two matrices beside each of some linear layers."""
_INITS_THAT_KEEP_THE_BASE = True, False, "gaussian", "eva", "orthogonal"
"""The ways to initialise an adapter that do not change the frozen weights."""


class InitialAdapter:
    """A saved adapter that training starts from. The new adapter takes over its config and its weights."""

    def __init__(self, job: Job, lora: Lora, hub: Hub) -> None:
        assert lora.start_from
        self._name = lora.start_from
        self._repository = hub.repository(_SETTING, lora.start_from)
        self.config = self._read_config()
        self._check_settings(lora)
        self._check_base(job)
        if "dropout" in lora.model_fields_set:
            self.config.lora_dropout = lora.dropout
        self.config.init_lora_weights = True
        self.config.inference_mode = False

    def check_fit(self, cut: Cut) -> None:
        """Refuse unless the file has just the tensors that the model's adapter has."""
        wanted = {}
        for name, parameter in cut.model.named_parameters():
            if is_of_adapter(name):
                wanted[name_in_adapter_file(name)] = parameter.shape
        stored = {name: tensor.shape for name, tensor in self._tensors().items()}
        for name in sorted(wanted.keys() | stored.keys()):
            if wanted.get(name) != stored.get(name):
                fault = "has no place in this model for" if name in stored else "does not hold"
                raise BadInput(f"{_SETTING}: {self._name} {fault} {name}. Name a plain LoRA adapter of this model.")

    def load_into(self, layer: nn.Module, index: int, cut: Cut) -> None:
        tensors = self._tensors()
        with torch.no_grad():
            for name, parameter in layer.named_parameters(str(index)):
                if is_of_adapter(name):
                    parameter.copy_(tensors[name_in_adapter_file(cut.model_name(name))])

    def _tensors(self) -> Mapping[str, torch.Tensor]:
        return open_tensors(self._file("adapter_model.safetensors", "adapter_model.bin"), _SETTING)

    def _file(self, *names: str) -> str:
        path = self._repository.file(*names)
        if path:
            return path
        raise BadInput(
            f"{_SETTING}: {self._name} has no {names[0]}. Name the output of a job with 'lora' that has finished, or a "
            "folder that peft has saved. 'stageward export' makes one of a checkpoint."
        )

    def _read_config(self) -> Any:
        require("peft", "workload.args.lora")
        import peft

        folder = str(Path(self._file("adapter_config.json")).parent)
        try:
            config: Any = peft.PeftConfig.from_pretrained(folder)
        except (ValueError, TypeError, KeyError) as error:
            raise BadInput(f"{_SETTING}: peft cannot read the adapter_config.json of {self._name} ({error}).") from None
        if not isinstance(config, peft.LoraConfig):
            raise BadInput(f"{_SETTING}: {self._name} is a {type(config).__name__}, and only LoRA is trained.")
        unusual = [key for key in _NOT_PLAIN if getattr(config, key, None)]
        if config.bias != "none":
            unusual.append("bias")
        if config.init_lora_weights not in _INITS_THAT_KEEP_THE_BASE:
            unusual.append("init_lora_weights")
        if unusual:
            raise BadInput(
                f"{_SETTING}: {self._name} has '{unusual[0]}', and only plain LoRA is trained. Merge it into its base "
                "with peft, and tune that model."
            )
        return config

    def _check_settings(self, lora: Lora) -> None:
        """Refuse a rank, an alpha or targets that the job sets, and that are not the saved adapter's."""
        targets = self.config.target_modules
        saved_targets = set(targets) if isinstance(targets, set | list) else {targets}
        settings = [
            ("rank", lora.rank, self.config.r),
            ("alpha", lora.alpha, self.config.lora_alpha),
            ("targets", set(lora.targets or ()), saved_targets),
        ]
        for key, given, saved in settings:
            if key in lora.model_fields_set and given != saved:
                raise BadInput(f"workload.args.lora.{key}: that of {self._name} is another. Leave it out.")

    def _check_base(self, job: Job) -> None:
        saved_base = self.config.base_model_name_or_path or ""
        base = job.workload.huggingface or ""
        if saved_base and _are_different_models(saved_base, base):
            job.refuse(
                Check.WEIGHTS, f"{_SETTING}: {self._name} was trained on top of {saved_base}, and not of {base}."
            )


def _are_different_models(one: str, other: str) -> bool:
    """Whether two models surely differ. A folder and a name on the hub may be one, and so may a folder that moved."""
    if os.path.isdir(one) and os.path.isdir(other):
        return not os.path.samefile(one, other)
    if any(os.path.isabs(name) or name.startswith(".") for name in (one, other)):
        return False
    return Path(one).name.lower() != Path(other).name.lower()
