"""Holds the chain of layers against the model's own forward, loss and backward, on a few tokens.

Both get the same random weights. These are overlapping views of one tensor, so the comparison needs little memory.
"""

import copy
import zlib
from typing import Any, NamedTuple

import torch
from torch import nn

from stageward_worker.workloads.huggingface.model.cut import Cut, fill
from stageward_worker.workloads.huggingface.model.layers import IGNORED, Lengths, summed_loss

_PERIOD = 1_000_003
_SMALL_PARAMETER = 1 << 16
_LENGTHS = (6,), (4,)
_TOLERANCE, _GRADIENT_TOLERANCE = 1e-4, 1e-3


class _Result(NamedTuple):
    """The loss and the gradients exist in training mode only."""

    logits: torch.Tensor
    loss: torch.Tensor | None
    gradients: dict[str, torch.Tensor]


def random_values(count: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Return values of the size of weights. They repeat after a while, which is far quicker than drawing them all."""
    return torch.empty(min(count, _PERIOD), dtype=dtype).uniform_(-0.08, 0.08).repeat(-(-count // _PERIOD))[:count]


class Comparison:
    """Runs the whole model and the chain on the same batch, whose second row is padded."""

    def __init__(self, cut: Cut) -> None:
        self._cut = cut
        self._pool = random_values(max(parameter.numel() for parameter in cut.model.parameters()) + 1024)
        self._tokens = torch.randint(cut.model.get_input_embeddings().weight.shape[0], (2, _LENGTHS[0][0]))
        self._mask = torch.arange(_LENGTHS[0][0]) < torch.tensor(_LENGTHS)
        self._labels = self._tokens.where(self._mask, IGNORED)
        # The gradients of the small parameters, such as the norms', pass through all the large ones on their way.
        self._largest_graded = max(_SMALL_PARAMETER, min(p.numel() for p in cut.blocks(cut.model)[0].parameters()))

    def difference(self, *, training: bool) -> str | None:
        """Say how the chain differs from the whole model in this mode, if it does."""
        config, mode = self._cut.model.config.to_dict(), "in training" if training else "in evaluation"
        if skipping := [key for key, value in config.items() if "layerdrop" in key and value]:
            return f"it skips blocks at random, unless workload.args.config sets {skipping[0]} to 0"
        try:
            with torch.set_grad_enabled(training):
                whole, chain = self._whole(training), self._chain(training)
        except Exception as failure:
            return f"its parts do not run alone ({type(failure).__name__}: {failure})"
        if not (error := _error(whole.logits[self._mask], chain.logits[self._mask])) < _TOLERANCE:
            return f"{mode}, its parts in turn give logits that are {error:.2%} off those of the whole"
        if whole.loss is not None and not (error := _error(whole.loss, chain.loss)) < _TOLERANCE / 10:
            return f"its own loss is {error:.2%} off the next token's cross-entropy, with any router's loss"
        floor = 1e-2 * max((float(gradient.norm()) for gradient in whole.gradients.values()), default=0)
        for name, expected in whole.gradients.items():
            if not (error := _error(expected, chain.gradients.get(name, 0), floor)) < _GRADIENT_TOLERANCE:
                return f"its parts in turn give {name} a gradient that is {error:.2%} off that of the whole"
        return None

    @torch.no_grad()
    def keeps_documents_apart(self) -> bool:
        """Whether the two rows, packed into one, give the logits that they give apart."""
        packed = self._through_layers(self._tokens[self._mask][None], (sum(_LENGTHS, ()),), training=False)[0]
        logits = packed[0] if isinstance(packed, tuple) else packed
        return _error(self._chain(training=False).logits[self._mask], logits[0]) < _TOLERANCE

    def _whole(self, training: bool) -> _Result:
        model: Any = self._prepared(fill(copy.deepcopy(self._cut.model), self._source), training)
        for index, block in enumerate(self._cut.blocks(model), start=1):
            block.register_forward_pre_hook(lambda *_, index=index: _seed(index))
        _seed(0)
        labels = self._labels if training else None
        output = model(input_ids=self._tokens, attention_mask=self._mask.long(), labels=labels, use_cache=False)
        return _result(output.logits, output.loss, dict(model.named_parameters()))

    def _chain(self, training: bool) -> _Result:
        output, parameters = self._through_layers(self._tokens, _LENGTHS, training)
        total, count, *_ = summed_loss(output, nn.functional.pad(self._labels[:, 1:], (0, 1), value=IGNORED))
        logits = output[0] if isinstance(output, tuple) else output
        return _result(logits, total / count if training else None, parameters)

    def _through_layers(
        self, tokens: torch.Tensor, lengths: Lengths, training: bool
    ) -> tuple[Any, dict[str, nn.Parameter]]:
        cut, value = self._cut, (tokens, lengths)
        parameters: dict[str, nn.Parameter] = {}
        for index in range(cut.num_layers):
            layer = self._prepared(cut.layer(index, self._source), training)
            parameters |= {cut.model_name(name): p for name, p in layer.named_parameters(str(index))}
            if index < cut.num_layers - 1:
                _seed(index)
            value = layer(*value)
        return value, parameters

    def _prepared(self, module: nn.Module, training: bool) -> nn.Module:
        for parameter in module.parameters():
            parameter.requires_grad = parameter.is_floating_point() and parameter.numel() <= self._largest_graded
        return module.train(training)

    def _source(self, name: str, like: torch.Tensor) -> torch.Tensor:
        if not like.is_meta:
            return like.clone()
        start = zlib.crc32(self._cut.first_name[name].encode()) % 1024
        values = self._pool[start : start + like.numel()].view(like.shape)
        return values + 1 if like.ndim == 1 and name.endswith("weight") else values


def _seed(index: int) -> None:
    """Give a block the same dropout in the whole model as in the chain."""
    torch.default_generator.manual_seed(index)


def _result(logits: torch.Tensor, loss: torch.Tensor | None, parameters: dict[str, nn.Parameter]) -> _Result:
    if loss is not None:
        torch.autograd.backward(loss)
    gradients = {name: parameter.grad for name, parameter in parameters.items() if parameter.grad is not None}
    return _Result(logits.detach(), loss if loss is None else loss.detach(), gradients)


def _error(expected: torch.Tensor, actual: Any, floor: float = 0) -> float:
    return float((actual - expected).norm() / (expected.norm() + floor))
