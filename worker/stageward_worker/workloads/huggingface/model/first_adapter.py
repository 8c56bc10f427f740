"""The adapter that `lora.start_from` names, which Stageward or `peft` has saved."""

import os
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
_LEAVE_THE_BASE = True, False, "gaussian", "eva", "orthogonal"
"""The ways to initialise an adapter that do not change the frozen weights."""


class FirstAdapter:
    """Its config, which the new adapter takes over, and its weights."""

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
        parameters = dict(cut.model.named_parameters())
        wanted = {name_in_adapter_file(name): each.shape for name, each in parameters.items() if is_of_adapter(name)}
        stored = {name: tensor.shape for name, tensor in self._tensors().items()}
        if odd := sorted(name for name in wanted.keys() | stored.keys() if wanted.get(name) != stored.get(name)):
            fault = "does not hold" if odd[0] not in stored else "has no place in this model for"
            raise BadInput(f"{_SETTING}: {self._name} {fault} {odd[0]}. Name a plain LoRA adapter of this model.")

    def load_into(self, layer: nn.Module, index: int, cut: Cut) -> None:
        tensors = self._tensors()
        with torch.no_grad():
            for name, parameter in layer.named_parameters(str(index)):
                if is_of_adapter(name):
                    parameter.copy_(tensors[name_in_adapter_file(cut.model_name(name))])

    def _tensors(self) -> Any:
        return open_tensors(self._file("adapter_model.safetensors", "adapter_model.bin"), _SETTING)

    def _file(self, *names: str) -> str:
        if path := self._repository.file(*names):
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
        unusual += [] if config.bias == "none" else ["bias"]
        unusual += [] if config.init_lora_weights in _LEAVE_THE_BASE else ["init_lora_weights"]
        if unusual:
            raise BadInput(
                f"{_SETTING}: {self._name} has '{unusual[0]}', and only plain LoRA is trained. Merge it into its base "
                "with peft, and tune that model."
            )
        return config

    def _check_settings(self, lora: Lora) -> None:
        config = self.config
        targets = config.target_modules
        same = {
            "rank": lora.rank == config.r,
            "alpha": lora.alpha == config.lora_alpha,
            "targets": set(lora.targets or ()) == (set(targets) if isinstance(targets, set | list) else {targets}),
        }
        if differing := [key for key in same if key in lora.model_fields_set and not same[key]]:
            raise BadInput(f"workload.args.lora.{differing[0]}: that of {self._name} is another. Leave it out.")

    def _check_base(self, job: Job) -> None:
        """A folder and a name on the hub may well be one model, and so may a folder that has moved."""
        theirs, ours = self.config.base_model_name_or_path or "", job.workload.huggingface or ""
        if os.path.isdir(theirs) and os.path.isdir(ours):
            differs = not os.path.samefile(theirs, ours)
        else:
            are_names = theirs and not any(os.path.isabs(name) or name.startswith(".") for name in (theirs, ours))
            differs = bool(are_names) and Path(theirs).name.lower() != Path(ours).name.lower()
        if differs:
            job.refuse(Check.WEIGHTS, f"{_SETTING}: {self._name} was trained on top of {theirs}, and not of {ours}.")
