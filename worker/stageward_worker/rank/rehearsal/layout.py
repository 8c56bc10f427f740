"""Checks that the model can be laid out over the job's ranks: its shared parameters, and those that are cut up."""

import weakref

import torch
from torch import nn

from stageward.errors import BadInput
from stageward_worker.rank.comm.messages import Buffer
from stageward_worker.rank.parallel.tensor import matches
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.model.building import tied_parameter
from stageward_worker.rank.pipeline.stages.batch import Batch
from stageward_worker.rank.rehearsal.elementwise import check_elementwise
from stageward_worker.rank.rehearsal.tensor_split import check_split
from stageward_worker.workloads.contract import layer_of


class LayoutCheck:
    """Is given the layers in order, on all ranks of a tensor group at once."""

    def __init__(self, context: RankContext, batch: Batch) -> None:
        self._context = context
        self._batch = batch
        self._tied = context.workload.tied
        self._unmatched_patterns = set(context.workload.tensor_parallel)
        self._has_trainable = False
        self._seen: dict[int, tuple[weakref.ref[torch.Tensor], str]] = {}
        """Each parameter so far and its name, by id. A later one may get the id of one that has been freed."""
        self._first_of_tied: dict[str, tuple[str, object]] = {}
        """For each group of tied parameters, the name of the first that was seen, and its shape and dtype."""

    def check_layer(self, index: int, layer: nn.Module, source: Buffer | None) -> None:
        """`source` is the output of the layer before."""
        context = self._context
        self._check_shared_parameters(index, layer)
        self._check_tied_shapes(index, layer)
        patterns = {pattern for *_, pattern in matches(index, layer, context.workload.tensor_parallel)}
        self._unmatched_patterns -= patterns
        if patterns:
            check_split(index, layer, source, context, self._batch)
        replicas = context.job.data_parallel
        if patterns or (replicas.ranks > 1 and replicas.sharding == "allgather"):
            named = layer.named_parameters(prefix=str(index))
            check_elementwise(context, {name: parameter for name, parameter in named if parameter.requires_grad})

    def finish(self) -> None:
        """Refuse what shows only once all layers have been seen."""
        if self._unmatched_patterns:
            pattern = min(self._unmatched_patterns)
            raise BadInput(f"workload: tensor_parallel has the pattern '{pattern}', which names no module. Mend it.")
        if not self._has_trainable:
            raise BadInput("workload: no layer has a parameter that requires a gradient, so there is nothing to train.")

    def _check_shared_parameters(self, index: int, layer: nn.Module) -> None:
        """Refuse a parameter that two layers share without `tied` saying so, as it would become two across a cut."""
        for name, parameter in layer.named_parameters(prefix=str(index)):
            self._has_trainable |= parameter.requires_grad
            if id(parameter) in self._seen:
                reference, earlier = self._seen[id(parameter)]
                are_tied = self._tied.get(name, name) == self._tied.get(earlier, earlier)
                if reference() is parameter and not are_tied:
                    raise BadInput(
                        f"workload: {earlier} and {name} are one parameter, but 'tied' does not say so. "
                        f'Add ["{earlier}", "{name}"] to it.'
                    )
            self._seen[id(parameter)] = weakref.ref(parameter), name

    def _check_tied_shapes(self, index: int, layer: nn.Module) -> None:
        for name, group in self._tied.items():
            if layer_of(name) != index:
                continue
            parameter = tied_parameter(layer, name)
            actual = (list(parameter.shape), parameter.dtype)
            other, expected = self._first_of_tied.setdefault(group, (name, actual))
            if actual != expected:
                raise BadInput(f"workload: {other} and {name} are tied, but differ: {expected} and {actual}.")
