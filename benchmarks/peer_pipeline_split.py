"""One rank of a whole GPT that `torch.distributed.pipelining.pipeline` has split. It saves no model."""

import json
import sys
import time
from itertools import accumulate
from pathlib import Path

import torch
from torch.distributed.pipelining import Schedule1F1B, SplitPoint, pipeline

from benchmarks.gpt import Whole
from benchmarks.peer_pipelining import connect, write_metrics


def split(workload, job):
    rank, _, device = connect(job["device"])
    first_layers = list(accumulate(job["pipeline"]["layers_per_stage"]))[:-1]
    points = {f"blocks.{layer - 1}": SplitPoint.BEGINNING for layer in first_layers}
    pipe = pipeline(workload.model(), mb_args=(workload.microbatch(1, 0)[0],), split_spec=points)
    stage = pipe.build_stage(rank, device)
    count = job["pipeline"]["microbatches"]
    schedule = Schedule1F1B(
        stage, count, loss_fn=lambda output, target: workload.loss(output, target)[0] / target.numel()
    )
    return stage, schedule, workload.optimizer(dict(stage.submod.named_parameters()))


def run_step(workload, job, stage, schedule, step):
    microbatches = [workload.microbatch(step, index) for index in range(job["pipeline"]["microbatches"])]
    inputs, targets = (torch.cat(parts).to(stage.device) for parts in zip(*microbatches, strict=True))
    if stage.is_first:
        schedule.step(inputs)
    elif stage.is_last:
        schedule.step(target=targets, return_outputs=False)
    else:
        schedule.step()


def main(folder):
    job = json.loads((folder / "job.json").read_text())
    workload = Whole(**job["workload"]["args"])
    stage, schedule, optimizer = split(workload, job)
    ends = [time.perf_counter()]
    for step in range(1, job["steps"] + 1):
        run_step(workload, job, stage, schedule, step)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    write_metrics(folder, ends, stage.device)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
