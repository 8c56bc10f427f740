"""Plain scripts, each a function that the first argument names. They import nothing of Stageward's.

A comment that begins with `HERE` marks a line that an incident has to name.
"""

import ctypes
import os
import signal
import sys
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
BACKEND = os.environ.get("BACKEND", "gloo")
DEVICE = "cuda" if BACKEND == "nccl" else "cpu"
FOR_EVER = 1000


def ones(*shape, **options):
    return torch.ones(*shape or [4], device=DEVICE, **options)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(DEVICE)


def train(model, steps, each_step=lambda step: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, steps + 1):
        each_step(step)
        loss = model(ones(2, 8)).sum()
        loss.backward()  # HERE backward
        optimizer.step()


def ddp():
    return nn.parallel.DistributedDataParallel(mlp())


def ring_of_sends():
    dist.send(ones(1 << 24 if DEVICE == "cuda" else 4), (rank + 1) % world)  # HERE ring
    dist.recv(message := ones(), (rank - 1) % world)
    message.sum().item()


def receives_after_many_messages():
    """Rank 0 never waits for its sends, so only their number tells that none is left for rank 1."""
    if rank == 0:
        sends = [dist.isend(ones(), 1, tag=7) for _ in range(3)]
    for _ in range(4):
        dist.recv(ones(), None if rank == 0 else 0, tag=7)  # HERE receives
    return sends


def across_groups():
    groups = [dist.new_group(), dist.new_group()]
    dist.all_reduce(first := ones(), group=groups[rank % 2])  # HERE groups
    dist.all_reduce(first, group=groups[1 - rank % 2])
    first.sum().item()


def a_send_against_a_barrier():
    if rank == 0:
        dist.isend(ones(), 1).wait()  # HERE isend
    dist.barrier()


def a_group_that_only_some_make():
    if rank == 0:
        dist.new_group([0, 1])  # HERE new_group
    dist.barrier()


def ddp_against_another_group():
    other = dist.new_group()
    train(ddp(), 5, lambda step: rank == 1 and step == 3 and dist.barrier(other))


def different_collectives():
    if rank == 1:
        dist.broadcast(result := ones(), 0)  # HERE broadcast
    else:
        dist.all_reduce(result := ones())
    result.sum().item()


def different_sizes():
    dist.all_reduce(ones(4000 if rank == 2 else 400))  # HERE sizes


def a_smaller_size():
    dist.all_reduce(ones(40 if rank == 0 else 400))  # HERE smaller


def different_roots():
    dist.broadcast(ones(), (rank + 1) % world if rank == 1 else 1)  # HERE roots
    dist.recv(ones(), 1) if rank != 1 else None


def a_buffer_too_small():
    dist.send(ones(400), 1) if rank == 0 else dist.recv(ones(4), 0)  # HERE buffer
    dist.barrier()


def fsdp_with_a_skipped_layer():
    from torch.distributed.fsdp import fully_shard

    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 64)).to(DEVICE)
    for layer in model:
        fully_shard(layer)
    for layer in model[:2]:
        layer(ones(2, 8))
    dist.barrier() if rank == 1 else model[2](ones(2, 8))  # HERE fsdp


def dtensor_gathered_on_one_rank():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    sharded = distribute_tensor(ones(8, 8), init_device_mesh(DEVICE, (world,)), [Shard(0)])
    if rank == 0:
        print(sharded.full_tensor().sum().item())  # HERE dtensor
    dist.recv(ones(), 0)


def pipeline(microbatches=4, steps=3):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    layer = nn.Linear(8, 8).to(DEVICE)
    stage, optimizer = PipelineStage(layer, rank, world, torch.device(DEVICE)), torch.optim.SGD(layer.parameters())
    schedule, batch = ScheduleGPipe(stage, microbatches, nn.MSELoss()), ones(2 * microbatches, 8)
    for _ in range(steps):
        schedule.step(*[batch] * (rank == 0), target=batch if rank == world - 1 else None)  # HERE schedule
        optimizer.step()


def pipeline_of_unequal_schedules():
    pipeline(microbatches=4 + rank)


def fewer_batches():
    train(ddp(), 2 if rank == 1 else 4)


def leaves_and_lingers():
    dist.barrier()
    if rank == 0:
        dist.recv(ones(), 1)  # HERE lingers
    kept = dist.group.WORLD
    dist.destroy_process_group()
    time.sleep(FOR_EVER)
    return kept


