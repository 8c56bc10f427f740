"""Before a job is planned: check the workload, and measure its layers, one at a time, and the link."""

import ctypes
import gc
import statistics
import weakref
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import psutil
import torch
from torch import nn

from stageward.errors import BadInput
from stageward.plans.builtin_schedules import UNSPLIT
from stageward.plans.costs import Costs, LayerCost, TiedCost
from stageward.spec.job import Job
from stageward_worker.rank.comm.backends.base import Backend
from stageward_worker.rank.comm.cancellation import Cancellation
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.comm.messages import Buffer, Message
from stageward_worker.rank.monitoring.progress import Progress
from stageward_worker.rank.parallel.tensor import matches, split_layer
from stageward_worker.rank.pipeline.batch import Batch
from stageward_worker.rank.pipeline.blame import raise_if_internal
from stageward_worker.rank.pipeline.building import tied_parameter
from stageward_worker.rank.pipeline.connections import open_tensor_group
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.findings import Findings
from stageward_worker.rank.pipeline.stage import Stage
from stageward_worker.rank.profiling.layer_probe import LayerProbe, left_as_found, packed
from stageward_worker.rank.profiling.link_probe import LinkTimes, measure_link
from stageward_worker.rank.profiling.split_checks import check_elementwise, check_split, split_refusal
from stageward_worker.rank.profiling.timing import mean_to_median, typical_times
from stageward_worker.rank.rehearsal.building import build
from stageward_worker.rank.rehearsal.rehearse import rehearse
from stageward_worker.rank.speed.layers import sped_up
from stageward_worker.rank.state.attributes import surroundings_put_back
from stageward_worker.workloads.contract import layer_of

_OP_TIMES = ("forward", "backward", "backward_input", "backward_weight")
_AFFECT_COSTS = ("not_split", "not_recomputed", "plain_products", "loss_chunk_tokens")


def probing_ranks(job: Job) -> int:
    """Return how many ranks take part in the probe: a tensor group, or else two if the job has them.

    They measure at the same time, so that they compete for the machine as they will in training.
    """
    return min(job.world_size, max(2, job.tensor_parallel.ranks))


def probe(
    context: RankContext, backend: Backend, hosts: HostGroup, progress: Progress, cancellation: Cancellation
) -> tuple[Findings, Costs | None]:
    """Rehearse the workload and measure it. At least one of the ranks returns the costs, in seconds and MiB."""
    pipeline, group = context.job.pipeline, context.tensor_group
    is_unsplit = pipeline.schedule in UNSPLIT or (pipeline.schedule == "auto" and pipeline.ranks == 1)
    split = not is_unsplit or bool(pipeline.plan)
    measured: _Measured | None = None
    expected = Findings(loss_chunk_tokens=context.workload.loss_chunk_tokens(on_gpu=context.device.type == "cuda"))

    def measure_meanwhile(batch: Batch) -> None:
        """Timing a built-in workload's layers cannot harm them, so rank 1 need not wait for the findings."""
        nonlocal measured
        if context.workload.is_built_in and group.size == 1 and hosts.size > 1:
            if hosts.rank == 1:
                with suppress(Exception):  # It is measured again with the findings, and any error is raised then.
                    measured = _measure_layers(replace(context, findings=expected), batch, cancellation, split=split)
            _compete_until_measured(hosts, progress, cancellation)

    findings, batch = rehearse(context, backend.upload, hosts, cancellation, measure_meanwhile, split=split)
    is_valid = measured is not None and all(getattr(findings, key) == getattr(expected, key) for key in _AFFECT_COSTS)
    if not hosts.gather("the probe", torch.tensor([int(is_valid)])).any():
        if group.size > 1:
            group.peers = open_tensor_group(backend, progress, context.job.topology)
        with surroundings_put_back(context.workload.source):
            measured = _measure_layers(replace(context, findings=findings), batch, cancellation, split=split)
    sizes = (measured.message_bytes, max(*measured.tied_bytes, *measured.trained_bytes, 0)) if measured else (0, 0)
    link = measure_link(backend, hosts, progress, *sizes)
    memory = torch.tensor([_memory_at_rest(backend), backend.peak_memory_bytes()])
    base, peak = (hosts.gather("the probe", memory).amax(0) / 2**20).tolist()
    costs = measured and measured.with_link(link, context)
    return findings, costs and costs.model_copy(update={"base_memory": base, "probe_memory": peak})


