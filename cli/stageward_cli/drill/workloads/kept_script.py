"""The drill's script that never saves: a loop with `stageward.keep`, or a Trainer. It goes wrong as its events say.

Its arguments are a folder, the events as JSON, the number of steps, the device, and `loop` or `trainer`.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import stageward
from stageward_cli.drill.workloads.events import Events

_WIDTH = 32
_ROWS = 4
_STEP_S = 0.1
"""Snapshots get a share of the time, so a step has to take some."""


class _Model(nn.Module):
    """It has dropout, so its result depends on the random generators too."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Dropout(0.1), nn.Linear(_WIDTH, _WIDTH))

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": (self.layers(x) - x.flip(1)).square().mean()}


class _Losses(list[float]):
    """The loss of each step so far, as something that can be kept."""

    def state_dict(self) -> list[float]:
        return list(self)

    def load_state_dict(self, losses: list[float]) -> None:
        self[:] = losses


def _train_in_a_loop(model: nn.Module, steps: int, device: str, begin_step: Callable[[int], None]) -> list[float]:
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    replicated = nn.parallel.DistributedDataParallel(model.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    losses = _Losses()
    torch.manual_seed(dist.get_rank())
    state = stageward.keep(model=replicated, optimizer=optimizer, losses=losses)
    for step in state.steps(steps):
        begin_step(step)
        loss = replicated(torch.randn(_ROWS, _WIDTH).to(device))["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def _train_with_trainer(model: nn.Module, steps: int, device: str, begin_step: Callable[[int], None]) -> list[float]:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class BeginsSteps(TrainerCallback):
        """Tells the drill of each step."""

        def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            begin_step(state.global_step + 1)

    arguments = TrainingArguments(
        os.path.join(sys.argv[1], "trainer"),
        max_steps=steps,
        per_device_train_batch_size=_ROWS,
        learning_rate=1e-2,
        logging_steps=1,
        save_strategy="no",
        use_cpu=device == "cpu",
        ddp_backend="nccl" if device == "cuda" else "gloo",
    )
    rows: Any = [{"x": row} for row in torch.randn(16 * _ROWS, _WIDTH)]
    trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[BeginsSteps()])
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def main(folder: Path, events: Events, steps: int, device: str, framework: str) -> None:
    is_first = os.environ["RANK"] == "0"
    folder.mkdir(exist_ok=True)

    def begin_step(step: int) -> None:
        if is_first:
            with (folder / "steps-begun").open("a") as log:
                print(step, file=log)
        time.sleep(_STEP_S)
        events.step = step
        events.reach("data")

    torch.manual_seed(0)
    model = _Model()
    train = _train_with_trainer if framework == "trainer" else _train_in_a_loop
    losses = train(model, steps, device, begin_step)
    if is_first:
        save_file(model.state_dict(), folder / "model.safetensors")
        lines = (json.dumps({"step": step, "loss": loss}) + "\n" for step, loss in enumerate(losses, start=1))
        (folder / "metrics.jsonl").write_text("".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    folder, listed, steps, device, framework = sys.argv[1:]
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    main(Path(folder, "output"), Events(json.loads(listed), folder), int(steps), device, framework)
