"""Finds how much memory each layer takes, by running it once and following the tensors that it makes.

A Hugging Face model runs on fake tensors, which have shapes and no values, so its config is all that is needed.
A Python workload may do anything with its values, so it runs for real, one layer at a time.
"""

from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import psutil
import torch
from torch import nn

from stageward.planner.memory import LayerSize, ModelSize, ParameterSize
from stageward.spec.job import Job
from stageward_worker.extras import require
from stageward_worker.private_torch import fake_tensor_mode, fake_tensors, tree_map_only, try_all
from stageward_worker.rank.parallel.tensor import TensorGroup, split_layer
from stageward_worker.rank.profiling.meter import Meter, dense_tensors
from stageward_worker.rank.speed.chunks import in_chunks
from stageward_worker.rank.speed.in_place_gradients.modules import adding_gradients_in_place
from stageward_worker.workloads.contract import layer_of
from stageward_worker.workloads.loading import load_workload

_PRODUCTS = {"mm", "addmm", "addmm_", "_linear_pointwise", "bmm", "baddbmm", "_grouped_mm"}
_FLOPS_FOR_A_BYTE = 8
"""About how many operations of a matrix product take as long as writing one byte of any result."""


class _Subject(NamedTuple):
    """What is needed of a workload of either kind."""

    layers: Iterator[tuple[nn.Module, object]]
    """Each layer, and something that is equal for layers that need not both be run."""
    num_layers: int
    batch: tuple[Any, Any]
    loss: Callable[[Any, Any], Any]
    optimizer_bytes: Callable[[nn.Parameter], int]
    tied: Mapping[str, str]
    splits: Mapping[str, str]
    chunk_tokens: int


def has_gpu() -> bool:
    return torch.cuda.is_available()


def size_of(job: Job, *, on_gpu: bool) -> ModelSize:
    try_all()  # That imports torch's compiler too, which is a part of every rank's memory.
    subject = (_fake_language_model if job.workload.huggingface else _python_workload)(job, on_gpu=on_gpu)
    runtime = psutil.Process().memory_info().rss
    group = TensorGroup(0, job.tensor_parallel.ranks)
    nothing: Any = lambda *_: None  # noqa: E731
    group.peers = SimpleNamespace(
        run=nothing, start=nothing, wait=nothing, communicator=SimpleNamespace(all_reduce=None)
    )  # type: ignore[assignment]
    value, known, layers, tied = subject.batch[0], dict[object, LayerSize](), [], {}
    in_bf16 = False
    for index, (layer, form) in enumerate(subject.layers):
        split_layer(index, layer, subject.splits, group)
        key = form, [tensor.requires_grad for tensor in dense_tensors(value)][:1] == [True]
        if key not in known:
            output, known[key] = _run(layer, value, job, subject if index == subject.num_layers - 1 else None)
            value = tree_map_only(torch.Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), output)
        own = []
        for name, parameter in layer.named_parameters(str(index)):
            is_trained = parameter.requires_grad
            size = ParameterSize(
                _bytes(parameter),
                _bytes(parameter) * is_trained,
                subject.optimizer_bytes(parameter) if is_trained else 0,
            )
            if name in subject.tied:
                tied[subject.tied[name]] = size
            else:
                own.append(size)
        own += [ParameterSize(_bytes(buffer), 0, 0) for buffer in layer.buffers()]
        in_bf16 |= any(parameter.dtype == torch.bfloat16 for parameter in layer.parameters())
        layers.append(known[key]._replace(parameters=ParameterSize.total(own)))
    users = {first: tuple(layer_of(name) for name in subject.tied if subject.tied[name] == first) for first in tied}
    return ModelSize(layers, [(users[first], size) for first, size in tied.items()], runtime, in_bf16)


def _run(layer: nn.Module, value: Any, job: Job, with_loss: _Subject | None) -> tuple[Any, LayerSize]:
    """Run a forward and a backward twice. The first leaves gradients to add to, and fills the layer's caches."""

    def forward(inputs: tuple[Any, ...], target: Any) -> Any:
        with torch.autocast("cpu", torch.bfloat16, enabled=job.precision == "bf16", cache_enabled=False):
            return with_loss.loss(layer(*inputs), target)[0] if with_loss else layer(*inputs)

    for _ in range(2):
        inputs = tree_map_only(torch.Tensor, torch.clone, value if isinstance(value, tuple) else (value,))
        with _WorkMeter() as meter, adding_gradients_in_place(layer):
            if with_loss and (tokens := with_loss.chunk_tokens):
                output = in_chunks(lambda *chunk: _backward(forward(*chunk)), inputs, with_loss.batch[1], tokens)
            else:
                output = forward(inputs, with_loss.batch[1] if with_loss else None)
            kept, forward_work = meter.live, meter.work
            _backward(output)
    message = sum(map(_bytes, dense_tensors(output)))
    return output, LayerSize(ParameterSize(0, 0, 0), kept, meter.peak, message, forward_work, meter.work - forward_work)


