"""An ordinary DDP loop with an ordinary mistake: only rank 0 logs the loss, but summing it takes all ranks."""

import os
import sys

import torch
import torch.distributed as dist

backend = sys.argv[1] if sys.argv[1:] else "gloo"  # Or nccl.
device = "cuda" if backend == "nccl" else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
dist.init_process_group(backend)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1, device=device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(1, 101):
    loss = model(torch.randn(8, 16, device=device)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0 and dist.get_rank() == 0:
        dist.reduce(loss.detach(), dst=0)
        print(f"step {step}: loss {loss.item() / dist.get_world_size():.3f}")
dist.destroy_process_group()
