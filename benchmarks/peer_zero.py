"""One rank of a job under DistributedDataParallel with ZeroRedundancyOptimizer."""

import json
import sys
import time
from pathlib import Path

import torch
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from benchmarks.peer_pipelining import connect, write_metrics
from stageward.spec.job import Job
from stageward_worker.workloads.loading import load_workload


def main(folder):
    job = Job.parse(json.loads((folder / "job.json").read_text()))
    (rank, _, device), workload = connect(job.device), load_workload(job)
    layers = torch.nn.Sequential(*map(workload.layer, range(workload.num_layers))).to(device)
    model = DistributedDataParallel(layers, bucket_cap_mb=job.data_parallel.bucket_mb, gradient_as_bucket_view=True)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, parameters_as_bucket_view=True, lr=1e-4)
    ends = [time.perf_counter()]
    for step in range(1, job.steps + 1):
        inputs, target = workload.microbatch(step, rank)
        total, count, _ = workload.loss(model(inputs.to(device)), target.to(device))
        (total / count).backward()
        optimizer.step()
        optimizer.zero_grad()
        total.item()
        ends.append(time.perf_counter())
    write_metrics(folder, ends, device)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
