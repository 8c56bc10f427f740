"""The probe, which runs before a job is planned. It puts together the `rehearsal`'s checks and `profiling`."""

import ctypes
import gc
from contextlib import suppress
from dataclasses import replace

import psutil
import torch

from stageward.plans.builtin_schedules import UNSPLIT
from stageward.plans.costs import Costs
from stageward.spec.job import Job
from stageward_worker.rank.comm.backends.base import Backend
from stageward_worker.rank.comm.cancellation import Cancellation
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.monitoring.progress import Progress
from stageward_worker.rank.pipeline.connections import open_tensor_group
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.findings import Findings
from stageward_worker.rank.pipeline.stages.batch import Batch
from stageward_worker.rank.profiling.link_probe import measure_link
from stageward_worker.rank.profiling.model_probe import LayerMeasurements, ModelProbe
from stageward_worker.rank.rehearsal.building import build
from stageward_worker.rank.rehearsal.layout import LayoutCheck
from stageward_worker.rank.rehearsal.rehearse import rehearse
from stageward_worker.rank.state.objects import restoring_outside_state

_FINDINGS_THAT_AFFECT_COSTS = ("not_split", "not_recomputed", "plain_products", "loss_chunk_tokens")


def probing_ranks(job: Job) -> int:
    """Return how many ranks take part in the probe: a tensor group, or else two if the job has them.

    They measure at the same time, so that they compete for the machine as they will in training.
    """
    return min(job.world_size, max(2, job.tensor_parallel.ranks))


def probe(
    context: RankContext, backend: Backend, hosts: HostGroup, progress: Progress, cancellation: Cancellation
) -> tuple[Findings, Costs | None]:
    """Rehearse the workload and measure it. At least one of the ranks returns the costs, in seconds and MiB."""
    group = context.tensor_group
    expected = Findings(loss_chunk_tokens=context.workload.loss_chunk_tokens(on_gpu=context.device.type == "cuda"))
    measured: LayerMeasurements | None = None

    def measure_early(batch: Batch) -> None:
        """Timing a built-in workload's layers cannot harm them, so rank 1 need not wait for the findings."""
        nonlocal measured
        if context.workload.is_built_in and group.size == 1 and hosts.size > 1:
            if hosts.rank == 1:
                with suppress(Exception):  # It is measured again with the findings, and any error is raised then.
                    measured = _check_and_measure(replace(context, findings=expected), batch, cancellation)
            _compete_until_measured(hosts, progress, cancellation)

    split = _may_split_backwards(context.job)
    findings, batch = rehearse(context, backend.upload, hosts, cancellation, measure_early, split=split)

    is_measured_here = measured is not None and _give_same_costs(findings, expected)
    is_measured = hosts.gather("the probe", torch.tensor([int(is_measured_here)])).any()
    if not is_measured:
        if group.size > 1:
            group.peers = open_tensor_group(backend, progress, context.job.topology)
        with restoring_outside_state(context.workload.source):
            measured = _check_and_measure(replace(context, findings=findings), batch, cancellation)

    message_bytes = measured.message_bytes if measured else 0
    gradient_bytes = measured.largest_gradient_bytes if measured else 0
    link = measure_link(backend, hosts, progress, message_bytes, gradient_bytes)
    memory_bytes = torch.tensor([_memory_at_rest(backend), backend.peak_memory_bytes()])
    base_mib, peak_mib = (hosts.gather("the probe", memory_bytes).amax(0) / 2**20).tolist()
    if measured is None:
        return findings, None
    costs = measured.with_link(link, context)
    return findings, costs.model_copy(update={"base_memory": base_mib, "probe_memory": peak_mib})


def _check_and_measure(context: RankContext, batch: Batch, cancellation: Cancellation) -> LayerMeasurements:
    """Build each layer in turn, check that the job's layout can take it, and measure it."""
    layout_check = LayoutCheck(context, batch)
    model_probe = ModelProbe(context, batch, split=_may_split_backwards(context.job))
    for index in range(context.workload.num_layers):
        cancellation.check()
        layer = build(context, index)
        layout_check.check_layer(index, layer, model_probe.next_input)
        model_probe.measure_layer(index, layer)
    layout_check.finish()
    return model_probe.measurements()


def _may_split_backwards(job: Job) -> bool:
    pipeline = job.pipeline
    if pipeline.plan:
        return True
    if pipeline.schedule == "auto":
        return pipeline.ranks > 1
    return pipeline.schedule not in UNSPLIT


def _give_same_costs(one: Findings, other: Findings) -> bool:
    return all(getattr(one, name) == getattr(other, name) for name in _FINDINGS_THAT_AFFECT_COSTS)


def _memory_at_rest(backend: Backend) -> int:
    """Give back what the probe has used, and return the bytes that are left of the memory that a peak counts."""
    gc.collect()
    if backend.device.type == "cuda":
        return 0
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


def _compete_until_measured(hosts: HostGroup, progress: Progress, cancellation: Cancellation) -> None:
    """Keep rank 0 computing until rank 1 has come here too, or the last layers would be timed on an idle machine."""
    with progress.waiting_for_peers("measuring", "the layers' times", (0, 1)):
        if hosts.rank == 1:
            hosts.wait(lambda: hosts.store.set("measured", ""))
        load = torch.ones(512, 512)
        while not hosts.wait(lambda: hosts.store.check(["measured"])):
            cancellation.check()
            for _ in range(8):
                load @ load
