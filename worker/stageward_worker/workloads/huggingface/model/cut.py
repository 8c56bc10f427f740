"""Cuts a causal language model into a chain: the embeddings, each block, and the head.

No architecture is written out here. The model's own code computes the embeddings, the head, and whatever it
passes to its blocks besides the hidden state (masks, rotary angles). That last part depends only on the
batch's shape and on where packed documents begin, because batches are padded on the right, where causal attention needs
no mask.
"""

import copy
import re
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from stageward.errors import BadInput
from stageward.spec.finetuning import Lora
from stageward_worker.private_torch import tree_map_only, without_function_modes
from stageward_worker.tensors.host_to_device import to_device
from stageward_worker.workloads.huggingface.model.adapter import add_adapter
from stageward_worker.workloads.huggingface.model.layers import (
    Block,
    Call,
    Embeddings,
    FinalNorms,
    Head,
    Lengths,
    Router,
    is_packed,
    never_compiled,
    positions_of,
)

TensorSource = Callable[[str, torch.Tensor], torch.Tensor]
"""Gives a tensor's value, from the model's own name for it and a stand-in of the right shape and dtype."""

_TENSOR_SPLITS = {
    "q_proj": "column",
    "k_proj": "column",
    "v_proj": "column",
    "gate_proj": "column",
    "up_proj": "column",
    "o_proj": "row",
    "down_proj": "row",
    "q_norm": "partial",
    "k_norm": "partial",
}


