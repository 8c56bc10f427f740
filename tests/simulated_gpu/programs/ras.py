"""A program in which the agent's client asks the double's RAS about a rank that is late."""

import os

import torch
import torch.distributed as dist

from stageward_worker.agent.script.ras import ask_ras
from tests.simulated_gpu.programs.registry import program
from tests.simulated_gpu.programs.waits import LAST, Flag, connected_group


def what_ras_sees():
    return ask_ras(os.getpid(), os.environ, time_limit_s=30)


@program
def ras_names_the_rank_that_has_launched_less(rank):
    group = connected_group()
    dist.barrier()
    others_have_launched = [Flag() for _ in range(LAST)]
    last_has_looked = Flag()
    if rank == LAST:
        for flag in others_have_launched:
            flag.wait()
        assert what_ras_sees() == (
            f"NCCL's own report: in a communicator of 4 ranks, rank 3 (process {os.getpid()} on 127.0.0.1) "
            "launched 1 all-reduce, and the rest 2."
        )
    dist.all_reduce(torch.ones(1, device="cuda"), group=group)
    if rank == LAST:
        assert what_ras_sees() == ""
        last_has_looked.set()
    else:
        others_have_launched[rank].set()
        last_has_looked.wait()
