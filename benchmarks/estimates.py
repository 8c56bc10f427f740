"""`stageward estimate`, and a job's own predictions, against what it then measures.

python -m benchmarks.estimates [NAME ...]

Each job runs for five steps, and the peak is that of its largest rank. The predictions leave out the copy from which a
checkpoint is written, and Python's work between ops, which is much of a small model's step. If the machine's speed
changes between the probe and the steps, the predicted time is off by as much.
"""

import json
import subprocess
import sys

from benchmarks.harness import ROOT, bench, workload
from benchmarks.training import errors_of, summary

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA = {"rank": 16}


def job(source, ranks=2, schedule="1f1b", **more):
    pipeline = {"ranks": ranks, "microbatches": 4, "schedule": schedule}
    return {"steps": 5, "device": "cpu", "workload": source, "pipeline": pipeline, **more}


def model(name, tokens=256, **args):
    return {"huggingface": name, "args": {"text": f"{ROOT}/docs/*.md", "sequence_length": tokens, **args}}


JOBS = {
    "distilgpt2": job(model(GPT2, 128)),
    "distilgpt2, one rank": job(model(GPT2), 1),
    "distilgpt2, 2 x 512 tokens": job(model(GPT2, 512, microbatch_size=2)),
    "distilgpt2, gpipe": job(model(GPT2, 512), schedule="gpipe"),
    "distilgpt2, auto": job(model(GPT2), schedule="auto"),
    "distilgpt2, replicas": job(model(GPT2, 128), 1, data_parallel={"ranks": 2}),
    "distilgpt2, checkpoints": job(model(GPT2, 128), checkpoint={"every_steps": 1}),
    "distilgpt2, lora": job(model(GPT2, lora=LORA)),
    "SmolLM2": job(model(SMOL)),
    "SmolLM2, recompute": job(model(SMOL, 512), recompute=True),
    "SmolLM2, zero_bubble": job(model(SMOL), schedule="zero_bubble"),
    "SmolLM2, lora": job(model(SMOL, lora=LORA)),
    "SmolLM2, lora in bf16": job(model(SMOL, 128, lora=LORA, dtype="bfloat16")),
    "8 x Linear(64)": job(workload("Linears")),
    "16 x Linear(2048)": job(workload("Blocks", width=2048, rows=256)),
}

if __name__ == "__main__":
    with bench() as runs:
        for name in sys.argv[1:] or JOBS:
            (file := runs.scratch() / "job.json").write_text(json.dumps(JOBS[name]))
            command = [sys.executable, "-m", "stageward_cli", "estimate", "--json", file]
            estimate = json.loads(subprocess.check_output(command))
            seconds, peak = summary(lines := runs.stageward(JOBS[name]), 2)
            times = [line["seconds"] for line in lines[2:]]
            print(
                f"{name}: the estimate is {estimate['peak_memory_mb'] / peak:.2f} of the measured {peak:,.0f} MiB; "
                f"{errors_of(runs.record['plan'], seconds, peak)}; steps differ by {max(times) / min(times) - 1:.0%}",
                flush=True,
            )