class Cut:
    """Holds a model without its weights, and builds any one layer of the chain from it."""

    def __init__(self, config: Any, dtype: torch.dtype, lora: Lora | None = None, initial_config: Any = None) -> None:
        """`initial_config` is peft's config of the adapter that `lora` starts from, if any."""
        self.model: Any = _without_weights(config, dtype)
        self.dtype = dtype
        self.vocabulary = len(self.model.get_input_embeddings().weight)
        self.has_router_loss = bool(getattr(config, "output_router_logits", False))
        base = self.model.base_model
        children = {name: child for name, child in base.named_children() if list(child.parameters())}
        stacks = [name for name, child in children.items() if isinstance(child, nn.ModuleList)]
        if len(stacks) != 1:
            raise self.refusal("it is not one stack of blocks")
        self._stack_name = stacks[0]
        self._blocks: Any = children.pop(self._stack_name)
        self._embedding_names = [name for name, child in children.items() if isinstance(child, nn.Embedding)]
        self._norm_names = [name for name in children if name not in self._embedding_names]
        self._base_name = next(name for name, child in self.model.named_children() if child is base)
        self.num_layers = len(self._blocks) + 2
        self._calls = lru_cache(maxsize=16)(self._record_calls)
        self._recording = cache(self._make_recording)
        for name, parameter in self.model.named_parameters():
            if self.stays_float32(name):
                parameter.data = parameter.data.float()
        self.adapter_config: Any = add_adapter(self.model, self._blocks, lora, initial_config) if lora else None
        self.first_name = _first_names(self.model)
        """Maps each of the model's parameter names to the first name of the same parameter."""

    def refusal(self, reason: str) -> BadInput:
        """Return the error for a model that cannot be cut."""
        return BadInput(
            f"workload.huggingface: {type(self.model).__name__} cannot be cut into stages, because {reason}. "
            "Choose a model of a supported family, or write a Python workload for this one."
        )

    def stays_float32(self, name: str) -> bool:
        """Whether `from_pretrained` would keep a parameter in float32, whatever the model's dtype."""
        modules = self.model._keep_in_fp32_modules_strict or ()
        return any(re.search(rf"(^|\.){module}(\.|$)", name) for module in modules)

    def tied_names(self) -> list[list[str]]:
        """Return the lists of names in the chain that are one parameter."""
        groups: dict[str, list[str]] = {}
        for index in (0, self.num_layers - 1):
            for name, _ in self.skeleton(index).named_parameters(prefix=str(index)):
                groups.setdefault(self.first_name[self.model_name(name)], []).append(name)
        tied = [names for names in groups.values() if len(names) > 1]
        model_aliases = [name for name, first in self.first_name.items() if name != first]
        chain_alias_count = sum(len(names) - 1 for names in tied)
        if len(model_aliases) != chain_alias_count:
            raise self.refusal("its blocks share parameters")
        return tied

    def skeleton(self, index: int) -> nn.Module:
        """Build a layer whose parameters are on the meta device, and so have no values yet."""
        base = self.model.base_model
        if index == 0:
            stand_ins: dict[str, nn.Module] = {name: nn.Identity() for name in self._norm_names}
            stand_ins[self._stack_name] = nn.ModuleList()
            return Embeddings(self._base_with(stand_ins))
        if index < self.num_layers - 1:
            block = copy.deepcopy(self._blocks[index - 1])
            return Block(block, partial(self._call_for, index - 1), self._routers_of(block))
        norms = FinalNorms({name: copy.deepcopy(getattr(base, name)) for name in self._norm_names})
        return Head(_copy_with(self.model, {self._base_name: norms}))

    def layer(self, index: int, source: TensorSource) -> nn.Module:
        """Build a layer with the values that `source` gives."""
        return fill(self.skeleton(index), lambda name, like: source(self.model_name(f"{index}.{name}"), like))

    def model_name(self, name: str) -> str:
        """Turn `<layer index>.part.<name in that part>` into the model's own name for the tensor."""
        prefix, _, name_in_part = name.split(".", 2)
        index = int(prefix)
        if index == 0:
            return f"{self._base_name}.{name_in_part}"
        if index == self.num_layers - 1:
            return name_in_part
        return f"{self._base_name}.{self._stack_name}.{index - 1}.{name_in_part}"

    def tensor_rules(self, ranks: int) -> dict[str, str]:
        """Return the `tensor_parallel` patterns for blocks in the style of Llama, and refuse any others."""
        self._check_splittable(ranks)
        rules = {}
        for name, module in self._blocks.named_modules():
            split = _TENSOR_SPLITS.get(name.rpartition(".")[2])
            if not split:
                continue
            block, _, path = name.partition(".")
            pattern = f"{int(block) + 1}.part.{path}"
            if hasattr(module, "base_layer"):
                # A column split divides the outputs, which `lora_B` makes. A row split divides `lora_A`'s inputs.
                matrix = "lora_B" if split == "column" else "lora_A"
                rules[f"{pattern}.base_layer"] = split
                rules[f"{pattern}.{matrix}.*"] = split
            else:
                rules[pattern] = split
        return rules

    def blocks(self, model: Any) -> nn.ModuleList:
        """Return the blocks of the model, or of a copy of it."""
        return getattr(model.base_model, self._stack_name)  # type: ignore[no-any-return]

    def _check_splittable(self, ranks: int) -> None:
        present = {name.rpartition(".")[2] for name, _ in self._blocks[0].named_modules()}
        required = {name for name, split in _TENSOR_SPLITS.items() if split != "partial"}
        if not required <= present:
            raise BadInput(
                f"tensor_parallel.ranks: {type(self.model).__name__} has no separate query, key, value and gate "
                "projections to split. Use one tensor rank, or a model in the style of Llama."
            )
        for key in ("num_attention_heads", "num_key_value_heads"):
            heads = getattr(self.model.config, key, None)
            if heads and heads % ranks:
                raise BadInput(
                    f"tensor_parallel.ranks: {ranks} does not divide the model's {key} of {heads}. Change it."
                )

    def _routers_of(self, block: nn.Module) -> list[Router]:
        """Return the block's modules whose outputs the model records as the routers' logits."""
        if not self.has_router_loss:
            return []
        # The model gives either the routers' class, or an `OutputRecorder` that has it and says more.
        recorder = (self.model._can_record_outputs or {}).get("router_logits")
        router_class = getattr(recorder, "target_class", recorder)
        if not isinstance(router_class, type):
            return []
        layer_name = (getattr(recorder, "layer_name", None) or "").strip(".")
        output_index = getattr(recorder, "index", 1)
        routers = []
        for path, module in block.named_modules():
            if isinstance(module, router_class) and layer_name in path:
                routers.append((path, output_index))
        return routers

    def _base_with(self, children: dict[str, nn.Module]) -> nn.Module:
        """Return a copy of the base model that has no blocks of its own, and so records nothing of their routers."""
        base: Any = _copy_with(self.model.base_model, children)
        if self.has_router_loss:
            base.config = copy.deepcopy(base.config)
            base.config.output_router_logits = False
        return base  # type: ignore[no-any-return]

    @never_compiled
    def _call_for(self, block: int, hidden: torch.Tensor, lengths: Lengths | None) -> Call:
        """Return the arguments, besides the hidden state, that the whole model would pass to a block."""
        batch, length = hidden.shape[:2]
        packed_lengths = lengths if is_packed(lengths) else None
        return self._calls(batch, length, packed_lengths, hidden.device)[block]

    def _make_recording(self) -> tuple[nn.Module, list[Call]]:
        """Return a base model that computes next to nothing, and the list to which it adds each block's arguments."""
        recorded: list[Call] = []
        base = self.model.base_model
        stand_ins: dict[str, nn.Module] = {name: nn.Identity() for name in self._norm_names}
        stand_ins |= {name: _Zeros(getattr(base, name).weight) for name in self._embedding_names}
        stand_ins[self._stack_name] = nn.ModuleList(_Recorder(block, recorded) for block in self._blocks)
        return self._base_with(stand_ins).eval(), recorded

    @torch.no_grad()
    def _record_calls(self, batch: int, length: int, lengths: Lengths | None, device: torch.device) -> list[Call]:
        """Find out what the model passes to each block for a batch of this shape, by running it with stand-ins.

        That run is on the host, where the model may read its masks as it likes without waiting for the device.
        """
        with without_function_modes():
            base, recorded = self._recording()
            recorded.clear()
            packing = {"position_ids": positions_of(lengths, length)} if lengths else {}
            base(input_ids=torch.zeros(batch, length, dtype=torch.long), use_cache=False, **packing)
            if device.type == "cpu":
                return list(recorded)
            upload = cache(partial(to_device, device=device))  # A tensor that blocks share is copied once.
            return list(tree_map_only(torch.Tensor, upload, recorded))


