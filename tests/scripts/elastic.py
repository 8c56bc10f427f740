"""A script that says at which size it runs, and communicates until the file `finish` exists.

While the file `save` exists, rank 0 is in the middle of a `torch.save`. On a node with `IS_BAD`, ranks die.
"""

import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

NAMES = ("WORLD_SIZE", "GROUP_WORLD_SIZE", "GROUP_RANK", "TORCHELASTIC_RESTART_COUNT")


class SlowToSave:
    def __reduce__(self):
        print("saving", flush=True)
        while Path("save").exists():
            time.sleep(0.05)
        return int, ()


if os.environ.get("IS_BAD"):
    os.kill(os.getpid(), signal.SIGKILL)
backend = os.environ.get("BACKEND", "gloo")
device = torch.device("cuda", 0) if backend == "nccl" else torch.device("cpu")
if backend == "nccl":  # All nodes are on one machine, where NCCL refuses two ranks on one GPU.
    os.environ["NCCL_HOSTID"] = f"node-{os.environ['RANK']}"
dist.init_process_group(backend)
weight = torch.nn.Parameter(torch.ones(1))
weight.grad = torch.ones(1)
optimizer = torch.optim.Adam([weight])
dist.all_reduce(torch.ones(1, device=device))
print("runs", *(os.environ[name] for name in NAMES), flush=True)
is_finished = False
while not is_finished:
    if Path("save").exists() and dist.get_rank() == 0:
        torch.save(SlowToSave(), "partial")
        os.rename("partial", "saved")
    votes = torch.tensor([float(Path("finish").exists())], device=device)
    dist.all_reduce(votes)
    is_finished = votes.item() > 0
    optimizer.step()
    time.sleep(0.05)
dist.destroy_process_group()
