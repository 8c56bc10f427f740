"""The plain script that `benchmarks.scripts` runs under both launchers. It imports nothing of Stageward's.

Its arguments are what to do, and a folder for its results.
"""

import json
import linecache
import os
import signal
import statistics
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import nn

WARM_UP_S, MEASURE_S, PEER_TIMEOUT_S = 2, 8, 10
PYTHONS = (os.path.dirname(os.__file__), "<")
rank, world, folder = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), Path(sys.argv[2])


def layers(count):
    return nn.Sequential(*(layer for _ in range(count) for layer in (nn.Linear(256, 256), nn.Tanh())))


def ddp():
    return training(nn.parallel.DistributedDataParallel(layers(4)))


def fsdp():
    from torch.distributed.fsdp import fully_shard

    model = layers(4)
    for linear in model[::2]:
        fully_shard(linear)
    return training(fully_shard(model))


def training(model):
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(64, 256)

    def step():
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def pipelined():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    model, batch = layers(4), torch.randn(64, 256)
    schedule = Schedule1F1B(PipelineStage(model, rank, world, torch.device("cpu")), 4, nn.MSELoss())
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        schedule.step(*[batch] * (rank == 0), target=batch if rank == world - 1 else None)
        optimizer.step()
        optimizer.zero_grad()

    return step


def times_of(step, seconds):
    """Both ranks take the same number of steps."""
    times = []
    while True:
        for _ in range(20):
            began = time.perf_counter()
            step()
            times.append(time.perf_counter() - began)
        dist.broadcast(is_over := torch.tensor(sum(times) > seconds), 0)
        if is_over:
            return times


def used_beside_s():
    """The processor time of the launcher, with all its threads, and of this rank's other Python threads."""
    launcher = next(p for p in psutil.Process().parents() if {"launch", "torch.distributed.run"} & set(p.cmdline()))
    others = [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
    return sum(launcher.cpu_times()[:2]), sum(time.clock_gettime(time.pthread_getcpuclockid(t.ident)) for t in others)


def share_in_hooks(step):
    """The share of a step that the training thread spends in Stageward's code, from a thousand samples a second."""
    samples = []

    def sample(_, frame):
        while frame and frame.f_code.co_filename.startswith(PYTHONS) and "-packages" not in frame.f_code.co_filename:
            frame = frame.f_back
        file = frame.f_code.co_filename if frame else ""
        # A wrapper's line that passes all arguments on stands for the function that it wraps.
        samples.append("stageward_worker" in file and "**kwargs)" not in linecache.getline(file, frame.f_lineno or 0))

    signal.signal(signal.SIGALRM, sample)
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    times_of(step, MEASURE_S)
    signal.setitimer(signal.ITIMER_REAL, 0)
    return statistics.mean(samples)


def measure(step):
    times_of(step, WARM_UP_S)
    before, times = used_beside_s(), times_of(step, MEASURE_S)
    launcher, threads = ((now - then) / sum(times) for now, then in zip(used_beside_s(), before, strict=True))
    result = {"step_s": statistics.mean(times), "launcher": launcher, "threads": threads, "hooks": share_in_hooks(step)}
    (folder / f"result-{rank}.json").write_text(json.dumps(result))


def note_steps():
    step = ddp()
    with (folder / f"rank-{rank}.jsonl").open("a", buffering=1) as log:
        for number in range(1, 10**9):
            step()
            log.write(json.dumps({"step": number, "pid": os.getpid(), "time": time.time()}) + "\n")


def mismatch():
    """With gloo it is up to the script to dump Flight Recorder, once the time-out has passed."""
    for _ in range(10):
        dist.all_reduce(torch.ones(4))
    (folder / f"began-{rank}").write_text(str(time.time()))
    try:
        dist.broadcast(torch.ones(4), 0) if rank == 1 else dist.all_reduce(torch.ones(4))
    except RuntimeError:
        (folder / "dumps").mkdir(exist_ok=True)
        (folder / f"dumps/rank_{rank}").write_bytes(torch._C._distributed_c10d._dump_fr_trace())


dist.init_process_group("gloo", timeout=timedelta(seconds=PEER_TIMEOUT_S))
match sys.argv[1]:
    case "ddp":
        measure(ddp())
    case "fsdp":
        measure(fsdp())
    case "pipelined":
        measure(pipelined())
    case "note_steps":
        note_steps()
    case "mismatch":
        mismatch()
os._exit(0)
