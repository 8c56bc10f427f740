"""Cuts a causal language model into a chain: the embeddings, each block, and the head.

No architecture is written out here. The model's own code computes the embeddings, the head, and whatever it
passes to its blocks besides the hidden state (masks, rotary angles). That last part depends only on the
batch's shape, because batches are padded on the right, where causal attention needs no mask.
"""

import copy
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from transformers import AutoModelForCausalLM
from transformers.modeling_outputs import BaseModelOutputWithPast

from stageward.errors import BadInput
from stageward_worker.host_to_device import to_device

Source = Callable[[str, torch.Tensor], torch.Tensor]
"""Gives a tensor's value, from the model's own name for it and a stand-in of the right shape and dtype."""
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_TENSOR_SPLITS = (
    dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), "column")
    | dict.fromkeys(("o_proj", "down_proj"), "row")
    | dict.fromkeys(("q_norm", "k_norm"), "partial")
)


class Cut:
    """Holds a model without its weights, and builds any one layer of the chain from it."""

    def __init__(self, config: Any, dtype: torch.dtype) -> None:
        self.model: Any = _without_weights(config, dtype)
        base = self.model.base_model
        weighted = {name: child for name, child in base.named_children() if list(child.parameters())}
        stacks = [name for name, child in weighted.items() if isinstance(child, nn.ModuleList)]
        if len(stacks) != 1:
            raise self.refusal("it is not one stack of blocks")
        self._stack = stacks[0]
        self._blocks: Any = weighted.pop(self._stack)
        self._embeddings = [name for name, child in weighted.items() if isinstance(child, nn.Embedding)]
        self._norms = [name for name in weighted if name not in self._embeddings]
        self._base = next(name for name, child in self.model.named_children() if child is base)
        self.num_layers = len(self._blocks) + 2
        self._arguments = lru_cache(maxsize=16)(self._record_arguments)

        names: dict[int, list[str]] = {}
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            names.setdefault(id(parameter), []).append(name)
        self.first_name = {name: aliases[0] for aliases in names.values() for name in aliases}
        """Maps each of the model's parameter names to the first name of the same parameter."""

    def refusal(self, reason: str) -> BadInput:
        return BadInput(
            f"workload.huggingface: {type(self.model).__name__} cannot be cut into stages, because {reason}. "
            "Choose a model of a supported family, or write a Python workload for this one."
        )

    def skeleton(self, index: int) -> nn.Module:
        """Build a layer whose parameters are on the meta device, and so have no values yet."""
        base = self.model.base_model
        if index == 0:
            absent = {name: nn.Identity() for name in self._norms}
            return _Embeddings(_copy_with(base, {self._stack: nn.ModuleList(), **absent}))
        if index < self.num_layers - 1:
            return _Block(copy.deepcopy(self._blocks[index - 1]), partial(self._block_arguments, index - 1))
        norms = _Norms({name: copy.deepcopy(getattr(base, name)) for name in self._norms})
        return _Head(_copy_with(self.model, {self._base: norms}))

    def layer(self, index: int, source: Source) -> nn.Module:
        return fill(self.skeleton(index), lambda name, like: source(self.model_name(f"{index}.{name}"), like))

    def model_name(self, name: str) -> str:
        """Turn `<layer index>.<name in that layer>` into the model's own name for the tensor."""
        index, _, local = name.split(".", 2)
        if int(index) == self.num_layers - 1:
            return local
        return f"{self._base}.{self._stack}.{int(index) - 1}.{local}" if int(index) else f"{self._base}.{local}"

    def tensor_rules(self, ranks: int) -> dict[str, str]:
        """Return the `tensor_parallel` patterns for blocks in the style of Llama, and refuse any others."""
        names = {name.rpartition(".")[2] for name, _ in self._blocks[0].named_modules()}
        if not names >= {name for name, split in _TENSOR_SPLITS.items() if split != "partial"}:
            raise BadInput(
                f"tensor_parallel.ranks: {type(self.model).__name__} has no separate query, key, value and gate "
                "projections to split. Use one tensor rank, or a model in the style of Llama."
            )
        for key in ("num_attention_heads", "num_key_value_heads"):
            if (heads := getattr(self.model.config, key, None) or ranks) % ranks:
                raise BadInput(
                    f"tensor_parallel.ranks: {ranks} does not divide the model's {key} of {heads}. Change it."
                )
        return {f"*.{name}": split for name, split in _TENSOR_SPLITS.items() if name in names}

    def blocks(self, model: Any) -> nn.ModuleList:
        """Return the blocks of the model, or of a copy of it."""
        return getattr(model.base_model, self._stack)  # type: ignore[no-any-return]

    def _block_arguments(self, block: int, hidden: torch.Tensor) -> Arguments:
        return self._arguments(*hidden.shape[:2], hidden.device)[block]

    @torch.no_grad()
    def _record_arguments(self, batch: int, length: int, device: torch.device) -> list[Arguments]:
        """Find out what the model passes to each block for a batch of this shape, by running it with stand-ins.

        That run is on the host, where the model may read its masks as it likes without waiting for the device.
        """
        recorded: list[Arguments] = []
        base = self.model.base_model
        stand_ins: dict[str, nn.Module] = {name: nn.Identity() for name in self._norms}
        stand_ins |= {name: _Zeros(getattr(base, name).weight) for name in self._embeddings}
        stand_ins[self._stack] = nn.ModuleList(_Recorder(block, recorded) for block in self._blocks)
        with torch._C.DisableTorchFunction():
            _copy_with(base, stand_ins).eval()(input_ids=torch.zeros(batch, length, dtype=torch.long), use_cache=False)
            upload = cache(partial(to_device, device=device))  # Blocks share tensors.
            return recorded if device.type == "cpu" else list(tree_map_only(torch.Tensor, upload, recorded))


