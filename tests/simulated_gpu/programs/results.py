"""Programs for four ranks on torch's own NCCL back end. Each checks its results against the same work on the CPU."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

from tests.simulated_gpu.programs.registry import RANKS, program

WIDTH = 8
STEPS = 3


def build():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, 16), nn.GELU(), nn.Linear(16, WIDTH)) for _ in range(RANKS)]
    return nn.Sequential(*blocks).double()


def batch(step):
    return torch.randn(2 * RANKS, WIDTH, dtype=torch.double, generator=torch.Generator().manual_seed(step))


def train(model, rows):
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(STEPS):
        optimizer.zero_grad()
        model(rows(batch(step))).square().mean().backward()
        optimizer.step()


def assert_trained_as_on_the_cpu(model, part=lambda whole: whole, **tolerances):
    expected = build()
    train(expected, lambda rows: rows)
    weights = [weight.full_tensor() if isinstance(weight, DTensor) else weight for weight in model.parameters()]
    assert_close([weight.cpu() for weight in weights], list(part(expected).parameters()), **tolerances)


def numbers(rank, count=RANKS, dtype=torch.float, device="cuda"):
    return torch.arange(1, count + 1, device=device).add(rank).to(dtype)


def of_all_ranks(**options):
    return torch.stack([numbers(other, **options) for other in range(RANKS)])


@program
def reductions(rank):
    folds = {"SUM": torch.sum, "PRODUCT": torch.prod, "MAX": torch.amax, "MIN": torch.amin, "AVG": torch.mean}
    for dtype in (torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64):
        for name, fold in folds.items():
            tensor = numbers(rank, dtype=dtype)
            dist.all_reduce(tensor, getattr(dist.ReduceOp, name))
            assert_close(tensor.cpu(), fold(of_all_ranks(device="cpu"), 0).to(dtype))
    tensor = numbers(rank)
    dist.all_reduce(tensor, dist._make_nccl_premul_sum(0.5))
    assert_close(tensor, of_all_ranks().sum(0) / 2)


@program
def collectives(rank):
    everyones = of_all_ranks()
    tensor = numbers(rank)
    dist.broadcast(tensor, 2)
    assert_close(tensor, everyones[2])

    tensor = numbers(rank)
    dist.reduce(tensor, 1)
    assert_close(tensor, everyones.sum(0) if rank == 1 else everyones[rank])

    gathered = torch.empty_like(everyones)
    dist.all_gather(list(gathered), numbers(rank), async_op=True).wait()
    assert_close(gathered, everyones)

    share = torch.empty(1, device="cuda")
    dist.reduce_scatter(share, list(numbers(rank).chunk(RANKS)))
    assert_close(share[0], everyones.sum(0)[rank])

    gathered = torch.zeros_like(everyones)
    dist.gather(numbers(rank), list(gathered) if rank == 3 else None, 3)
    assert_close(gathered, everyones * (rank == 3))

    dist.scatter(tensor, list(everyones * 2) if rank == 1 else None, 1)
    assert_close(tensor, everyones[rank] * 2)

    names = [None] * RANKS
    dist.all_gather_object(names, "rank" * rank)
    assert names == ["rank" * other for other in range(RANKS)]
    dist.barrier()


@program
def all_to_all(rank):
    taken = torch.empty(RANKS, device="cuda")
    dist.all_to_all_single(taken, numbers(10 * rank))
    assert taken.tolist() == [10 * other + rank + 1 for other in range(RANKS)]

    uneven = [torch.empty(other, device="cuda") for other in range(RANKS)]
    dist.all_to_all(uneven, [numbers(other, rank) for other in range(RANKS)])
    assert_close(uneven, [numbers(rank, other) for other in range(RANKS)])


@program
def ring(rank):
    """The messages are too large to be buffered, so the sends and the receives have to run side by side."""
    count = 1 << 20
    taken = torch.empty(count, device="cuda")
    sending = dist.P2POp(dist.isend, numbers(rank, count), (rank + 1) % RANKS)
    receiving = dist.P2POp(dist.irecv, taken, (rank - 1) % RANKS)
    for work in dist.batch_isend_irecv([sending, receiving]):
        work.wait()
    assert torch.equal(taken, numbers((rank - 1) % RANKS, count))


@program
def pairs(rank):
    tensor = numbers(rank)
    (dist.recv if rank % 2 else dist.send)(tensor, rank ^ 1)
    assert_close(tensor, numbers(rank & ~1))

    group, _ = dist.new_subgroups_by_enumeration([[0, 3], [1, 2]])
    dist.all_reduce(tensor, group=group)
    assert_close(tensor, numbers(0) + numbers(2))


@program
def ddp(rank):
    model = build().cuda()
    train(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001), lambda rows: rows.chunk(RANKS)[rank].cuda())
    assert_trained_as_on_the_cpu(model)


def shard(model, **options):
    for module in (*model, model):
        fully_shard(module, **options)


@program
def fsdp(rank):
    model = build()
    shard(model)
    train(model, lambda rows: rows.chunk(RANKS)[rank].cuda())
    assert_trained_as_on_the_cpu(model)


@program
def hsdp_in_bfloat16(rank):
    model = build()
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("replicas", "shards"))
    shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    train(model, lambda rows: rows.chunk(RANKS)[rank].cuda())
    assert_trained_as_on_the_cpu(model, atol=2e-3 * STEPS, rtol=0)


@program
def fsdp_with_split_layers(rank):
    model = build().cuda()
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("data", "tensor"))
    for block in model:
        parallelize_module(block, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    shard(model, mesh=mesh["data"])
    train(model, lambda rows: rows.chunk(2)[mesh["data"].get_local_rank()].cuda())
    assert_trained_as_on_the_cpu(model)


@program
def pipelining(rank):
    block = build()[rank].cuda()
    stage = PipelineStage(block, rank, RANKS, torch.device("cuda", torch.cuda.current_device()))
    schedule = Schedule1F1B(stage, RANKS, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.AdamW(block.parameters())
    for step in range(STEPS):
        optimizer.zero_grad()
        rows = batch(step).cuda()
        schedule.step(*[rows] if rank == 0 else [], target=torch.zeros_like(rows) if rank == RANKS - 1 else None)
        optimizer.step()
    assert_trained_as_on_the_cpu(block, lambda whole: whole[rank])


@program
def graph(rank):
    tensor = numbers(rank)
    dist.all_reduce(tensor.clone())
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        total = tensor * 2
        dist.all_reduce(total)
        noise = torch.rand(8, device="cuda")
    torch.cuda.synchronize()  # Torch 2.11 writes the seed at the capture and at a replay, with no wait between them.
    draws = []
    for step in range(STEPS):
        tensor.copy_(numbers(rank) + step)
        captured.replay()
        assert_close(total, 2 * (of_all_ranks() + step).sum(0))
        draws.append(tuple(noise.tolist()))
    assert len(set(draws)) == STEPS
