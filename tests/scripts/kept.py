"""Training scripts that never save, with dropout and shuffled data. Rank 0 prints a digest of the final weights.

The argument names the script. `FAULTS` maps a step to what the last rank does in it, once.
"""

import hashlib
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

STEPS = int(os.environ.get("STEPS", 14))
RANK = int(os.environ["RANK"])
WORLD = int(os.environ["WORLD_SIZE"])
BACKEND = os.environ.get("BACKEND", "gloo")
DEVICE = "cpu" if BACKEND == "gloo" else "cuda"
WORKERS = int(os.environ.get("WORKERS", 0))
FAULTS = json.loads(os.environ.get("FAULTS", "{}"))


def reach(step):
    with open(f"steps-{RANK}", "a") as log:
        print(step, file=log)
    fault = FAULTS.get(str(step))
    marker = Path(f"fault-{step}")
    if fault and RANK == WORLD - 1 and not marker.exists():
        marker.touch()
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "raise":
            raise RuntimeError(f"A fault in step {step}.")
        time.sleep(1000)


def snapshot_after_every_step():
    """Snapshots are due by the clock, and a test has to know after which steps there are some."""
    if "_STAGEWARD_KEEPER" not in os.environ:
        return
    from stageward_worker.script.keeping import run

    ask = run.AgentLink.ask
    offer = run.TrainingRun.offer_snapshot

    def ask_until_there_is_room(link, question, **details):
        while not (answer := ask(link, question, **details)).get("folder", True):
            time.sleep(0.005)
        return answer

    def offer_at_chosen_steps(training, step, save):
        if step % int(os.environ.get("EVERY", 1)) == 0:
            offer(training, step, save)

    run.TrainingRun.offer_snapshot = offer_at_chosen_steps
    run.AgentLink.ask = ask_until_there_is_room
    run.TIME_SHARE = float("inf")
    run._PATIENCE_S = (60, 60)


class Rows(torch.utils.data.Dataset):
    """Five batches of two for each of two ranks."""

    def __len__(self):
        return int(os.environ.get("ROWS", 20))

    def __getitem__(self, index):
        row = torch.randn(4, generator=torch.Generator().manual_seed(index))
        return {"x": row + random.random() if "NOISY" in os.environ else row}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7), nn.Dropout(0.3), nn.Linear(7, 4))

    def forward(self, x):
        return {"loss": (self.layers(x) - x.flip(1)).square().mean()}


def finish(model, optimizer=None):
    tensors = list(model.state_dict().values())
    if optimizer:
        tensors += [value for state in optimizer.state.values() for value in state.values()]
    values = [(tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).tolist() for tensor in tensors]
    if RANK == 0:
        print("weights", hashlib.sha256(str(values).encode()).hexdigest())


def by_hand(is_sharded):
    from torchdata.stateful_dataloader import StatefulDataLoader

    import stageward

    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(BACKEND)
    model = Net().to(DEVICE)
    if is_sharded:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh(DEVICE, (WORLD,))
        fully_shard(model.layers[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(RANK)
    optimizer = torch.optim.AdamW(model.parameters(), lr=float(os.environ.get("LR", 0.01)))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8)
    sampler = torch.utils.data.DistributedSampler(Rows())
    loader = StatefulDataLoader(Rows(), batch_size=2, sampler=sampler, num_workers=WORKERS)
    state = stageward.keep(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)

    def batches():
        while True:
            sampler.set_epoch(state.step // len(loader))
            yield from loader

    for step, batch in zip(state.steps(STEPS), batches(), strict=False):
        reach(step)
        model(batch["x"].to(DEVICE))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    finish(model, optimizer)


def with_trainer():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Faults(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            reach(state.global_step + 1)

    options = {"max_steps": STEPS, "per_device_train_batch_size": 2, "learning_rate": 0.01, "disable_tqdm": True}
    options |= {"save_strategy": "no", "eval_strategy": "steps", "eval_steps": 3, "dataloader_num_workers": WORKERS}
    options |= json.loads(os.environ.get("OPTIONS", "{}"))
    arguments = TrainingArguments("output", use_cpu=DEVICE == "cpu", ddp_backend=BACKEND, **options)
    trainer = Trainer(Net(), arguments, train_dataset=Rows(), eval_dataset=Rows(), callbacks=[Faults()])
    trainer.train(any(Path("output").glob("checkpoint-*")))
    finish(trainer.model)


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            reach(self.global_step + 1)
            return self.net(**batch)["loss"]

        def validation_step(self, batch):
            self.net(**batch)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    module = Module()
    options = {"max_steps": STEPS, "enable_checkpointing": False, "logger": False, "enable_progress_bar": False}
    options |= json.loads(os.environ.get("OPTIONS", "{}"))
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = lightning.Trainer(accelerator=DEVICE, devices=devices, num_nodes=WORLD // devices, **options)
    loader = torch.utils.data.DataLoader(Rows(), batch_size=2, shuffle=True, num_workers=WORKERS)
    trainer.fit(module, loader, torch.utils.data.DataLoader(Rows(), batch_size=10))
    finish(module)


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    snapshot_after_every_step()
    scripts = {"trainer": with_trainer, "lightning": with_lightning}
    scripts |= {"ddp": lambda: by_hand(is_sharded=False), "fsdp": lambda: by_hand(is_sharded=True)}
    scripts[sys.argv[1]]()
    if dist.is_initialized():
        dist.barrier()  # Gloo aborts if one of its threads still holds a tensor when Python exits.
        dist.destroy_process_group()
