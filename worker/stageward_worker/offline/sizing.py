"""Finds how much memory each layer takes, by running it once and following the tensors that it makes.

A Hugging Face model runs on fake tensors, which have shapes and no values, so its config is all that is needed.
A Python workload may do anything with its values, so it runs for real, one layer at a time. One that gives a whole
model is first tried on fake tensors.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import psutil
import torch
from torch import nn

from stageward.planner.memory import LayerSize, ModelSize, ParameterSize
from stageward.spec.checks import Check
from stageward.spec.job import Job
from stageward_worker.extras import require
from stageward_worker.private_torch import fake_tensor_mode, fake_tensors, tree_map_only, try_all
from stageward_worker.rank.own_forward.stage_forward import StageForward
from stageward_worker.rank.own_forward.stage_walk import LayerHooks
from stageward_worker.rank.parallel.tensor import TensorGroup, split_layer
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.stages.batch import Batch
from stageward_worker.rank.profiling.layer_probe import marked_copy
from stageward_worker.rank.profiling.meter import Meter, dense_tensors
from stageward_worker.rank.rehearsal.whole_model.find import outline_for_estimate
from stageward_worker.rank.speed.chunks import in_chunks
from stageward_worker.rank.speed.in_place_gradients.modules import adding_gradients_in_place
from stageward_worker.tensors.seeds import Seeds
from stageward_worker.workloads.contract import CheckedWorkload, layer_of
from stageward_worker.workloads.loading import workload_builder
from stageward_worker.workloads.whole.chain import ModelLayer
from stageward_worker.workloads.whole.tensors import Reader
from stageward_worker.workloads.whole.workload import WholeModelWorkload, has_whole_model

_MATMULS = {"mm", "addmm", "addmm_", "_linear_pointwise", "bmm", "baddbmm", "_grouped_mm"}
_FLOPS_FOR_A_BYTE = 8
"""About how many operations of a matrix multiplication take as long as writing one byte of any result."""


class _Model(NamedTuple):
    """What sizing needs of a workload, whether that is in Python or from Hugging Face."""

    layers: Iterator[tuple[nn.Module, object]]
    """Each layer, with a key. Of the layers that have equal keys, only one has to be run."""
    num_layers: int
    batch: tuple[Any, Any]
    loss: Callable[[Any, Any], Any]
    optimizer_bytes: Callable[[str, nn.Parameter], int]
    tied: Mapping[str, str]
    splits: Mapping[str, str]
    chunk_tokens: int


def has_gpu() -> bool:
    return torch.cuda.is_available()


def size_of(job: Job, *, on_gpu: bool) -> ModelSize:
    """Return the sizes of the job's layers, as the first tensor rank has them."""
    try_all()  # That imports torch's compiler too, which is a part of every rank's memory.
    if job.workload.huggingface:
        return _size(job, _fake_language_model(job, on_gpu=on_gpu))
    build = workload_builder(job, Path())
    job = job.model_copy(update={"waive": tuple(Check)})  # Only a job's rehearsal can make the checks.
    source = build()
    if not has_whole_model(source):
        return _size(job, _python_workload(CheckedWorkload(source, job), on_gpu=on_gpu))
    with suppress(Exception):  # It needs values, as a router does. Any other error comes again.
        fake_tensors.require()
        return _size(job, _whole_model(WholeModelWorkload(source, job, read=_fake_reader()), on_gpu=on_gpu))
    return _size(job, _whole_model(WholeModelWorkload(build(), job), on_gpu=on_gpu))


def _size(job: Job, model: _Model) -> ModelSize:
    runtime_bytes = psutil.Process().memory_info().rss
    group = _group_without_peers(job.tensor_parallel.ranks)
    value = model.batch[0]
    measured: dict[object, LayerSize] = {}
    layers = []
    tied_sizes = {}
    has_bf16 = False
    for index, (layer, layer_key) in enumerate(model.layers):
        split_layer(index, layer, model.splits, group)
        key = layer_key, _first_requires_grad(value)
        if key not in measured:
            output, measured[key] = _measure(index, layer, value, job, model)
            value = tree_map_only(torch.Tensor, _detached, output)
        untied_sizes = []
        for name, parameter in layer.named_parameters(str(index)):
            size = _parameter_size(name, parameter, model)
            if name in model.tied:
                tied_sizes[model.tied[name]] = size
            else:
                untied_sizes.append(size)
            if parameter.dtype == torch.bfloat16:
                has_bf16 = True
        untied_sizes += [ParameterSize(_bytes(buffer), 0, 0) for buffer in layer.buffers()]
        layers.append(measured[key]._replace(parameters=ParameterSize.total(untied_sizes)))
    tied = [(_layers_sharing(first_name, model), size) for first_name, size in tied_sizes.items()]
    return ModelSize(layers, tied, runtime_bytes, has_bf16)


