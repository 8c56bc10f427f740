"""A rank's part of the model: its stages, their parameters, and the optimizer that updates them."""

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import nn

from stageward.errors import BadInput
from stageward.schema import suggest
from stageward_proto import control_pb2 as pb
from stageward_worker.rank import data_access
from stageward_worker.rank.parallel.buckets import Bucket, Shard, plan_buckets, shards_of
from stageward_worker.rank.parallel.tensor import Splits, split_layer
from stageward_worker.rank.pipeline import gradients
from stageward_worker.rank.pipeline.casts import WeightCasts
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.stage import Stage
from stageward_worker.rank.state.pieces import Place
from stageward_worker.workloads.contract import layer_of

# A step with no terms, and a resumed schedule, step the scheduler alone on purpose.
warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")


class Model:
    def __init__(self, context: RankContext, layers_per_stage: Sequence[int], stages: Sequence[int]) -> None:
        self.context = context
        bounds = list(pairwise(accumulate(layers_per_stage, initial=0)))
        self.splits = Splits()
        self.layers = {index: self._build(index) for stage in stages for index in range(*bounds[stage])}
        self._tie()
        self._modules = [module for layer in self.layers.values() for module in layer.modules()]
        self._casts = WeightCasts(self._modules if context.job.precision == "bf16" else ())
        self.stages = {
            stage: Stage(
                {index: self.layers[index] for index in range(*bounds[stage])}, context, self._casts.begin_forward
            )
            for stage in stages
        }
        named = self.parameters = {
            f"{index}.{name}": parameter
            for index, layer in self.layers.items()
            for name, parameter in layer.named_parameters(remove_duplicate=False)
        }
        self.name_of: dict[int, str] = {}
        """By identity: the name under which a parameter is updated, which is its first or its first tied one."""
        for name, parameter in named.items():
            self.name_of.setdefault(id(parameter), name)
        self.name_of.update((id(named[name]), first) for name, first in context.workload.tied.items() if name in named)
        self.trainable = {self.name_of[id(p)]: p for p in named.values() if p.requires_grad}
        self.buckets: list[Bucket] = []
        self.shards = {name: Shard(p, range(p.numel())) for name, p in self.trainable.items()}
        """What this rank updates."""
        if context.job.data_parallel.ranks > 1:
            self._shard()
        self.name_of.update((id(shard.parameter), name) for name, shard in self.shards.items())

        context.seeds.all_for("optimizer")
        updated = {name: shard.parameter for name, shard in self.shards.items()}
        self.optimizer = context.workload.optimizer(updated) if updated else None
        self.scheduler = context.workload.scheduler(self.optimizer) if self.optimizer else None
        self.initial_groups = [dict(group) for group in self.optimizer.param_groups] if self.optimizer else []
        self._saved_buffers: list[tuple[nn.Module, dict[str, torch.Tensor | None]]] = []
        self._with_extra_state = list(filter(_has_extra_state, self._modules))
        self._saved_extra_state: list[tuple[nn.Module, object]] = []
        self._saved_versions = self._versions()
        self.committed = pb.Commit()
        """The last step that reached the weights."""
        self.holds_gradients = False
        """Whether the next step's gradients are complete, and await only the commit."""

    def begin_step(self) -> None:
        self._saved_buffers = [
            (
                module,
                {name: None if buffer is None else buffer.clone() for name, buffer in module._buffers.items()},
            )
            for module in self._modules
            if module._buffers
        ]
        self._saved_extra_state = [(m, copy.deepcopy(m.get_extra_state())) for m in self._with_extra_state]
        self._saved_versions = self._versions()
        data_access.touched.clear()

    def changed_weights(self) -> list[str]:
        """The parameters that a layer may have changed in this step, which `discard_step` cannot undo."""
        return [
            name
            for (name, parameter), saved in zip(self.parameters.items(), self._saved_versions, strict=True)
            if parameter._version != saved or id(parameter) in data_access.touched
        ]

    def plain_numbers(self) -> list[object]:
        """Those among the modules' attributes, such as a count of calls, which `discard_step` does not restore."""
        modules = (module for module in self._modules if not _has_extra_state(module))
        return [value for module in modules for value in vars(module).values() if type(value) in (bool, int, float)]

    def discard_step(self) -> None:
        """Go back to the last commit, for a replay."""
        for module, buffers in self._saved_buffers:
            module._buffers.update(buffers)
        for module, state in self._saved_extra_state:
            module.set_extra_state(state)
        self._end_step()

    def apply(self, commit: pb.Commit) -> None:
        """Turn the summed gradients into the clipped mean, and update the weights."""
        if self.optimizer and commit.count:
            limit = self.context.job.clip_grad_norm
            clip = min(1.0, limit / (commit.grad_norm + 1e-6)) if limit else 1.0  # As `clip_grad_norm_` does.
            gradients.scale(list(self.gradients().values()), clip / commit.count)
            self.context.seeds.torch_for("update", commit.step)
            self.optimizer.step()
        self.step_scheduler()
        self.committed = commit
        self._end_step()

    def step_scheduler(self) -> None:
        if self.scheduler:
            self.scheduler.step()

    def gradients(self) -> dict[str, torch.Tensor]:
        return {name: parameter.grad for name, (parameter, _) in self.shards.items() if parameter.grad is not None}

    def speaks_for(self, name: str) -> bool:
        """Whether this rank is the one, of all with the same shard, that counts it in the norm and saves its state."""
        job, rank = self.context.job, self.context.rank
        return (
            layer_of(name) in self.layers  # A tied parameter belongs where its first name is.
            and (job.topology.tensor(rank) == 0 or name in self.splits.dimensions)
            and (job.topology.data(rank) == 0 or job.data_parallel.sharding != "none")
        )

    def place(self, name: str, like: torch.Tensor, elements: range | None = None) -> Place:
        """Where this rank's tensor, or that run of its elements, lies in the whole."""
        group, elements = self.context.tensor_group, elements or range(like.numel())
        slicing = (
            (self.splits.dimensions[name], group.index, group.size) if name in self.splits.dimensions else (0, 0, 1)
        )
        return Place(list(like.shape), *slicing, elements.start, elements.stop)

    def losses(self) -> tuple[Any, Any]:
        """The total of the sums and that of the counts, as numbers or tensors. Tensor rank 0 speaks for its group."""
        for stage in self.stages.values():
            if stage.has_loss and self.context.tensor_group.index == 0:
                return stage.loss_sum, stage.loss_terms
        return 0, 0

    def drop_gradients(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self.shards:
                self.shards[name].parameter.grad = None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Leaves no trace: each module gets back its own mode, and its buffers."""
        modes = [module.training for module in self._modules]
        self.begin_step()
        try:
            for layer in self.layers.values():
                layer.eval()
            with torch.no_grad():
                yield
        finally:
            for module, mode in zip(self._modules, modes, strict=True):
                module.training = mode
            self.discard_step()

    def weights(self) -> dict[str, Any]:
        """The state of the layers, by `<layer index>.<name in that layer>`."""
        return {
            f"{index}.{name}": value
            for index, layer in self.layers.items()
            for name, value in layer.state_dict().items()
        }

    def volatile_buffers(self) -> dict[str, torch.Tensor]:
        """Buffers that `state_dict` leaves out, though training may change them."""
        return {
            f"{index}.{path}{'.' if path else ''}{name}": buffer
            for index, layer in self.layers.items()
            for path, module in layer.named_modules()
            for name in module._non_persistent_buffers_set
            if (buffer := module._buffers.get(name)) is not None
        }

    def load_weights(self, weights: Mapping[str, Any], volatile: Mapping[str, torch.Tensor]) -> None:
        by_layer: dict[int, dict[str, Any]] = {index: {} for index in self.layers}
        for name, value in {**weights, **volatile}.items():
            layer, (path, _, leaf) = self.layers[layer_of(name)], name.partition(".")[2].rpartition(".")
            module = dict(layer.named_modules(remove_duplicate=False)).get(path)
            if module is not None and leaf in module._buffers:  # Training may have changed its shape.
                module._buffers[leaf] = value.to(self.context.device, copy=True)
            if name in weights:
                by_layer[layer_of(name)][name.partition(".")[2]] = value
        for index, state in by_layer.items():
            self.layers[index].load_state_dict(state)

    def load_optimizer(self, saved: dict[str, Any]) -> None:
        """Torch would cast all state to its parameter's dtype, and so round master weights and moments."""
        assert self.optimizer
        self.optimizer.load_state_dict(saved)
        for number, parameter in enumerate(p for group in self.optimizer.param_groups for p in group["params"]):
            for key, value in saved["state"].get(number, {}).items():
                if (
                    isinstance(value, torch.Tensor)
                    and value.dtype != (cast := self.optimizer.state[parameter][key]).dtype
                ):
                    self.optimizer.state[parameter][key] = value.to(cast.device)

    def _versions(self) -> list[int]:
        return [parameter._version for parameter in self.parameters.values()]

    def _end_step(self) -> None:
        self._saved_buffers, self._saved_extra_state = [], []
        self.holds_gradients = False
        self._casts.clear()
        for parameter in (*self.trainable.values(), *(shard.parameter for shard in self.shards.values())):
            parameter.grad = None
        for stage in self.stages.values():
            stage.reset()

    def _build(self, index: int) -> nn.Module:
        self.context.seeds.all_for("layer", index)
        layer = self.context.workload.layer(index)
        splits = split_layer(index, layer, self.context.workload.tensor_parallel, self.context.tensor_group)
        self.splits.dimensions |= splits.dimensions
        self.splits.partial |= splits.partial
        return layer.to(self.context.device)

    def _shard(self) -> None:
        job = self.context.job
        shared = [*dict.fromkeys(self.context.workload.tied.values()), *sorted(self.splits.partial)]
        late = {name: number for number, name in enumerate(dict.fromkeys(shared)) if name in self.trainable}
        by_stage = {
            number: {
                name: p for name, p in self.trainable.items() if name not in late and layer_of(name) in stage.layers
            }
            for number, stage in self.stages.items()
        }
        numbered = [(number, name, self.trainable[name]) for name, number in late.items()]
        self.buckets = plan_buckets(by_stage, numbered, job.data_parallel, job.topology.data(self.context.rank))
        shards = dict(shards_of(self.buckets))
        self.shards = {name: shards[name] for name in self.trainable if name in shards}

    def _tie(self) -> None:
        """Give each tied name the parameter of its list's first, building that layer if another rank has it."""
        originals: dict[str, nn.Parameter] = {}
        for name, first in self.context.workload.tied.items():
            if (layer := self.layers.get(layer_of(name))) is None:
                continue
            if first not in originals:
                home = self.layers[layer_of(first)] if layer_of(first) in self.layers else self._build(layer_of(first))
                originals[first] = tied_parameter(home, first)
            replaced = tied_parameter(layer, name)
            for module in layer.modules():
                for key, parameter in module._parameters.items():
                    if parameter is replaced:
                        setattr(module, key, originals[first])


def _has_extra_state(module: nn.Module) -> bool:
    return type(module).set_extra_state is not nn.Module.set_extra_state


def tied_parameter(layer: nn.Module, name: str) -> nn.Parameter:
    index, _, local = name.partition(".")
    parameters = dict(layer.named_parameters(remove_duplicate=False))
    if local not in parameters:
        known = [f"{index}.{known}" for known in parameters]
        cure = suggest(name, known) if known else f"Layer {index} has no parameters."
        raise BadInput(f"workload: tied names '{name}', which is no parameter. {cure}")
    return parameters[local]