def _memory_at_rest(backend: Backend) -> int:
    """Give back what the probe has used, and return what is left of the memory that a peak counts."""
    gc.collect()
    if backend.device.type == "cuda":
        return 0
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


def _compete_until_measured(hosts: HostGroup, progress: Progress, cancellation: Cancellation) -> None:
    """Rank 0 goes on computing until rank 1 has come too, or the last layers would be timed on an idle machine."""
    with progress.waiting_for_peers("measuring", "the layers' times", (0, 1)):
        if hosts.rank == 1:
            hosts.wait(lambda: hosts.store.set("measured", ""))
        load = torch.ones(512, 512)
        while not hosts.wait(lambda: hosts.store.check(["measured"])):
            cancellation.check()
            for _ in range(8):
                load @ load


class _Measured(NamedTuple):
    """The costs without those of the link, and the sizes with which to measure that."""

    costs: Costs
    message_bytes: int
    tied_bytes: list[int]
    trained_bytes: list[int]
    """For each layer, the size of its other gradients."""

    def with_link(self, link: LinkTimes, context: RankContext) -> Costs:
        data = context.job.data_parallel
        # An all-reduce over n ranks moves 2 (n - 1) / n times the size, which for the two that were timed is once.
        per_byte = link.sum_per_byte * 2 * (data.ranks - 1) / data.ranks + link.copy_per_byte * (data.ranks > 1)
        is_hidden = data.overlap and context.device.type == "cuda"  # On the CPU a sum takes the cores that compute.
        layers = tuple(
            layer.model_copy(update={"sum": max(0.0, size * per_byte - is_hidden * layer.whole_backward)})
            for layer, size in zip(self.costs.layers, self.trained_bytes, strict=True)
        )
        tied = tuple(
            each.model_copy(
                update={"sum": 2 * link.least_sum + size * link.sum_per_byte, "update": each.update + size * per_byte}
            )
            for each, size in zip(self.costs.tied, self.tied_bytes, strict=True)
        )
        times = {"transfer": link.transfer, "commit": link.least_sum * (1 + (data.ranks > 1))}
        return self.costs.model_copy(update={"layers": layers, "tied": tied, **times})


def _measure_layers(context: RankContext, batch: Batch, cancellation: Cancellation, *, split: bool) -> _Measured:
    """Check and time each layer in turn. With `split`, the two halves of a split backward are timed too."""
    job, workload, group = context.job, context.workload, context.tensor_group
    sharing = _SharingCheck(context)
    unmatched = dict(workload.tensor_parallel)
    layers, timings, overheads, sizes, trained_bytes = [], [], [], [], []
    upkeeps: dict[str, dict[str, float]] = {}
    source = None
    for index in range(workload.num_layers):
        cancellation.check()
        layer = build(context, index)
        sharing.add(index, layer)
        patterns = [pattern for *_, pattern in matches(index, layer, workload.tensor_parallel)]
        unmatched = {pattern: kind for pattern, kind in unmatched.items() if pattern not in patterns}
        if patterns:
            _check_split(index, layer, source, context, batch)
        if patterns or (job.data_parallel.ranks > 1 and job.data_parallel.sharding == "allgather"):
            check_elementwise(context, {n: p for n, p in layer.named_parameters(prefix=str(index)) if p.requires_grad})
        with left_as_found(layer, context.findings.changed_in_forward, index):
            split_layer(index, layer, workload.tensor_parallel, group)
            timed = LayerProbe(index, layer, source, context, batch)
            with sped_up(index, layer, context):
                layers.append(timed.measure(split=split))
            timings += timed.timings
            trained_bytes.append(timed.trained_bytes())
            upkeeps |= {
                first: timed.upkeep({first}) for first in set(workload.tied.values()) if layer_of(first) == index
            }
        if source := timed.output:
            sizes.append(source.layout.nbytes)
            overheads.append(_op_overhead(index, source, context, batch))
    if unmatched:
        raise BadInput(f"workload: tensor_parallel has the pattern '{min(unmatched)}', which names no module. Mend it.")
    if not sharing.trainable:
        raise BadInput("workload: no layer has a parameter that requires a gradient, so there is nothing to train.")
    overhead, noise = min(overheads, default=0.0), mean_to_median(timings)
    tied = tuple(
        TiedCost(
            layers=tuple(layer_of(name) for name in workload.tied if workload.tied[name] == first), sum=0, **upkeep
        )
        for first, upkeep in sorted(upkeeps.items())
    )
    net = [
        LayerCost(**{k: max(0, v * noise - overhead) if k in _OP_TIMES else v for k, v in raw.items()})
        for raw in layers
    ]
    return _Measured(
        Costs(layers=tuple(net), op_overhead=overhead, tied=tied),
        int(statistics.median(sizes or [0])),
        [sharing.tied_bytes[first] for first in sorted(upkeeps)],
        trained_bytes,
    )


