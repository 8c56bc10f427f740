"""TRL's `SFTTrainer` on a job's conversations, from the adapter that the job names under `start`."""

import json
import resource
import sys
import time
from pathlib import Path

import torch
from datasets import load_dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

TURN = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
MARKED_TURN = (
    "{% if message['role'] == 'assistant' %}{{'<|im_start|>assistant\n'}}{% generation %}"
    "{{message['content'] + '<|im_end|>'}}{% endgeneration %}{{'\n'}}{% else %}" + TURN + "{% endif %}"
)
"""TRL needs the answers marked in the template, and SmolLM2's has no marks."""


class Recorder(TrainerCallback):
    def __init__(self):
        self.lines, self._last = [], time.monotonic()

    def on_log(self, *_, logs, **__):
        if "loss" in logs:
            began, self._last = self._last, time.monotonic()
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            self.lines.append({"loss": logs["loss"], "seconds": self._last - began, "peak_memory_mb": peak})


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    job = json.loads((folder / "job.json").read_text())
    name, args = job["workload"]["huggingface"], job["workload"]["args"]
    tokenizer = AutoTokenizer.from_pretrained(name)
    assert TURN in tokenizer.chat_template
    tokenizer.chat_template = tokenizer.chat_template.replace(TURN, MARKED_TURN)
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config = SFTConfig(
        output_dir=str(folder),
        max_steps=job["steps"],
        per_device_train_batch_size=args["microbatch_size"],
        gradient_accumulation_steps=job["pipeline"]["microbatches"],
        learning_rate=args["learning_rate"],
        lr_scheduler_type="constant",
        weight_decay=args["weight_decay"],
        max_grad_norm=job["clip_grad_norm"],
        train_sampling_strategy="sequential",
        assistant_only_loss=True,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = load_dataset("json", data_files=args["text"], split="train", cache_dir=str(folder))
    model, recorder = PeftModel.from_pretrained(base, job["start"], is_trainable=True), Recorder()
    SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer, callbacks=[recorder]).train()
    (folder / "metrics.json").write_text(json.dumps(recorder.lines))
