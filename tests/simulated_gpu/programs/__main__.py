"""Usage: python -m tests.simulated_gpu.programs eager|lazy PROGRAM... Runs them on four ranks, each with its own GPU.

A rank prints a program's name once it has passed. The ranks are forked, so that torch is imported only once.
"""

import multiprocessing
import os
import socket
import sys
import tempfile
from multiprocessing.connection import wait

import torch
import torch._dynamo
import torch.distributed as dist

from tests.simulated_gpu.programs import ras, results, waits  # noqa: F401
from tests.simulated_gpu.programs.registry import PROGRAMS, RANKS


def run_rank(rank, folder, start, names):
    os.environ["RANK"] = str(rank)
    torch.cuda.set_device(rank)
    device = torch.device("cuda", rank) if start == "eager" else None
    dist.init_process_group("nccl", f"file://{folder}/store", rank=rank, world_size=RANKS, device_id=device)
    for name in names:
        PROGRAMS[name](rank)
        os.write(sys.stdout.fileno(), f"{name}\n".encode())
    dist.destroy_process_group()


def main(start, *names):
    os.environ.update(SIM_GPUS=str(RANKS), SIM_SPIN="1")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        os.environ["NCCL_RAS_ADDR"] = f"127.0.0.1:{probe.getsockname()[1]}"
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [fork.Process(target=run_rank, args=(rank, folder, start, names), daemon=True) for rank in range(RANKS)]
        for rank in ranks:
            rank.start()
        running = {rank.sentinel: rank for rank in ranks}
        while running:
            ended = running.pop(wait(list(running))[0])
            ended.join()
            if ended.exitcode:
                sys.exit(f"Rank {ranks.index(ended)} ended with {ended.exitcode}.")


main(*sys.argv[1:])