def _check_split(index: int, layer: nn.Module, source: Buffer | None, context: RankContext, batch: Batch) -> None:
    with left_as_found(layer, context.findings.changed_in_forward, index):
        whole = LayerProbe(index, layer, source, _plain(context), batch).one_pass()
    with left_as_found(layer, context.findings.changed_in_forward, index):
        splits = split_layer(index, layer, context.workload.tensor_parallel, context.tensor_group)
        if tied := sorted(splits.dimensions.keys() & context.workload.tied.keys()):
            raise BadInput(f"workload: {tied[0]} is tied, so tensor_parallel cannot split it. Narrow the pattern.")
        try:
            parts = LayerProbe(index, layer, source, _plain(context), batch).one_pass()
        except (RuntimeError, IndexError, ValueError) as error:
            raise_if_internal(error)
            raise split_refusal(index, f"it raises {type(error).__name__} ({error})") from None
        check_split(index, whole, parts, splits, context.tensor_group)


def _plain(context: RankContext) -> RankContext:
    """Return the context with recomputation off and at full precision."""
    return replace(context, job=context.job.model_copy(update={"recompute": False, "precision": "full"}))


class _PassOn(nn.Module):
    """A layer that computes nothing, so that timing it gives the overhead of an op."""

    def forward(self, *values: Any) -> tuple[Any, ...]:
        return values


def _op_overhead(index: int, source: Buffer, context: RankContext, batch: Batch) -> float:
    """Return the mean time of a forward and a backward of a stage that computes nothing."""
    stage, target = Stage({index: _PassOn()}, _plain(context)), Buffer(context.device, [])
    tracked = tuple(view for view, slot in zip(source.views, source.layout.slots, strict=True) if slot.requires_grad)
    gradient = packed(Message.of(tracked, context.device), context.device)

    def both() -> None:
        message = stage.forward(batch, 0, source)
        assert message
        target.pack(message)
        target.pack(stage.backward(0, gradient, split=False))

    return typical_times(context.device, both)[0] / 2


class _SharingCheck:
    """Refuses a parameter that two layers share without `tied` saying so, as it would become two across a cut.

    It also refuses tied parameters that differ in shape or dtype, and notes their sizes and whether anything is
    trainable.
    """

    def __init__(self, context: RankContext) -> None:
        self._tied = context.workload.tied
        self._seen: dict[int, tuple[weakref.ref[torch.Tensor], str]] = {}
        self._forms: dict[str, tuple[str, object]] = {}
        self.trainable = False
        self.tied_bytes: dict[str, int] = {}

    def add(self, index: int, layer: nn.Module) -> None:
        for name, parameter in layer.named_parameters(prefix=str(index)):
            self.trainable |= parameter.requires_grad
            reference, earlier = self._seen.get(id(parameter), (None, ""))
            if (
                reference
                and reference() is parameter
                and self._tied.get(name, name) != self._tied.get(earlier, earlier)
            ):
                raise BadInput(
                    f"workload: {earlier} and {name} are one parameter, but 'tied' does not say so. "
                    f'Add ["{earlier}", "{name}"] to it.'
                )
            self._seen[id(parameter)] = weakref.ref(parameter), name
        for name, first in self._tied.items():
            if layer_of(name) == index:
                parameter = tied_parameter(layer, name)
                form = (list(parameter.shape), parameter.dtype)
                other, expected = self._forms.setdefault(first, (name, form))
                if form != expected:
                    raise BadInput(f"workload: {other} and {name} are tied, but differ: {expected} and {form}.")
                self.tied_bytes[first] = parameter.nbytes * parameter.requires_grad
