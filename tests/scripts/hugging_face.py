"""A `Trainer` script and an Accelerate script, as their manuals have them. In step 4 rank 1 does what `FAULT` says."""

import os
import signal
import sys
import time

import torch
from accelerate import Accelerator
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

STEPS = 6
BACKEND = os.environ.get("BACKEND", "gloo")


class Faulty(GPT2LMHeadModel):
    calls = 0

    def forward(self, input_ids, labels):
        self.calls += self.training
        if (self.calls, os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == (4, "1", "0"):
            if os.environ["FAULT"] == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(1000)  # HERE hugging face
        return super().forward(input_ids=input_ids, labels=labels)


torch.manual_seed(0)
model = Faulty(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (4 * STEPS, 8))]

if sys.argv[1] == "trainer":
    options = {"per_device_train_batch_size": 2, "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    arguments = TrainingArguments(
        sys.argv[2], max_steps=STEPS, use_cpu=BACKEND == "gloo", ddp_backend=BACKEND, **options
    )
    os.makedirs(sys.argv[2], exist_ok=True)
    Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4]).train(get_last_checkpoint(sys.argv[2]))
else:
    accelerator = Accelerator(cpu=BACKEND == "gloo")
    optimizer, loader = torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(rows, batch_size=2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.end_training()