def _backward(output: Any) -> None:
    if tracked := [tensor for tensor in dense_tensors(output) if tensor.requires_grad]:
        torch.autograd.backward(tracked, [torch.ones_like(tensor) for tensor in tracked])


class _WorkMeter(Meter):
    """Also adds up the work that it took to make the tensors."""

    _products = 0

    @property
    def work(self) -> int:
        return self._products + _FLOPS_FOR_A_BYTE * self.made

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__.partition(".")[0]
        result = super().__torch_dispatch__(_grouped_product if name == "_grouped_mm" else func, types, args, kwargs)
        if name in _PRODUCTS:
            self._products += 2 * args["add" in name].numel() * result.shape[-1]
        return result


def _grouped_product(left: torch.Tensor, right: torch.Tensor, offs: Any = None, *_: Any, **__: Any) -> torch.Tensor:
    """Stand in for the product of all experts at once, which takes fake tensors only in bf16."""
    groups = (len(offs),) if left.ndim == right.ndim == 2 else left.shape[:1] if left.ndim == right.ndim else ()
    return left.new_zeros(*groups, left.shape[-2], right.shape[-1])


def _fake_language_model(job: Job, *, on_gpu: bool) -> _Subject:
    require("transformers", "workload.huggingface")
    from stageward_worker.workloads.huggingface.model.layers import summed_loss
    from stageward_worker.workloads.huggingface.model.pretrained import Pretrained
    from stageward_worker.workloads.huggingface.workload import read_data

    fake_tensors.require()
    model, mode = Pretrained(job), fake_tensor_mode()
    length = model.args.sequence_length or read_data(job, model).length
    cut, args = model.cut, model.args
    kinds = ["first", *(getattr(cut.model.config, "layer_types", None) or [""] * cut.num_layers), "last"]

    def fake(_: str, like: torch.Tensor) -> torch.Tensor:
        with mode:
            return torch.empty(like.shape, dtype=like.dtype) if like.is_meta else like

    with mode:
        tokens = torch.zeros(args.microbatch_size, length, dtype=torch.long)
    lengths = ((length,),) * args.microbatch_size
    layers = (cut.layer(index, fake) for index in range(cut.num_layers))
    return _Subject(
        layers=((layer, (repr(layer), kind)) for layer, kind in zip(layers, kinds, strict=False)),
        num_layers=cut.num_layers,
        batch=((tokens, lengths) if cut.has_router_loss else tokens, tokens),
        loss=summed_loss,
        optimizer_bytes=lambda parameter: 2 * _bytes(parameter) * (args.optimizer == "adamw"),
        tied={name: names[0] for names in cut.tied_names() for name in names},
        splits=cut.tensor_rules(job.tensor_parallel.ranks) if job.tensor_parallel.ranks > 1 else {},
        chunk_tokens=model.loss_chunk_tokens(length, on_gpu=on_gpu),
    )


def _python_workload(job: Job, *, on_gpu: bool) -> _Subject:
    workload = load_workload(job)

    def optimizer_bytes(parameter: nn.Parameter) -> int:
        copy = nn.Parameter(parameter.detach().clone())
        copy.grad = torch.zeros_like(copy) if parameter.grad is None else parameter.grad
        try:
            optimizer = workload.optimizer({"0.weight": copy})
        except KeyError:  # It wants certain parameters by name. Most optimizers keep what Adam does.
            return 2 * _bytes(parameter)
        optimizer.step()
        return sum(map(_bytes, dense_tensors(list(getattr(optimizer, "state", {}).values()))))

    layers = ((workload.layer(index), index) for index in range(workload.num_layers))
    batch = workload.microbatch(1, 0)
    return _Subject(
        layers,
        workload.num_layers,
        batch,
        workload.loss,
        optimizer_bytes,
        workload.tied,
        workload.tensor_parallel,
        workload.loss_chunk_tokens(on_gpu=on_gpu),
    )


def _bytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.itemsize
