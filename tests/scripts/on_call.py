"""Plain scripts for the dashboard to show, each a function that the first argument names."""

import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

DEVICE = "cuda" if os.environ.get("BACKEND") == "nccl" else "cpu"


def poll_for_ever():
    while True:
        time.sleep(1000)


def load_batch():
    if dist.get_rank() == 1:
        threading.Event().wait()  # HERE stall
    return torch.ones(4, device=DEVICE)


def stall():
    """Rank 1 stalls, while a thread of the script sleeps on every rank."""
    threading.Thread(target=poll_for_ever, daemon=True).start()
    dist.barrier()
    batch = load_batch()
    dist.all_reduce(batch)
    batch.sum().item()


def begin_again(signal_file):
    """Takes 30 steps and fails once the file is there. After its restart, it takes five and waits."""
    is_restarted = os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5 if is_restarted else 30):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        time.sleep(0.05)
    while is_restarted or not Path(signal_file).exists():
        time.sleep(0.05)
    raise RuntimeError("Once.")


if __name__ == "__main__":
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(os.environ.get("BACKEND", "gloo"))
    globals()[sys.argv[1]](*sys.argv[2:])
