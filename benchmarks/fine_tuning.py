"""The tutorial's chat tuning beside TRL's `SFTTrainer`: the loss curve, the step time and the peak memory.

pip install -e ".[benchmarks]" && python -m benchmarks.fine_tuning [--rounds N]

Both start from the same adapter, and read the same conversations in the same order. TRL is one process with all cores.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys

from benchmarks.harness import ROOT, bench
from stageward.spec.files import read_job

STEPS, CONVERSATIONS = 15, 40


def job_with(text, **args):
    job = read_job(ROOT / "examples/chat.yaml").model_dump(mode="json", exclude_defaults=True)
    job["workload"]["args"] |= {"text": str(text), "shuffle": False, "weight_decay": 0, "learning_rate": 1e-3, **args}
    return job | {"epochs": None, "steps": STEPS, "device": "cpu"}


def trl(folder, job):
    (folder / "job.json").write_text(json.dumps(job))
    environment = os.environ | {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
    command = [sys.executable, "-m", "benchmarks.peer_trl", folder]
    subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL, check=True)
    return json.loads((folder / "metrics.json").read_text())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with bench() as runs:
        # With whole steps in an epoch, neither side has a short one.
        rows = (ROOT / "examples/chat.jsonl").read_text().splitlines(keepends=True)[:CONVERSATIONS]
        (text := runs.scratch() / "chat.jsonl").write_text("".join(rows))
        start = runs.client.wait(runs.submit(job_with(text, learning_rate=0) | {"steps": 1}))["output"]
        job = job_with(text)
        pairs = [(runs.stageward(job), trl(runs.scratch(), job | {"start": start})) for _ in range(rounds)]
    print("step  Stageward  TRL")
    for step, (ours, theirs) in enumerate(zip(*pairs[0], strict=True), start=1):
        print(f"{step:4}  {ours['loss']:9.4f}  {theirs['loss']:.4f}")
    for key, summary in (("seconds", statistics.median), ("peak_memory_mb", max)):
        values = [[summary(line[key] for line in lines[1:]) for lines in pair] for pair in pairs]
        ratios = [ours / theirs for ours, theirs in values]
        ours, theirs = map(statistics.median, zip(*values, strict=True))
        print(
            f"{key}: {statistics.median(ratios):.2f} of TRL's ({min(ratios):.2f} to {max(ratios):.2f}), "
            f"{ours:.2f} against {theirs:.2f}"
        )
