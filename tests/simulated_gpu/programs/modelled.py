"""Cases for the model whose times can be worked out by hand. Two ranks run them, and each prints what it has timed.

Each case first keeps the device busy, so that the host's own time, which is real, cannot show in what it times.
"""

import json
import os
import time

import simulated_clock
import torch
import torch.distributed as dist
from torch.nn import functional

from stageward_worker.rank.profiling.timing import median_of, timed_runs

RANK = int(os.environ["RANK"])
SIDE = 16384
HEAD_START_PRODUCTS = 100


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def multiply(times=1):
    matrix = empty(SIDE, SIDE)
    for _ in range(times):
        matrix @ matrix


def device_s(work):
    work()
    multiply(HEAD_START_PRODUCTS)
    dist.all_reduce(empty(1))
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def attend():
    heads = empty(1, 32, 8192, 128)
    functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


def pass_on():
    message = empty(10**9, dtype=torch.uint8)
    if RANK == 0:
        dist.send(message, 1)
    else:
        dist.recv(message, 0)


def pass_on_late():
    if RANK == 0:
        multiply(3)
    pass_on()


def sum_beside_products():
    summing = dist.all_reduce(empty(10**9, dtype=torch.uint8), async_op=True)
    multiply(3)
    summing.wait()


def waited_s(work):
    """Return how long the host has waited, which leaves out its own time."""
    torch.cuda.synchronize()
    before_s = time.perf_counter() - simulated_clock.processor_time_s()
    work()
    return time.perf_counter() - simulated_clock.processor_time_s() - before_s


def meet_late_host(hosts):
    torch.cuda.synchronize()
    hosts.allgather([list(torch.zeros(2, 1))], [torch.zeros(1)]).wait()
    began_s = time.perf_counter()
    if RANK == 0:
        multiply(1000)
        torch.cuda.synchronize()
    hosts.allgather([list(torch.zeros(2, 1))], [torch.zeros(1)]).wait()
    return time.perf_counter() - began_s


def probed(work):
    """Return the host's and the device's seconds, as Stageward's probe times them."""
    (durations,) = timed_runs(torch.device("cuda"), work)
    return median_of(durations)


def keep_host_busy():
    simulated_clock.move_host_to(simulated_clock.host_time_s() + 0.02)


def launch_late():
    keep_host_busy()
    multiply()


def launch_late_after_waiting():
    multiply()
    torch.cuda.synchronize()
    launch_late()


def small_sum():
    numbers = torch.arange(4.0, device="cuda") * (RANK + 1)
    dist.all_reduce(numbers)
    return numbers.tolist()


def main():
    torch.cuda.set_device(RANK)
    store = dist.FileStore(os.environ["STORE"], 2)
    dist.init_process_group("nccl", store=store, rank=RANK, world_size=2)
    hosts = dist.ProcessGroupGloo(dist.PrefixStore("hosts", store), RANK, 2)
    floats = empty(SIDE, SIDE, dtype=torch.float32)
    halves = empty(SIDE, SIDE)
    results = {
        "product": device_s(multiply),
        "float32 product": device_s(lambda: floats @ floats),
        "mixed product": device_s(lambda: torch.addmm(floats, halves, halves, out_dtype=torch.float32, out=floats)),
        "addition": device_s(lambda: floats + floats),
        "cast": device_s(floats.bfloat16),
        "attention": device_s(attend),
        "transfer": device_s(pass_on),
        "late transfer": device_s(pass_on_late),
        "all-reduce": device_s(lambda: dist.all_reduce(floats)),
        "overlap": device_s(sum_beside_products),
        "sleep": device_s(lambda: torch.cuda._sleep(10**9)),
        "probed late launch": probed(launch_late),
        "probed wait": probed(launch_late_after_waiting),
        "full queue": waited_s(lambda: multiply(2024)),
        "late host": meet_late_host(hosts),
        "small sum": small_sum(),
        "large sum": floats.fill_(1).sum().item(),
    }
    print(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
