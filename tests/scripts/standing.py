"""Scripts that stand still, or only seem to, until the file that `GO` names exists. The first argument names one.

A comment that begins with `HERE` marks a line that a stack has to show.
"""

import ctypes
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

BACKEND = os.environ.get("BACKEND", "gloo")
DEVICE = "cuda" if BACKEND == "nccl" else "cpu"
GO = Path(os.environ["GO"])
RANK = int(os.environ["RANK"])


def join():
    if DEVICE == "cuda":
        torch.cuda.set_device(RANK % torch.cuda.device_count())
    dist.init_process_group(BACKEND)


def wait_to_go():
    while not GO.exists():
        time.sleep(0.2)  # HERE waiting


def keep_the_gil():
    ctypes.PyDLL(None).sleep(1000)  # HERE gil
    sys.exit("A signal has cut the sleep short.")


def train(batches):
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1).to(DEVICE))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in batches:  # HERE loop
        loss = model(batch.to(DEVICE)).sum()
        loss.backward()
        optimizer.step()
        loss.item()


def the_last_keeps_the_gil():
    if int(os.environ["WORLD_SIZE"]) - 1 == RANK:
        keep_the_gil()
    wait_to_go()


def before_joining():
    wait_to_go()


def before_the_first_step():
    join()
    wait_to_go()
    dist.destroy_process_group()


def after_the_last_step():
    join()
    train([torch.ones(8)] * 3)
    dist.destroy_process_group()
    if RANK == 1:
        wait_to_go()


def starts_slowly(way):
    """Stays on one line for `BUSY_S`, while something works for it."""
    until = time.time() + float(os.environ["BUSY_S"])

    def download():
        with GO.open("wb", buffering=0) as file:
            while time.time() < until:
                file.write(bytes(1 << 14))
                time.sleep(0.2)

    if way == "child":
        subprocess.run([sys.executable, "-c", f"import time\nwhile time.time() < {until}: pass"], check=True)
    elif way == "thread":
        thread = threading.Thread(target=download)
        thread.start()
        thread.join()
    else:
        while time.time() < until:
            print(".", end="")
            time.sleep(0.5)


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == 10 and int(os.environ["WORLD_SIZE"]) - 1 == RANK:
            keep_the_gil() if "KEEPS_GIL" in os.environ else wait_to_go()
        return torch.ones(8)


def stuck_loader(method, kind="plain"):
    """Of three workers, number 2 has the sixth batch."""
    loader_class = DataLoader
    if kind == "stateful":
        from torchdata.stateful_dataloader import StatefulDataLoader as loader_class
    options = {"persistent_workers": kind == "persistent", "in_order": kind != "unordered"}
    join()
    train(loader_class(Images(), batch_size=2, num_workers=3, multiprocessing_context=method, **options))
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
