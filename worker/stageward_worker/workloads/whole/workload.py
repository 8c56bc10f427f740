"""Presents a workload that has `model()` as one that has a chain of layers."""

import glob
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from stageward.errors import BadInput
from stageward.spec.job import Job
from stageward_worker.private_torch import whole_models
from stageward_worker.workloads.contract import CheckedWorkload
from stageward_worker.workloads.whole.building import lacks_values, leave_flattening_to_torch, without_memory
from stageward_worker.workloads.whole.chain import ModelChain
from stageward_worker.workloads.whole.outline import Outline
from stageward_worker.workloads.whole.tensors import ModelTensors, Reader
from stageward_worker.workloads.whole.weights import WeightFiles

SAVED_AS = "saved_as"
"""The key, in a checkpoint's place in the data, of the names whose export is not simply the model's name."""


def has_whole_model(source: object) -> bool:
    """Whether a workload gives `model()`. One that has a chain may use that name for anything."""
    return hasattr(source, "model") and not hasattr(source, "layer")


class WholeModelWorkload(CheckedWorkload):
    """It has no layers until it is given their outline. Its inputs are a pair of arguments and keyword arguments."""

    model_members = ("model",)
    may_build_in_order = False
    chain: ModelChain

    def __init__(
        self,
        source: Any,
        job: Job,
        make: Callable[[], Any] | None = None,
        device: torch.device | None = None,
        read: Reader | None = None,
    ) -> None:
        """With `read`, the parameters get their values from that, and not from the workload."""
        super().__init__(source, job, make)
        whole_models.require()
        self._patterns = self.tensor_parallel
        weights = getattr(source, "weights", None)
        files = None if weights is None or read else WeightFiles(weights)
        self.model = _build(source, has_memory=not (files or read))
        if files:
            read = _load(self.model, files, job)
        self.tensors = ModelTensors(self.model, device or torch.device("cpu"), read)

    def _read_layers(self) -> tuple[int, Any]:
        return 0, ()

    def adopt(self, outline: Outline) -> None:
        self.chain = ModelChain(self.model, self.tensors, outline, self.job, self.source)
        self.num_layers = len(outline.layers)
        self.layer_names = [layer.name for layer in outline.layers]
        self.tied = self._read_tied(self.chain.tied)
        self.tensor_parallel = self._splits_in_chain()

    def layer(self, index: int) -> nn.Module:
        return self.chain.layer(index)

    def built_again(self) -> CheckedWorkload:
        return WholeModelWorkload(self._make(), self.job, device=self.tensors.device) if self._make else self

    def loss_chunk_tokens(self, *, on_gpu: bool) -> int:
        if super().loss_chunk_tokens(on_gpu=on_gpu):
            raise BadInput("workload: loss_chunk_tokens needs a chain of layers. Remove it, or write the chain.")
        return 0

    def self_check(self) -> list[str]:
        if self.model.training:
            return []
        return ["model() returns a model in evaluation mode, so it trains without dropout. Return model.train()."]

    def microbatch(self, step: int, index: int) -> tuple[Any, Any]:
        inputs, target = super().microbatch(step, index)
        return self._as_call(inputs), target

    def eval_microbatch(self, index: int) -> tuple[Any, Any]:
        inputs, target = super().eval_microbatch(index)
        return self._as_call(inputs), target

    def _as_users(self, parameters: Mapping[str, nn.Parameter]) -> dict[str, nn.Parameter]:
        first_name = self.tensors.first_name
        by_name = {first_name[name.partition(".")[2]]: parameter for name, parameter in parameters.items()}
        return {name: by_name[name] for name in self.tensors.originals if name in by_name}

    def data_position(self, step: int) -> dict[str, Any]:
        irregular = {name: keys for name, keys in self.chain.saved_as.items() if keys != [name.partition(".")[2]]}
        return super().data_position(step) | {SAVED_AS: irregular}

    def exported(self, weights: Iterable[tuple[str, Any]]) -> Iterable[tuple[str, Any]]:
        return under_model_names(weights, self.chain.saved_as)

    def _as_call(self, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if isinstance(inputs, Mapping):
            return (), dict(inputs)
        is_collated_tuple = isinstance(inputs, list) and self._feed and self._feed.collates_by_default
        return (tuple(inputs) if isinstance(inputs, tuple) or is_collated_tuple else (inputs,)), {}

    def _splits_in_chain(self) -> dict[str, str]:
        """Turn the patterns for the model's names into one for each module that they name in the chain."""
        splits = {}
        unmatched = dict(self._patterns)
        for index, layer in enumerate(self.chain.empty_layers):
            for name, _ in layer.named_modules():
                patterns = [pattern for pattern in self._patterns if fnmatchcase(name, pattern)]
                if name and patterns:
                    splits[glob.escape(f"{index}.{name}")] = self._patterns[patterns[0]]
                    unmatched.pop(patterns[0], None)
        for pattern in unmatched:
            raise BadInput(f"workload: tensor_parallel has the pattern '{pattern}', which names no module. Mend it.")
        return splits


def under_model_names(
    weights: Iterable[tuple[str, Any]], saved_as: Mapping[str, list[str]]
) -> Iterator[tuple[str, Any]]:
    """Turn entries of the layers' `state_dict`s into those of the model's."""
    for name, value in weights:
        for key in saved_as.get(name, [name.partition(".")[2]]):
            yield key, value


def _build(source: Any, *, has_memory: bool) -> nn.Module:
    if isinstance(source.model, nn.Module) or not callable(source.model):
        raise BadInput("workload: model should be a method that builds the model, as in 'def model(self): return ...'.")
    model = source.model() if has_memory else without_memory(source.model)
    if not isinstance(model, nn.Module):
        raise BadInput(f"workload: model() should return an nn.Module, not {type(model).__name__}.")
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and (module is model or module.state_dict()):
            raise BadInput(
                f"workload: {name or 'the model'} is TorchScript, whose weights cannot be left to another rank. Return "
                "the model without torch.jit, or write it as a chain of layers."
            )
        if isinstance(module, nn.RNNBase):
            leave_flattening_to_torch(module)
    return model


def _load(model: nn.Module, files: WeightFiles, job: Job) -> Reader:
    """Check the files against the model, and read what has memory, such as its buffers. Return a reader of the rest."""
    stored = {name: value for name, value in model.state_dict(keep_vars=True).items() if torch.is_tensor(value)}
    names: dict[int, list[str]] = {}
    for name, tensor in stored.items():
        names.setdefault(id(tensor), []).append(name)
    files.check_fit(model, list(names.values()), job)
    for aliases in names.values():
        tensor = stored[aliases[0]]
        if not lacks_values(tensor):
            tensor.detach().copy_(files.read(aliases, tensor.dtype))
    return lambda aliases, like: files.read(aliases, like.dtype)
