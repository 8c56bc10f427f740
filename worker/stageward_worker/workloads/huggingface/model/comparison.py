"""Compares the chain of layers with the model's own forward, loss and backward, on a few tokens.

Both get the same random weights. These are overlapping views of one tensor, so the comparison needs little memory.
"""

import copy
import math
import zlib
from typing import Any, NamedTuple

import torch
from torch import nn

from stageward_worker.workloads.huggingface.model.cut import Cut, fill
from stageward_worker.workloads.huggingface.model.layers import IGNORED, Lengths, summed_loss

_PERIOD = 1_000_003
_SMALL_PARAMETER = 1 << 16
_MAX_OFFSET = 1024
"""Each weight begins at an offset of its own within the one tensor of random values."""
_WIDTH = 6
_LENGTHS = (_WIDTH,), (4,)
_LOGITS_TOLERANCE = 1e-4
_LOSS_TOLERANCE = 1e-5
_GRADIENT_TOLERANCE = 1e-3


class _Result(NamedTuple):
    """What one run gives. The loss and the gradients exist in training mode only."""

    logits: torch.Tensor
    loss: torch.Tensor | None
    gradients: dict[str, torch.Tensor]


def random_values(count: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Return values of the size of weights. They repeat after a while, which is far quicker than drawing them all."""
    period = torch.empty(min(count, _PERIOD), dtype=dtype).uniform_(-0.08, 0.08)
    return period.repeat(math.ceil(count / _PERIOD))[:count]


class Comparison:
    """Runs the whole model and the chain on the same batch, whose second row is padded."""

    def __init__(self, cut: Cut) -> None:
        self._cut = cut
        self._pool = random_values(max(parameter.numel() for parameter in cut.model.parameters()) + _MAX_OFFSET)
        vocabulary = cut.model.get_input_embeddings().weight.shape[0]
        self._tokens = torch.randint(vocabulary, (len(_LENGTHS), _WIDTH))
        self._mask = torch.arange(_WIDTH) < torch.tensor(_LENGTHS)
        self._labels = self._tokens.where(self._mask, IGNORED)
        # Only small parameters, such as the norms', get gradients. Those pass through all the large ones on their way.
        first_block = cut.blocks(cut.model)[0]
        smallest = min(parameter.numel() for parameter in first_block.parameters())
        self._max_trained_numel = max(_SMALL_PARAMETER, smallest)

    def difference(self, *, training: bool) -> str | None:
        """Say how the chain differs from the whole model in this mode, if it does."""
        for key, value in self._cut.model.config.to_dict().items():
            if "layerdrop" in key and value:
                return f"it skips blocks at random, unless workload.args.config sets {key} to 0"
        try:
            with torch.set_grad_enabled(training):
                whole = self._whole(training)
                chain = self._chain(training)
        except Exception as failure:
            return f"its parts do not run alone ({type(failure).__name__}: {failure})"

        # Each test is written as `not error < tolerance`, so that NaN fails it.
        error = _error(whole.logits[self._mask], chain.logits[self._mask])
        if not error < _LOGITS_TOLERANCE:
            mode = "in training" if training else "in evaluation"
            return f"{mode}, its parts in turn give logits that are {error:.2%} off those of the whole"
        if whole.loss is not None:
            error = _error(whole.loss, chain.loss)
            if not error < _LOSS_TOLERANCE:
                return f"its own loss is {error:.2%} off the next token's cross-entropy, with any router's loss"
        floor = 1e-2 * max((float(gradient.norm()) for gradient in whole.gradients.values()), default=0)
        for name, expected in whole.gradients.items():
            error = _error(expected, chain.gradients.get(name, 0), floor)
            if not error < _GRADIENT_TOLERANCE:
                return f"its parts in turn give {name} a gradient that is {error:.2%} off that of the whole"
        return None

    @torch.no_grad()
    def keeps_documents_apart(self) -> bool:
        """Whether the two rows, packed into one, give the logits that they give apart."""
        one_row = self._tokens[self._mask].unsqueeze(0)
        lengths = (_LENGTHS[0] + _LENGTHS[1],)
        output, _ = self._through_layers(one_row, lengths, training=False)
        apart = self._chain(training=False).logits[self._mask]
        return _error(apart, _logits_of(output)[0]) < _LOGITS_TOLERANCE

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
        targets = nn.functional.pad(self._labels[:, 1:], (0, 1), value=IGNORED)
        total, count, *_ = summed_loss(output, targets)
        loss = total / count if training else None
        return _result(_logits_of(output), loss, parameters)

    def _through_layers(
        self, tokens: torch.Tensor, lengths: Lengths, training: bool
    ) -> tuple[Any, dict[str, nn.Parameter]]:
        """Return the chain's output, and its parameters under the names that the whole model gives them."""
        cut = self._cut
        value = (tokens, lengths)
        parameters: dict[str, nn.Parameter] = {}
        for index in range(cut.num_layers):
            layer = self._prepared(cut.layer(index, self._source), training)
            for name, parameter in layer.named_parameters(prefix=str(index)):
                parameters[cut.model_name(name)] = parameter
            if index < cut.num_layers - 1:
                _seed(index)
            value = layer(*value)
        return value, parameters

    def _prepared(self, module: nn.Module, training: bool) -> nn.Module:
        for parameter in module.parameters():
            parameter.requires_grad = parameter.is_floating_point() and parameter.numel() <= self._max_trained_numel
        return module.train(training)

    def _source(self, name: str, like: torch.Tensor) -> torch.Tensor:
        if not like.is_meta:
            return like.clone()
        start = zlib.crc32(self._cut.first_name[name].encode()) % _MAX_OFFSET
        values = self._pool[start : start + like.numel()].view(like.shape)
        is_norm_weight = like.ndim == 1 and name.endswith("weight")
        return values + 1 if is_norm_weight else values


def _logits_of(output: Any) -> torch.Tensor:
    logits: torch.Tensor = output[0] if isinstance(output, tuple) else output
    return logits


def _seed(index: int) -> None:
    """Give a block the same dropout in the whole model as in the chain."""
    torch.default_generator.manual_seed(index)


def _result(logits: torch.Tensor, loss: torch.Tensor | None, parameters: dict[str, nn.Parameter]) -> _Result:
    if loss is not None:
        torch.autograd.backward(loss)
        loss = loss.detach()
    gradients = {name: parameter.grad for name, parameter in parameters.items() if parameter.grad is not None}
    return _Result(logits.detach(), loss, gradients)


def _error(expected: torch.Tensor, actual: Any, floor: float = 0) -> float:
    """Return the relative error. `floor` keeps it small where `expected` is close to zero."""
    return float((actual - expected).norm() / (expected.norm() + floor))