class _Embeddings(nn.Module):
    """The chain's first layer: the base model with its blocks and its norms taken out."""

    def __init__(self, part: nn.Module) -> None:
        super().__init__()
        self.part = part

    def forward(self, tokens: torch.Tensor) -> Any:
        # A ready-made mask, which no block is here to use, saves the model from reading the device to make one.
        unused = tokens.new_ones((1, 1, 1, 1), dtype=torch.bool)
        return self.part(input_ids=tokens, attention_mask=unused, use_cache=False).last_hidden_state


class _Block(nn.Module):
    """One transformer block, called with the masks and positions that the whole model would pass it."""

    def __init__(self, part: nn.Module, arguments: Callable[[torch.Tensor], Arguments]) -> None:
        super().__init__()
        self.part, self._arguments = part, arguments

    def forward(self, hidden: torch.Tensor) -> Any:
        args, kwargs = self._arguments(hidden)
        return self.part(hidden, *args, **kwargs)


class _Head(nn.Module):
    """The chain's last layer: the whole model with `_Norms` in place of its base, so that its own code makes logits."""

    def __init__(self, part: nn.Module) -> None:
        super().__init__()
        self.part = part

    def forward(self, hidden: torch.Tensor) -> Any:
        return self.part(inputs_embeds=hidden, use_cache=False).logits


class _Norms(nn.ModuleDict):
    """Takes the place of the base model in the head, and applies only its final norms."""

    def forward(self, *_: Any, inputs_embeds: Any, **__: Any) -> Any:
        for norm in self.values():
            inputs_embeds = norm(inputs_embeds)
        return _BaseOutput(last_hidden_state=inputs_embeds)


class _BaseOutput(BaseModelOutputWithPast):
    """What `_Norms` returns. It adds the fields that some heads, such as GPT-2's, read from their base model."""

    cross_attentions = router_logits = None


class _Zeros(nn.Module):
    """Stands in for an embedding while arguments are recorded. It gives zeros of the right shape, and has no weight."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self._width, self._dtype = weight.shape[1], weight.dtype

    def forward(self, indices: torch.Tensor) -> torch.Tensor:
        return indices.new_zeros((), dtype=self._dtype).expand(*indices.shape, self._width)


class _Recorder(nn.Module):
    """Stands in for a block, and records its arguments. It has the block's public attributes, for the model to read."""

    def __init__(self, block: nn.Module, recorded: list[Arguments]) -> None:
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


def _copy_with(module: nn.Module, children: dict[str, nn.Module]) -> nn.Module:
    """Return a deep copy of the module with these children in place of its own. The config stays shared."""
    memo: dict[int, Any] = {id(getattr(module, name)): child for name, child in children.items()}
    return copy.deepcopy(module, memo | {id(module.config): module.config})


def fill(module: nn.Module, source: Source) -> nn.Module:
    values = {name: source(name, like) for name, like in module.state_dict().items()}
    module.load_state_dict(values, assign=True)
    return module
