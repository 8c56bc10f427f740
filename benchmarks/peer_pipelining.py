"""One rank of a job under `torch.distributed.pipelining`'s 1F1B, with the same layers, data and optimizer.

It does by hand what the peer leaves to its user: summing tied gradients. Under torchrun it can restart from a
file that it writes after every step.
"""

import json
import os
import resource
import sys
import time
from collections import OrderedDict
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from stageward.job import Job
from stageward_worker.workloads.loading import load_workload


def connect(device_kind):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cuda", rank) if device_kind == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    # Without a prefix for each attempt, a restart meets the keys of the last one.
    store = dist.PrefixStore(f"attempt-{os.environ['TORCHELASTIC_RESTART_COUNT']}", store)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=size)
    return rank, size, device


def write_metrics(folder, ends, device):
    cpu_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    peak = torch.tensor(torch.cuda.max_memory_allocated() if device.type == "cuda" else cpu_peak, device=device)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        lines = [{"seconds": end - start, "peak_memory_mb": peak.item() / 2**20} for start, end in pairwise(ends)]
        (folder / "metrics.json").write_text(json.dumps(lines))
    dist.destroy_process_group()


def main(folder):
    job = Job.parse(json.loads((folder / "job.json").read_text()))
    rank, size, device = connect(job.device)
    workload, cut, count = load_workload(job), job.pipeline.layers_per_stage, job.pipeline.microbatches
    indices = range(sum(cut[:rank]), sum(cut[: rank + 1]))
    module = torch.nn.Sequential(OrderedDict((str(index), workload.layer(index)) for index in indices)).to(device)
    parameters = dict(module.named_parameters())
    optimizer = workload.optimizer(parameters)
    stage = PipelineStage(module, rank, size, device)
    schedule = Schedule1F1B(
        stage, count, loss_fn=lambda output, target: workload.loss(output, target)[0] / target.numel()
    )

    ends_of_chain = dist.new_group([0, size - 1]) if workload.tied else None  # The embeddings, and the head.

    saved = folder / f"rank-{rank}.pt"
    restartable = os.environ["TORCHELASTIC_MAX_RESTARTS"] != "0"
    if restartable and saved.exists():
        module.load_state_dict(torch.load(saved))
    ends = [time.perf_counter()]
    for step in range(1, job.steps + 1):
        inputs, targets = (
            torch.cat(parts).to(device)
            for parts in zip(*(workload.microbatch(step, n) for n in range(count)), strict=True)
        )
        losses = []
        if rank == 0:
            schedule.step(inputs)
        elif rank < size - 1:
            schedule.step()
        else:
            schedule.step(target=targets, losses=losses, return_outputs=False)
        for name in workload.tied.keys() & parameters.keys():
            dist.all_reduce(parameters[name].grad, group=ends_of_chain)
        optimizer.step()
        optimizer.zero_grad()
        if losses:
            torch.stack(losses).sum().item()
        if restartable:
            torch.save(module.state_dict(), draft := saved.with_suffix(".new"))
            draft.replace(saved)
        ends.append(time.perf_counter())
    write_metrics(folder, ends, device)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
