"""The layers of the chain, each of which wraps a part of the model.

Between them goes the hidden state. Where a row holds several conversations or the model has a router's loss, the
`Lengths` follow it, and after those the logits of all routers so far.

`torch.compile` sees only the model's own parts. If it saw the lengths, it would compile anew for nearly every row.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from stageward_worker.private_torch import without_function_modes
from stageward_worker.tensors.host_to_device import to_device

IGNORED = -100
"""The target of a token that does not count in the loss."""
Lengths = tuple[tuple[int, ...], ...]
"""For each row, the lengths of the documents in it. They are plain numbers, so that no stage has to read the device."""
Call = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional and the keyword arguments that a block gets besides the hidden state."""
Router = tuple[str, int]
"""A module's path within its block, and which of its outputs are the logits."""

_Function = TypeVar("_Function")
never_compiled: Callable[[_Function], _Function] = torch.compiler.disable
_compile_only_callees: Callable[[_Function], _Function] = torch.compiler.disable(recursive=False)


@never_compiled
def is_packed(lengths: Lengths | None) -> bool:
    """Whether any row holds several documents."""
    return any(len(row) > 1 for row in lengths or ())


def positions_of(lengths: Lengths, width: int) -> torch.Tensor:
    """Return positions that begin anew with each document, from which the model masks them off from each other."""
    rows = []
    for row in lengths:
        last_with_padding = width - sum(row[:-1])
        rows.append(torch.cat([torch.arange(length) for length in (*row[:-1], last_with_padding)]))
    return torch.stack(rows)


class Embeddings(nn.Module):
    """The chain's first layer: the base model with its blocks and its norms taken out."""

    def __init__(self, part: nn.Module) -> None:
        super().__init__()
        self.part = part

    @_compile_only_callees
    def forward(self, tokens: torch.Tensor, lengths: Lengths | None = None) -> Any:
        # A ready-made mask, which no block is here to use, saves the model from reading the device to make one.
        options: dict[str, Any] = {"attention_mask": tokens.new_ones((1, 1, 1, 1), dtype=torch.bool)}
        if lengths and is_packed(lengths):
            options["position_ids"] = _make_on_device_of(tokens, lambda: positions_of(lengths, tokens.shape[1]))
        hidden = self.part(input_ids=tokens, use_cache=False, **options).last_hidden_state
        return hidden if lengths is None else (hidden, lengths)


class Block(nn.Module):
    """One transformer block, called with the masks and positions that the whole model would pass it."""

    def __init__(
        self, part: nn.Module, call_for: Callable[[torch.Tensor, Lengths | None], Call], routers: Sequence[Router]
    ) -> None:
        super().__init__()
        self.part = part
        self._call_for = call_for
        self._routers = routers

    @_compile_only_callees
    def forward(self, hidden: torch.Tensor, lengths: Lengths | None = None, *router_logits: torch.Tensor) -> Any:
        args, kwargs = self._call_for(hidden, lengths)
        hidden, new_logits = self._run(hidden, args, kwargs)
        return hidden if lengths is None else (hidden, lengths, *router_logits, *new_logits)

    def _run(self, hidden: torch.Tensor, args: Any, kwargs: Any) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Return the block's output, and the logits of its routers."""
        logits: list[torch.Tensor] = []
        with ExitStack() as hooks:
            for path, index in self._routers:

                def keep_logits(_module: nn.Module, _inputs: Any, output: Any, index: int = index) -> None:
                    logits.append(output[index] if isinstance(output, tuple) else output)

                hooks.enter_context(self.part.get_submodule(path).register_forward_hook(keep_logits))
            hidden = self.part(hidden, *args, **kwargs)
        return hidden, logits


class Head(nn.Module):
    """The chain's last layer: the whole model with `FinalNorms` as its base, so that its own code makes logits.

    With routers, it returns their loss too, weighted as the config says.
    """

    def __init__(self, part: Any) -> None:
        super().__init__()
        self.part = part

    @_compile_only_callees
    def forward(self, hidden: torch.Tensor, lengths: Lengths | None = None, *router_logits: torch.Tensor) -> Any:
        if not (router_logits and lengths):
            return self.part(inputs_embeds=hidden, use_cache=False).logits
        width = router_logits[0].shape[:-1].numel() // len(lengths)  # `hidden` may be only a chunk of the rows.
        mask = _make_on_device_of(hidden, lambda: torch.arange(width) < torch.tensor([[sum(row)] for row in lengths]))
        # The model passes a keyword that it does not know, `routed`, on to its base, which is `FinalNorms`.
        output = self.part(inputs_embeds=hidden, attention_mask=mask, routed=router_logits, use_cache=False)
        return output.logits, self.part.config.router_aux_loss_coef * output.aux_loss


class FinalNorms(nn.ModuleDict):
    """Takes the place of the base model in the head, and applies only its final norms."""

    def forward(self, *_: Any, inputs_embeds: Any, routed: Any = None, **__: Any) -> Any:
        for norm in self.values():
            inputs_embeds = norm(inputs_embeds)
        output = _BaseOutput(last_hidden_state=inputs_embeds)
        output.router_logits = routed
        return output


class _BaseOutput(BaseModelOutputWithPast):
    """What `FinalNorms` returns. It adds the fields that some heads, such as GPT-2's, read from their base model."""

    cross_attentions = None
    router_logits = None


def summed_loss(output: Any, target: torch.Tensor) -> tuple[Any, ...]:
    """Return the loss of the head's output as a workload does. The routers' loss counts once for each target."""
    logits, router_loss = output if isinstance(output, tuple) else (output, None)
    total = nn.functional.cross_entropy(logits.flatten(0, 1).float(), target.flatten(), reduction="sum")
    count = (target != IGNORED).sum()
    if router_loss is None:
        return total, count
    return total + router_loss * count, count, {"router_loss": router_loss * count}


@never_compiled
def _make_on_device_of(other: torch.Tensor, make: Callable[[], torch.Tensor]) -> torch.Tensor:
    """Make a tensor on the host, and send it to the other's device without waiting."""
    with without_function_modes():
        return make() if other.device.type == "cpu" else to_device(make(), other.device)
