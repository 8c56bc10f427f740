"""Runs each case of a plain script in two processes of `multiprocessing`: `spawning.py METHOD SCRIPT CASE...`.

Like many programs, it goes on to the next case if one fails, and fails itself only with the last.
"""

import os
import runpy
import sys
from contextlib import suppress

import torch.multiprocessing as mp


def work(rank, script, case):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    sys.argv = [script, case]
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    method, script, *earlier, last = sys.argv[1:]
    for case in earlier:
        with suppress(mp.ProcessExitedException, mp.ProcessRaisedException):
            mp.start_processes(work, (script, case), nprocs=2, start_method=method)
    mp.start_processes(work, (script, last), nprocs=2, start_method=method)