def _group_without_peers(ranks: int) -> TensorGroup:
    """Return the tensor group of a first rank whose collectives do nothing."""

    def do_nothing(*_: Any) -> None:
        pass

    communicator = SimpleNamespace(all_reduce=None)
    peers: Any = SimpleNamespace(run=do_nothing, start=do_nothing, wait=do_nothing, communicator=communicator)
    group = TensorGroup(0, ranks)
    group.peers = peers
    return group


def _first_requires_grad(value: Any) -> bool:
    """Whether a layer's first input needs a gradient, which changes what the layer keeps for its backward."""
    tensors = list(dense_tensors(value))
    return bool(tensors) and tensors[0].requires_grad


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _parameter_size(name: str, parameter: nn.Parameter, model: _Model) -> ParameterSize:
    size = _bytes(parameter)
    if not parameter.requires_grad:
        return ParameterSize(size, 0, 0)
    return ParameterSize(size, size, model.optimizer_bytes(name, parameter))


def _layers_sharing(first_name: str, model: _Model) -> tuple[int, ...]:
    return tuple(layer_of(name) for name, first in model.tied.items() if first == first_name)


def _measure(index: int, layer: nn.Module, value: Any, job: Job, model: _Model) -> tuple[Any, LayerSize]:
    """Return a layer's output, and its sizes but for its parameters. The last layer runs with the loss.

    It runs twice, and the second run counts. The first leaves gradients to add to, and fills the layer's caches.
    """
    is_last = index == model.num_layers - 1

    def forward(inputs: tuple[Any, ...], target: Any) -> Any:
        with torch.autocast("cpu", torch.bfloat16, enabled=job.precision == "bf16", cache_enabled=False):
            if isinstance(layer, ModelLayer):
                output = StageForward({index: layer})(inputs, LayerHooks())
            else:
                output = layer(*inputs)
            return model.loss(output, target)[0] if is_last else output

    target = model.batch[1]
    for _ in range(2):
        inputs = tree_map_only(torch.Tensor, torch.clone, value if isinstance(value, tuple) else (value,))
        with _WorkMeter() as meter, adding_gradients_in_place(layer):
            if is_last and model.chunk_tokens:
                output = in_chunks(lambda *chunk: _backward(forward(*chunk)), inputs, target, model.chunk_tokens)
            else:
                output = forward(inputs, target)
            activation_bytes = meter.live
            forward_work = meter.work
            _backward(output)
    return output, LayerSize(
        parameters=ParameterSize(0, 0, 0),
        activations=activation_bytes,
        peak=meter.peak,
        output=sum(map(_bytes, dense_tensors(output))),
        forward_work=forward_work,
        backward_work=meter.work - forward_work,
    )


def _backward(output: Any) -> None:
    tracked = [tensor for tensor in dense_tensors(output) if tensor.requires_grad]
    if tracked:
        torch.autograd.backward(tracked, [torch.ones_like(tensor) for tensor in tracked])


class _WorkMeter(Meter):
    """A meter of memory that also adds up the work that it took to make the tensors."""

    _matmul_flops = 0

    @property
    def work(self) -> int:
        return self._matmul_flops + _FLOPS_FOR_A_BYTE * self.made

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__.partition(".")[0]
        if name == "_grouped_mm":
            func = _fake_grouped_mm
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if name in _MATMULS:
            left = args[1] if "add" in name else args[0]  # `addmm` and `baddbmm` take the addend first.
            self._matmul_flops += 2 * left.numel() * result.shape[-1]
        return result


