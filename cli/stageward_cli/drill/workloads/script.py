"""The plain script of `stageward drill`: a DDP loop that keeps its own checkpoint, and goes wrong as its events say.

Its arguments are a folder, the events as JSON, the number of steps, and the device. Stageward sees only the effects.
"""

import json
import os
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

from stageward_cli.drill.workloads.events import Events

_WIDTH = 32
_SAVE_EVERY = 2


def main(folder: Path, events: Events, steps: int, device: torch.device) -> None:
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank = dist.get_rank()
    world = dist.get_world_size()
    checkpoint = folder / "checkpoint.pt"
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Tanh(), nn.Linear(_WIDTH, _WIDTH)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    losses: list[float] = []
    if checkpoint.exists():
        weights, state, losses = torch.load(checkpoint, map_location="cpu")  # Or all ranks would touch GPU 0.
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    # DDP would otherwise reorder its buckets after a process's first step, and the order of a sum changes its bits.
    replicated = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

    for step in range(len(losses) + 1, steps + 1):
        events.step = step
        events.reach("data")
        x = torch.randn(8, _WIDTH, generator=torch.Generator().manual_seed(step * world + rank)).to(device)
        if events.reach("leave"):
            return
        loss = (replicated(x) - x.flip(1)).square().mean()
        events.reach("forward")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        events.reach("optimizer")
        losses.append(_exchange(loss.detach(), events))
        if rank == 0 and step % _SAVE_EVERY == 0:
            save(checkpoint, (model.state_dict(), optimizer.state_dict(), losses), events)
    if rank == 0:
        save_file(model.state_dict(), folder / "model.safetensors")
        lines = (json.dumps({"step": step, "loss": loss}) + "\n" for step, loss in enumerate(losses, start=1))
        (folder / "metrics.jsonl").write_text("".join(lines))
    dist.destroy_process_group()


def _exchange(loss: torch.Tensor, events: Events) -> float:
    """Pass the loss round a ring, which rank 0 starts, and then sum it."""
    rank = dist.get_rank()
    world = dist.get_world_size()
    passed = loss.clone()
    starts = rank == 0 and not events.reach("order")
    if starts and events.reach("thread") and not loss.is_cuda:  # NCCL takes a group's ops from one thread only.
        # Until it sends, all ranks wait for each other, and yet that is no deadlock.
        threading.Thread(target=_start_ring, args=(loss, events)).start()
    elif starts:
        _start_ring(loss, events)
    dist.recv(passed, (rank - 1) % world)
    if not starts:
        dist.send(loss, (rank + 1) % world)
    if events.reach("collective"):
        dist.barrier()
    passed = passed.repeat(4096 if events.reach("size") else 64)
    dist.all_reduce(passed)
    return float(passed[0].item())


def _start_ring(loss: torch.Tensor, events: Events) -> None:
    events.reach("ring")
    dist.send(loss, 1)


def save(path: Path, state: object, events: Events) -> None:
    draft = path.with_suffix(".draft")
    torch.save(state, draft)
    events.reach("save")
    draft.replace(path)


if __name__ == "__main__":
    folder, listed, steps, kind = sys.argv[1:]
    if kind == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    main(Path(folder, "output"), Events(json.loads(listed), folder), int(steps), torch.device(kind))