class _Zeros(nn.Module):
    """Stands in for an embedding while arguments are recorded. It gives zeros of the right shape, and has no weight."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self._width = weight.shape[1]
        self._dtype = weight.dtype

    def forward(self, indices: torch.Tensor) -> torch.Tensor:
        return indices.new_zeros((), dtype=self._dtype).expand(*indices.shape, self._width)


class _Recorder(nn.Module):
    """Stands in for a block, and records its arguments. It has the block's public attributes, for the model to read."""

    def __init__(self, block: nn.Module, recorded: list[Call]) -> None:
        super().__init__()
        vars(self).update((key, value) for key, value in vars(block).items() if not key.startswith("_"))
        self._recorded = recorded

    def forward(self, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._recorded.append((args, kwargs))
        return hidden


def _without_weights(config: Any, dtype: torch.dtype) -> Any:
    """Build the model with its parameters on the meta device. Buffers are real, as they come from the config alone."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    return model.train()


def _first_names(model: nn.Module) -> dict[str, str]:
    names_by_parameter: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names_by_parameter.setdefault(id(parameter), []).append(name)
    first_names: dict[str, str] = {}
    for names in names_by_parameter.values():
        first_names |= dict.fromkeys(names, names[0])
    return first_names


def _copy_with(module: nn.Module, children: dict[str, nn.Module]) -> nn.Module:
    """Return a deep copy of the module with these children in place of its own. The config stays shared."""
    memo: dict[int, Any] = {id(getattr(module, name)): child for name, child in children.items()}
    return copy.deepcopy(module, memo | {id(module.config): module.config})


def fill(module: nn.Module, source: TensorSource) -> nn.Module:
    """Give each of the module's parameters and stored buffers the value that `source` has for it."""
    values = {name: source(name, like) for name, like in module.state_dict().items()}
    module.load_state_dict(values, assign=True)
    return module
