"""One rank of the soak's job as a torchrun script: 1F1B, with periodic checkpoints to go on from after a restart."""

import json
import shutil
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from stageward.spec.job import Job
from stageward_worker.workloads.loading import load_workload

TIMEOUT = timedelta(seconds=30)
"""Torch's own default is 30 minutes for gloo, and 10 for NCCL."""


def main(job):
    dist.init_process_group("gloo", timeout=TIMEOUT)
    rank, size, output = dist.get_rank(), dist.get_world_size(), Path(job.output)
    workload, count = load_workload(job), job.pipeline.microbatches
    each = workload.num_layers // size
    module = torch.nn.Sequential(*map(workload.layer, range(rank * each, (rank + 1) * each)))
    optimizer = workload.optimizer(dict(module.named_parameters()))
    stage = PipelineStage(module, rank, size, torch.device("cpu"))
    schedule = Schedule1F1B(stage, count, loss_fn=lambda *pair: workload.loss(*pair)[0])

    saved = max((int(path.parent.name) for path in output.glob("*/whole")), default=0)
    if saved:
        for owner, state in zip((module, optimizer), torch.load(output / f"{saved}/{rank}.pt"), strict=True):
            owner.load_state_dict(state)
    for step in range(saved + 1, job.steps + 1):
        inputs, targets = map(torch.cat, zip(*(workload.microbatch(step, n) for n in range(count)), strict=True))
        schedule.step(*[inputs] * (rank == 0), target=targets if rank == size - 1 else None)
        optimizer.step()
        optimizer.zero_grad()
        if step % job.checkpoint.every_steps == 0:
            (folder := output / str(step)).mkdir(parents=True, exist_ok=True)
            torch.save((module.state_dict(), optimizer.state_dict()), folder / f"{rank}.pt")
            dist.barrier()
            if rank == 0:
                (folder / "whole").touch()
                shutil.rmtree(output / str(step - 2 * job.checkpoint.every_steps), ignore_errors=True)


if __name__ == "__main__":
    main(Job.parse(json.loads(sys.argv[1])))