def never_arrives():
    if rank == 1:
        time.sleep(FOR_EVER)  # HERE sleep
    dist.all_reduce(result := ones())
    result.sum().item()


def holds_the_gil():
    dist.barrier()
    if rank == 1:
        ctypes.PyDLL(None).sleep(FOR_EVER)  # HERE gil
    dist.barrier()


def blocked_alone():
    ctypes.PyDLL(None).sleep(FOR_EVER)  # HERE alone


def harmed(harm):
    for step in range(10):
        if (rank, step, restarts) == (1, 3, 0):
            harm()
        dist.all_reduce(ones())


def killed():
    harmed(lambda: os.kill(os.getpid(), signal.SIGKILL))


def frozen():
    harmed(lambda: os.kill(os.getpid(), signal.SIGSTOP))  # HERE frozen


def exits_with_7():
    harmed(lambda: sys.exit(7))  # HERE exit


def raises_and_cleans_up_slowly():
    try:
        harmed(lambda: 1 / 0)  # HERE raises
    finally:
        dist.destroy_process_group()
        time.sleep(rank == 1)


def killed_while_another_writes():
    if restarts:
        assert os.path.exists(os.environ["SAVED"])
    elif rank == 0:
        save_slowly()
        time.sleep(FOR_EVER)
    else:
        time.sleep(5)
        os.kill(os.getpid(), signal.SIGKILL)


def killed_as_another_begins_to(save, leaves_draft=False):
    """None of its callers has a name that tells of saving, so only the work itself can."""
    dist.barrier()
    awaited = os.environ["SAVED"] + (".draft" if leaves_draft else ".begun")
    if rank == int(os.environ.get("DYING", 1)):
        while not os.path.exists(awaited):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    open(os.environ["SAVED"] + ".begun", "w").close()
    save()
    time.sleep(FOR_EVER)


def fails_while_torch_writes():
    class Slow:
        def __reduce__(self):
            time.sleep(5)
            return int, ()

    killed_as_another_begins_to(
        lambda: torch.save(Slow(), os.environ["SAVED"] + ".draft") or publish(), leaves_draft=True
    )


def fails_while_a_file_is_written():
    def spill():
        with open(os.environ["SAVED"] + ".draft", "wb", buffering=0) as file:
            for _ in range(10):
                file.write(b"weights")
                time.sleep(0.5)
        publish()

    killed_as_another_begins_to(spill)


def fails_while_a_thread_writes():
    killed_as_another_begins_to(threading.Thread(target=save_slowly).start)


def fails_and_writes_on_sigterm():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(save_slowly()))
    killed_as_another_begins_to(lambda: None)


def publish():
    os.rename(os.environ["SAVED"] + ".draft", os.environ["SAVED"])


def save_slowly():
    time.sleep(9)
    open(os.environ["SAVED"], "w").close()


def everyone_sleeps():
    train(ddp(), 5, lambda step: step == 3 and time.sleep(FOR_EVER))


def straggles():
    train(ddp(), FOR_EVER, lambda step: rank == 1 and time.sleep(0.2))


def only_looks_stuck():
    """Nothing here is a hang, though each part lasts longer than the test's `compute_s`."""
    one, other, pause_s = dist.new_group(), dist.new_group(), 3.5
    early = dist.all_reduce(ones(), group=(one, other)[rank], async_op=True)
    time.sleep(pause_s)
    dist.all_reduce(ones(), group=(other, one)[rank])
    early.wait()

    timer = threading.Timer(pause_s, dist.send, [ones(), 1])
    timer.start() if rank == 0 else None
    dist.recv(ones(), 1 - rank)
    dist.send(ones(), 0) if rank == 1 else None

    class Slow:
        def __reduce__(self):
            time.sleep(pause_s)
            return int, ()

    torch.save(Slow(), os.devnull) if rank == 0 else None
    dist.barrier()
    with torch.no_grad():
        time.sleep(pause_s * rank)
    dist.barrier()


def compiled():
    model = torch.compile(ddp(), backend="eager")

    @torch.compile(backend="eager")
    def exchange(x):
        work = dist.all_reduce(x := x + 1, async_op=True)
        work.wait()
        return x * 2

    train(model, 3, lambda step: exchange(ones()))


if __name__ == "__main__":
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    timeout_s = os.environ.get("TIMEOUT_S")
    dist.init_process_group(BACKEND, timeout=timeout_s and timedelta(seconds=float(timeout_s)))
    globals()[sys.argv[1]]()
    if dist.is_initialized():
        dist.destroy_process_group()
