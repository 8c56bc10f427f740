"""Plain scripts on NCCL, where a host runs ahead of its GPU. The first argument names the function.

A comment that begins with `HERE` marks a line that an incident has to name.
"""

import ctypes
import hashlib
import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
PAUSE_S, HUNG_S = 5, 60
LARGE = 1 << 24
"""NCCL buffers a send of fewer elements, and so hides a deadlock."""


def ones(*shape):
    return torch.ones(*shape or [4], device=DEVICE)


def work_on_gpu(seconds):
    torch.cuda._sleep(int(seconds * 2e9))


def work_on_host(seconds):
    """One long call, in which the host spins on one line as it does when it waits for its GPU."""
    began = time.monotonic()
    hashlib.pbkdf2_hmac("sha256", b"", b"", 100_000)
    hashlib.pbkdf2_hmac("sha256", b"", b"", 1 + int(100_000 * seconds / (time.monotonic() - began)))


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(DEVICE)


def ddp():
    return nn.parallel.DistributedDataParallel(mlp())  # HERE ddp


def train(model, steps, each_step=lambda step: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, steps + 1):
        loss = model(ones(2, 8)).sum()
        each_step(step)
        loss.backward()
        if torch.isnan(loss):  # HERE isnan
            raise ValueError
        optimizer.step()


def connected(*groups):
    for group in groups or [None]:
        dist.all_reduce(result := ones(), group=group)
        result.sum().item()
    return groups


def exchange(*ops):
    for work in dist.batch_isend_irecv([dist.P2POp(op, ones(LARGE), peer) for op, peer in ops]):
        work.wait()
    torch.cuda.synchronize()  # HERE batch


# Healthy scripts


def late_in_a_mesh():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh, model = init_device_mesh("cuda", (2, 2), mesh_dim_names=("replicate", "shard")), mlp()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    train(model, 4, lambda step: (rank, step) == (3, 3) and time.sleep(PAUSE_S))


def late_in_a_mesh_with_tensor_ranks():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh, model = init_device_mesh("cuda", (2, 2), mesh_dim_names=("data", "tensor")), mlp()
    parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["data"])
    train(model, 4, lambda step: (rank, step) == (3, 3) and work_on_gpu(PAUSE_S))


def late_on_the_host():
    train(ddp(), 4, lambda step: (rank, step) == (1, 3) and work_on_host(PAUSE_S))
    connected()
    work_on_host(PAUSE_S * rank)
    dist.barrier()


def a_barrier_behind_work():
    connected()
    for seconds in (PAUSE_S, PAUSE_S * rank):
        work_on_gpu(seconds)
        dist.barrier()


def a_rarely_used_group():
    """Flight Recorder keeps only the last 2,000 entries."""
    (rare,) = connected(dist.new_group())
    for _ in range(2100):
        dist.all_reduce(ones())
    work_on_host(PAUSE_S * rank)
    connected(rare)


def a_first_all_to_all():
    connected()
    work_on_gpu(PAUSE_S * (rank == 0))
    time.sleep(PAUSE_S / 2 * rank)
    dist.all_to_all_single(result := ones(4 * world), ones(4 * world))
    result.sum().item()


def parts_of_different_sizes():
    connected()
    time.sleep(PAUSE_S * (rank == 2))
    dist.all_gather(parts := [ones(1 + each) for each in range(world)], ones(1 + rank))
    parts[0].item()


def small_sends_before_work():
    """Both send first, which works only because NCCL buffers what is small."""
    for turn in (0, 1):
        (dist.send if rank == turn else dist.recv)(ones(), 1 - rank)
    sent = dist.isend(ones(), 1 - rank)
    work_on_gpu(PAUSE_S)
    torch.cuda.synchronize()
    dist.recv(ones(), 1 - rank)
    sent.wait()


def works_on_the_host_between_nccl_and_gloo():
    """Rank 0 stands on one line with an op under way, as if it waited for its GPU."""
    on_gloo = dist.new_group(backend="gloo")
    train(ddp(), 1)
    connected()
    result = ones()
    if rank == 0:
        dist.all_reduce(result)
        work_on_host(PAUSE_S)
    dist.barrier(on_gloo)
    if rank == 1:
        dist.all_reduce(result)


