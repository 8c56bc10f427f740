"""Step time and memory against `torch.distributed.pipelining` over NCCL, with one rank on each of two GPUs or more.

python -m benchmarks.gpu [small] [large] [distilgpt2] [--ranks N] [--rounds N] [--max-ctas N...]
"""

import argparse
import os
import statistics
import sys

import torch

from benchmarks.harness import ROOT, bench, workload
from benchmarks.training import PEER, report

WARM_UP_STEPS = 10


def models(ranks):
    """For each: the workload, its layers, and the steps to run."""
    text = {"text": [str(path) for path in sorted(ROOT.glob("core/stageward/*.py"))], "sequence_length": 512}
    return {
        "small": (workload("Linears", layers=4 * ranks), 4 * ranks, 200),  # Bound by the host.
        "large": (workload("Blocks", layers=4 * ranks, width=4096, rows=2048), 4 * ranks, 30),  # Bound by the GPU.
        "distilgpt2": ({"huggingface": "distilbert/distilgpt2", "args": text}, 8, 40),
    }


def summary(lines):
    """The mean, because a host that runs ahead of its GPU makes single steps look short or long."""
    return statistics.mean(line["seconds"] for line in lines[WARM_UP_STEPS:]), lines[-1]["peak_memory_mb"]


def compare(runs, name, ranks, rounds, max_ctas):
    """Each round runs all contenders in turn, so that a drift of the machine meets them alike."""
    source, layers, steps = models(ranks)[name]
    cut = [(layers + rank) // ranks for rank in range(ranks)]
    pipeline = {"ranks": ranks, "microbatches": 4 * ranks}
    job = {"steps": steps, "device": "cuda", "workload": source}
    plain = pipeline | {"schedule": "1f1b", "layers_per_stage": cut}
    contenders = {"1f1b on the same cut": plain, "auto": pipeline}
    contenders |= {f"1f1b with max_ctas {count}": plain | {"max_ctas": count} for count in max_ctas}
    ours, theirs = {title: [] for title in contenders}, []
    for _ in range(rounds):
        theirs.append(summary(runs.peer(PEER, job | {"pipeline": plain}, ranks)))
        for title, layout in contenders.items():
            ours[title].append(summary(runs.stageward(job | {"pipeline": layout})))
    for title, results in ours.items():
        report(f"{name}, {title}", results, theirs)


if __name__ == "__main__":
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    gpus = torch.cuda.device_count()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--ranks", type=int, default=min(gpus, 8), help="left out: one for each GPU")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--max-ctas", type=int, nargs="*", default=[1, 2, 8, 32], help="tried beside the default")
    options = parser.parse_args()
    if not 2 <= options.ranks <= gpus:
        sys.exit(f"This needs a GPU for each of two ranks or more, and the machine has {gpus}.")
    if unknown := set(options.models) - models(options.ranks).keys():
        sys.exit(f"There is no model '{unknown.pop()}'. Choose from {', '.join(models(options.ranks))}.")
    print(f"{options.ranks} x {torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    if "simulated" in torch.cuda.get_device_name():
        print("Its kernels run on the CPU. This shows that the benchmark runs, and is no speed figure for a GPU.")
    with bench(options.ranks) as runs:
        for name in options.models or models(options.ranks):
            compare(runs, name, options.ranks, options.rounds, options.max_ctas)
