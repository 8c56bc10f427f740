"""Plain scripts whose ranks part within a model or a framework. The first argument names the function.

A comment that begins with `HERE` marks a line that an incident has to name. `CULPRIT` is the rank that strays.
"""

import contextlib
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
BACKEND = os.environ.get("BACKEND", "gloo")
DEVICE = "cuda" if BACKEND == "nccl" else "cpu"
CULPRIT = int(os.environ.get("CULPRIT", 1))


def strays(step):
    return (rank, step) == (CULPRIT, 6)


def ones(*shape):
    return torch.ones(*shape or [4, 8], device=DEVICE)


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.vision = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        self.text = nn.Linear(8, 1)

    def forward(self, words, has_image=True):
        return self.text(words + self.vision(words) if has_image else words).sum()


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
        self.head = nn.Linear(8, 1)

    def forward(self, x, skipped=None):
        return self.head(sum(expert(x) for index, expert in enumerate(self.experts) if index != skipped)).sum()


def steps_of(model, last=10):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for step in range(1, last + 1):
        yield step, optimizer


def ddp(model=None, **options):
    return DistributedDataParallel((model or Captioner()).to(DEVICE), **options)


def fsdp2(model, parts):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    mesh = init_device_mesh(DEVICE, (world,))
    for part in (*parts, model):
        fully_shard(part.to(DEVICE), mesh=mesh)
    return model


def sharded_mixture():
    model = Mixture()
    return fsdp2(model, model.experts)


def train(model, after_step=lambda step: None, arguments=lambda step: (), last=10):
    for step, optimizer in steps_of(model, last):
        model(ones(), *arguments(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(step)


def log(step):
    dist.all_reduce(ones(1))  # HERE log


def has_image(step):
    return [not strays(step)]


def skipped_tower():
    train(ddp(), log, has_image)


def skipped_tower_without_logging():
    train(ddp(), arguments=has_image)


def skipped_tower_in_many_buckets():
    train(ddp(bucket_cap_mb=1e-5), log, has_image)


def skipped_tower_in_the_last_step():
    train(ddp(), arguments=has_image, last=6)


def skipped_tower_compiled():
    train(torch.compile(ddp(), backend="aot_eager"), log, has_image)


def skipped_tower_with_accumulation():
    model = ddp()
    for step, optimizer in steps_of(model):
        for is_last in (False, False, True):
            with contextlib.nullcontext() if is_last else model.no_sync():
                model(ones(), is_last and not strays(step)).backward()
        optimizer.step()
        log(step)


def skipped_backward():
    model = ddp()
    for step, optimizer in steps_of(model):
        loss = model(ones())  # HERE forward
        if strays(step):
            continue
        loss.backward()
        optimizer.step()


def skipped_backward_and_stepped():
    model = ddp()
    for step, optimizer in steps_of(model):
        loss = model(ones())
        if not strays(step):
            loss.backward()
        optimizer.step()
        log(step)


def skipped_batch():
    model = ddp()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(120, 8), 4), 1):  # HERE loader
        if strays(step):
            continue
        model(batch.to(DEVICE)).backward()
        optimizer.step()


def fewer_batches():
    train(ddp(), last=5 if rank == CULPRIT else 10)


def skipped_expert(model=None, skipped=1):
    train(model or sharded_mixture(), arguments=lambda step: [skipped if strays(step) else None])


def skipped_sharded_backward():
    model = Mixture()
    fsdp2(model, [*model.experts, model.head])
    for step, optimizer in steps_of(model):
        loss = model(ones())
        if not strays(step):
            loss.backward()
            optimizer.step()


def skipped_last_expert():
    skipped_expert(skipped=2)


def skipped_expert_under_fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    device = torch.cuda.current_device() if DEVICE == "cuda" else torch.device("cpu")
    skipped_expert(
        FullyShardedDataParallel(Mixture(), auto_wrap_policy=ModuleWrapPolicy([nn.Linear]), device_id=device)
    )


def skipped_expert_within_a_shard():
    skipped_expert(fsdp2(Mixture(), []))


def evaluates_alone():
    model = ddp(nn.Sequential(nn.BatchNorm1d(8), Captioner()))

    def evaluate(step):
        if strays(step):
            with torch.no_grad():
                model(ones())  # HERE evaluation
        dist.barrier()

    train(model, evaluate)


def gathers_the_state_alone():
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    model = sharded_mixture()
    options = StateDictOptions(full_state_dict=True)
    train(model, lambda step: strays(step) and get_model_state_dict(model, options=options))  # HERE state


def normalises_alone():
    """SyncBatchNorm runs only on GPUs."""
    norm = nn.SyncBatchNorm(8).to(DEVICE)
    train(ddp(), lambda step: strays(step) and norm(ones()))  # HERE norm


def saves_alone():
    import torch.distributed.checkpoint as dcp

    model = ddp()
    train(model, lambda step: strays(step) and dcp.save(model.state_dict(), checkpoint_id=sys.argv[2]))  # HERE save


def only_logs(each_step):
    model = nn.Linear(1, 1)
    for step, optimizer in steps_of(model, 100):
        optimizer.step()
        each_step(step)
    ones().sum().item()


def logs_alone_in_the_first_step():
    train(ddp(), lambda step: rank == CULPRIT and log(step))


def one_more_all_reduce():
    def each_step(step):
        if strays(step):
            dist.all_reduce(ones(1))  # HERE extra
        log(step)

    only_logs(each_step)


def one_fewer_all_reduce():
    only_logs(lambda step: strays(step) or log(step))


def skipped_new_group():
    if rank != CULPRIT:
        dist.new_group([each for each in range(world) if each != CULPRIT])  # HERE new_group
    dist.all_reduce(result := ones(), group=dist.new_group(list(range(world))))
    result.sum().item()


def skipped_new_group_on_a_bound_device():
    skipped_new_group()


def differs_and_is_healthy():
    """The ranks use different lines, step at different times, and make groups in all the ways that are allowed."""
    from torch.distributed.tensor import init_device_mesh

    init_device_mesh(DEVICE, (1, world))
    dist.new_group([0])
    dist.new_group([rank], use_local_synchronization=True)
    time.sleep(3 * (rank == CULPRIT))
    group = dist.new_group(list(range(world)))
    for step, optimizer in steps_of(nn.Linear(1, 1)):
        if rank == CULPRIT:
            time.sleep(3 * (step == 6))
            dist.all_reduce(result := ones(), group=group)
        optimizer.step()
        if rank != CULPRIT:
            dist.all_reduce(result := ones(), group=group)
        result.sum().item()


if __name__ == "__main__":
    device = None
    if DEVICE == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group(BACKEND, device_id=device if sys.argv[1].endswith("bound_device") else None)
    globals()[sys.argv[1]]()
    dist.destroy_process_group()