def replayed_graphs():
    train(ddp(), 2)
    total, graph = ones(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work_on_gpu(0.1)
        dist.all_reduce(total)
    for _ in range(10 * PAUSE_S):
        graph.replay()
        torch.cuda.synchronize()


def a_backward_that_compiles_late():
    """On a GPU, that is on autograd's own thread, with none of the user's code on its stack."""
    from torch._dynamo.backends.common import aot_autograd

    source = "import time\ndef compile(graph, _):\n    for _ in range(50):\n        time.sleep(0.05)\n"
    source += "        time.sleep(0.05)\n    return graph.forward"
    package = {}
    exec(compile(source, "/lib/site-packages/torch/_inductor/compile_fx.py", "exec"), package)
    train(ddp(), 2)
    backend = aot_autograd(fw_compiler=lambda graph, _: graph.forward, bw_compiler=package["compile"])
    train(torch.compile(mlp(), backend=backend), 2)


# Hangs


def across_connected_groups():
    """Both hosts issue both collectives. Only the order on their streams differs."""
    groups = connected(dist.new_group(), dist.new_group())
    result = ones()
    result.sum().item()
    for group in groups if rank == 0 else groups[::-1]:
        dist.all_reduce(result, group=group)
    torch.cuda.synchronize()  # HERE crossed


def sends_that_hold_up_receives():
    for turn in (0, 1):
        (dist.send if rank == turn else dist.recv)(ones(LARGE), 1 - rank)
    outgoing, incoming = ones(LARGE), ones(LARGE)
    sent = dist.isend(outgoing, 1 - rank)
    dist.irecv(incoming, 1 - rank).wait()
    torch.cuda.synchronize()  # HERE held
    sent.wait()


def a_batch_that_lacks_a_send():
    exchange((dist.isend, 1 - rank), (dist.irecv, 1 - rank))
    exchange(*[(dist.isend, 1)] * (rank == 0), (dist.irecv, 1 - rank))
    exchange((dist.irecv, 1 - rank))


def fewer_batches_and_a_check_for_nan():
    train(ddp(), 2 if rank == 1 else 4)


def only_starts():
    ddp()


def exits_before_ddp():
    if rank == 1:
        sys.exit()
    ddp()


def a_kernel_hangs():
    train(ddp(), 1)
    result = ones()
    work_on_gpu(HUNG_S * (rank == 1))
    dist.all_reduce(result)
    torch.cuda.synchronize()  # HERE kernel


def a_kernel_hangs_under_ddp():
    train(ddp(), 5, lambda step: (rank, step) == (1, 4) and work_on_gpu(HUNG_S))


def holds_the_gil():
    train(ddp(), 1)
    group = dist.new_group()
    connected(group)
    time.sleep(2)  # The watcher has to report the step, or the limit of the start-up holds.
    if rank == 1:
        ctypes.PyDLL(None).sleep(10 * HUNG_S)  # HERE gil
    connected(group)


def a_full_launch_queue():
    (other,) = connected(dist.new_group())
    model = ddp()
    train(model, 2)
    result = ones().add_(1)
    work_on_gpu(1)  # The queue is full before the next backward's all-reduce ends, so that torch never sees it end.
    model(ones(2, 8)).sum().backward()
    dist.all_reduce(result, group=other if rank else None)
    while True:
        result.add_(1)  # HERE queue


def a_slow_gpu_under_ddp():
    model = ddp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    while True:
        work_on_gpu(0.3 * (rank == 1))
        (loss := model(ones(2, 8)).sum()).backward()
        optimizer.step()
        dist.all_reduce(loss := loss.detach())
        loss.item()


def sleeps_past_the_time_out():
    train(ddp(), 5, lambda step: (rank, step) == (1, 4) and time.sleep(10 * HUNG_S))  # HERE asleep


def a_slow_gpu():
    connected()
    optimizer, result = torch.optim.SGD(mlp().parameters()), ones()
    while True:
        work_on_gpu(0.2 * (rank == 1))
        dist.all_reduce(result)
        torch.cuda.synchronize()
        optimizer.step()


if __name__ == "__main__":
    torch.cuda.set_device(DEVICE)
    timeout = timedelta(seconds=float(os.environ.get("TIMEOUT_S", 600)))
    dist.init_process_group("nccl", timeout=timeout, device_id=DEVICE if "mesh" in sys.argv[1] else None)
    globals()[sys.argv[1]]()
    dist.destroy_process_group()