def _fake_grouped_mm(left: torch.Tensor, right: torch.Tensor, offs: Any = None, *_: Any, **__: Any) -> torch.Tensor:
    """Stand in for the multiplication with all experts at once, which takes fake tensors only in bf16."""
    shape = left.shape[-2], right.shape[-1]
    if left.ndim != right.ndim:
        return left.new_zeros(shape)
    groups = len(offs) if left.ndim == 2 else left.shape[0]
    return left.new_zeros(groups, *shape)


def _fake_language_model(job: Job, *, on_gpu: bool) -> _Model:
    require("transformers", "workload.huggingface")
    from stageward_worker.workloads.huggingface.model.layers import summed_loss
    from stageward_worker.workloads.huggingface.model.pretrained import Pretrained
    from stageward_worker.workloads.huggingface.workload import read_data

    fake_tensors.require()
    model = Pretrained(job)
    mode = fake_tensor_mode()
    args = model.args
    length = args.sequence_length or read_data(job, model).length
    cut = model.cut  # Reading the data may have changed it.
    block_kinds = getattr(cut.model.config, "layer_types", None) or [""] * cut.num_layers
    kinds = ["first", *block_kinds, "last"]

    def optimizer_bytes(_: str, parameter: nn.Parameter) -> int:
        return 2 * _bytes(parameter) if args.optimizer == "adamw" else 0

    def fake(_: str, like: torch.Tensor) -> torch.Tensor:
        with mode:
            return torch.empty(like.shape, dtype=like.dtype) if like.is_meta else like

    with mode:
        tokens = torch.zeros(args.microbatch_size, length, dtype=torch.long)
    lengths = ((length,),) * args.microbatch_size
    layers = (cut.layer(index, fake) for index in range(cut.num_layers))
    tied = {}
    for names in cut.tied_names():
        for name in names:
            tied[name] = names[0]
    return _Model(
        layers=((layer, (repr(layer), kind)) for layer, kind in zip(layers, kinds, strict=False)),
        num_layers=cut.num_layers,
        batch=((tokens, lengths) if cut.has_router_loss else tokens, tokens),
        loss=summed_loss,
        optimizer_bytes=optimizer_bytes,
        tied=tied,
        splits=cut.tensor_rules(job.tensor_parallel.ranks) if job.tensor_parallel.ranks > 1 else {},
        chunk_tokens=model.loss_chunk_tokens(length, on_gpu=on_gpu),
    )


def _fake_reader() -> Reader:
    mode = fake_tensor_mode()

    def read(_: list[str], like: torch.Tensor) -> torch.Tensor:
        with mode:
            return torch.empty(like.shape, dtype=like.dtype)

    return read


def _whole_model(workload: WholeModelWorkload, *, on_gpu: bool) -> _Model:
    device = torch.device("cpu")
    context = RankContext(workload.job, workload, device, Seeds(workload.job.seed, device))
    batch = Batch(step=1, training=True, upload=lambda data: data, read=partial(workload.microbatch, 1))
    workload.adopt(outline_for_estimate(workload, context, batch))
    return _python_workload(workload, on_gpu=on_gpu)


def _python_workload(workload: CheckedWorkload, *, on_gpu: bool) -> _Model:
    def optimizer_bytes(name: str, parameter: nn.Parameter) -> int:
        """Let the workload's optimizer step a copy of the parameter, and return the size of its state."""
        copy = marked_copy(parameter)
        copy.grad = torch.zeros_like(copy) if parameter.grad is None else parameter.grad
        try:
            optimizer = workload.optimizer({name: copy})
        except KeyError:  # It wants certain parameters by name. Most optimizers keep what Adam does.
            return 2 * _bytes(parameter)
        optimizer.step()
        state = list(getattr(optimizer, "state", {}).values())
        return sum(map(_bytes, dense_tensors(state)))

    return _Model(
        layers=((workload.layer(index), index) for index in range(workload.num_layers)),
        num_layers=workload.num_layers,
        batch=workload.microbatch(1, 0),
        loss=workload.loss,
        optimizer_bytes=optimizer_bytes,
        tied=workload.tied,
        splits=workload.tensor_parallel,
        chunk_tokens=workload.loss_chunk_tokens(on_gpu=on_gpu),
    )


def _bytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.itemsize
