"""The Trainer script that `benchmarks.kept_state` runs under both launchers. It imports nothing of Stageward's.

It saves every 100 steps, and resumes from its last checkpoint. Each rank notes each step that it has finished.
"""

import hashlib
import json
import os
import sys
import time
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

STEPS, ROWS = map(int, sys.argv[1:])
SAVE_STEPS, TOKENS, WORDS = 100, 128, 512
RANK = int(os.environ["RANK"])


class NotesSteps(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        with open(f"rank-{RANK}.jsonl", "a") as log:
            print(json.dumps({"step": state.global_step, "pid": os.getpid(), "time": time.time()}), file=log)


torch.manual_seed(0)
config = GPT2Config(
    vocab_size=WORDS, n_positions=TOKENS, n_embd=128, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0
)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(WORDS, (4000, TOKENS))]
arguments = TrainingArguments(
    "output",
    max_steps=STEPS,
    save_steps=SAVE_STEPS,
    per_device_train_batch_size=ROWS,
    use_cpu=True,
    ddp_backend="gloo",
    disable_tqdm=True,
)
os.makedirs("output", exist_ok=True)
trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=rows, callbacks=[NotesSteps()])
trainer.train(get_last_checkpoint("output"))
if RANK == 0:
    weights = b"".join(value.numpy().tobytes() for value in trainer.model.state_dict().values())
    Path("weights").write_text(hashlib.sha256(weights).hexdigest())
