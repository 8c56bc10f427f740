"""A model that is handed over whole, against its hand-written chain and against PyTorch's own `pipeline()`.

python -m benchmarks.whole_models [step] [ops] [finding] [memory] [estimate] [tracers] [--rounds N]

step      A GPT on two ranks with the same cut, in turns. The lines of glue are those that only the pipeline needs.
ops       The same two stages in one process, in turns for each micro-batch, which evens out the machine's drift.
finding   How much later step 1 ends than with the chain, for a GPT of 32 blocks.
memory    The largest of four ranks' peaks, less that of a rank with a tiny model, as a share of the weights' file.
estimate  `stageward estimate` for a GPT that is larger than this machine's memory.
tracers   Which of the tests' models `torch.fx` and `torch.export` capture, so that other micro-batches come out right.
"""

import argparse
import inspect
import json
import logging
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import psutil
import torch
from safetensors.torch import save_file

from benchmarks import gpt, peer_pipeline_split
from benchmarks.harness import ROOT, bench
from benchmarks.training import report, summary
from stageward.spec.job import Job
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.stages.batch import Batch
from stageward_worker.rank.profiling.layer_probe import packed
from stageward_worker.rank.rehearsal.whole_model.find import find_layers
from stageward_worker.rank.speed.model import FastModel
from stageward_worker.tensors.seeds import Seeds
from stageward_worker.workloads.loading import load_workload
from tests.support import whole_models


def job(kind, ranks=2, steps=8, cut=None, **args):
    pipeline = {"ranks": ranks, "microbatches": 8, "schedule": "1f1b"} | ({"layers_per_stage": cut} if cut else {})
    workload = {"python": f"{ROOT}/benchmarks/gpt.py:{kind}", "args": args}
    return {"steps": steps, "device": "cpu", "workload": workload, "pipeline": pipeline}


def lines_in(*definitions):
    return sum(bool(line.strip()) for definition in definitions for line in inspect.getsourcelines(definition)[0])


def step(rounds):
    print(
        f"Lines of glue: {lines_in(gpt.Whole.model)} whole, {lines_in(gpt.Embeddings, gpt.Chain)} as a chain, "
        f"{lines_in(peer_pipeline_split.split, peer_pipeline_split.run_step)} with pipeline()"
    )
    sizes = {"cut": [5, 5], "blocks": 8, "width": 384, "length": 128}
    results = {"Whole": [], "Chain": [], "pipeline()": []}
    with bench() as runs:
        for number in range(rounds):
            for kind in list(results)[:: -1 if number % 2 else 1]:
                if kind == "pipeline()":
                    lines = runs.peer("benchmarks.peer_pipeline_split", job("Whole", **sizes))
                else:
                    lines = runs.stageward(job(kind, **sizes))
                results[kind].append(summary(lines, 2))
    for kind in ("Chain", "pipeline()"):
        report(f"Whole against {kind}", results["Whole"], results[kind])


def ops(rounds):
    def stages_of(kind):
        parsed = Job.parse(job(kind, blocks=8, width=384, length=128))
        workload, device = load_workload(parsed), torch.device("cpu")
        context = RankContext(parsed, workload, device, Seeds(0, device))
        if kind == "Whole":
            find_layers(workload, context, replace(batch, read=partial(workload.microbatch, 1)))
        return list(FastModel(context, [5, 5], [0, 1]).stages.values())

    def seconds(first, last):
        began = time.process_time()
        last.forward(batch, 0, packed(first.forward(batch, 0, None), torch.device("cpu")))
        first.backward(0, packed(last.backward(0, None, split=False), torch.device("cpu")), split=False)
        return time.process_time() - began

    torch.set_num_threads(1)
    batch = Batch(step=1, training=True, upload=lambda data: data)
    whole, chain = stages_of("Whole"), stages_of("Chain")
    ratios = []
    for _ in range(10 * rounds):
        before, between, after = seconds(*whole), seconds(*chain) + seconds(*chain), seconds(*whole)
        ratios.append((before + after) / between)
    low, middle, high = statistics.quantiles(ratios)
    print(f"A micro-batch takes {middle:.3f} of the chain's time (quartiles {low:.3f} and {high:.3f})")


def finding(rounds):
    def seconds(kind):
        began = time.monotonic()
        runs.stageward(job(kind, steps=1, blocks=32, width=256, length=64))
        return time.monotonic() - began

    with bench() as runs:
        pairs = [(seconds("Whole"), seconds("Chain")) for _ in range(rounds)]
    more = [whole - chain for whole, chain in pairs]
    print(
        f"32 blocks: {statistics.median(more):.1f} s more ({min(more):.1f} to {max(more):.1f}) than the chain's "
        f"{statistics.median(chain for _, chain in pairs):.1f} s"
    )


def memory(_):
    sizes = {"blocks": 40, "width": 1024, "length": 16}
    with bench(4) as runs:
        file = runs.scratch() / "model.safetensors"
        save_file(gpt.Whole(**sizes).model().state_dict(), file)
        file_mib = file.stat().st_size / 2**20
        _, empty = summary(runs.stageward(job("Whole", 4, steps=2, blocks=4, width=64, length=16)), 0)
        for trained in ("norms", "all"):
            _, peak = summary(runs.stageward(job("Whole", 4, steps=2, weights=str(file), trained=trained, **sizes)), 0)
            print(
                f"Training {trained}: a peak of {peak:.0f} MiB, of which {empty:.0f} are any rank's. That is "
                f"{peak / file_mib:.2f} of the weights' {file_mib:.0f} MiB, or {(peak - empty) / file_mib:.2f}"
            )


def estimate(_):
    sizes = {"blocks": 80, "width": 8192, "length": 2048}
    with bench() as runs:
        file = runs.scratch() / "job.yaml"
        file.write_text(json.dumps(job("Whole", 16, **sizes)))
        began = time.monotonic()
        subprocess.run([sys.executable, "-m", "stageward_cli", "estimate", file], check=True)
    weights_gib = 12 * sizes["blocks"] * sizes["width"] ** 2 * 4 / 2**30
    machine_gib = psutil.virtual_memory().total / 2**30
    print(f"{weights_gib:.0f} GiB of weights on a machine with {machine_gib:.0f}: {time.monotonic() - began:.0f} s")


def tracers(_):
    def exported(model, args, kwargs):
        def dynamic(value):
            return [torch.export.Dim.AUTO] * value.ndim if torch.is_tensor(value) else None

        names = list(inspect.signature(model.forward).parameters)
        shapes = {name: dynamic(value) for name, value in [*zip(names, args, strict=False), *kwargs.items()]}
        return torch.export.export(model, args, kwargs, dynamic_shapes=shapes).module()

    def as_call(inputs):
        if isinstance(inputs, dict):
            return (), inputs
        return (inputs if isinstance(inputs, tuple) else (inputs,)), {}

    def without_cache(model):
        for module in model.modules():
            if hasattr(module, "config"):
                module.config.use_cache = False
        return model

    def outcome(source, trace):
        try:
            traced, model = trace(without_cache(source.model()), *as_call(source.microbatch(1, 0)[0])), source.model()
            for index in range(4):
                inputs, target = source.microbatch(2, index)
                args, kwargs = as_call(inputs)
                if not torch.allclose(*(source.loss(run(*args, **kwargs), target)[0] for run in (traced, model))):
                    return "another loss"
        except Exception as error:
            return f"{type(error).__name__} ({str(error).splitlines()[0]:.70})"
        return "right"

    logging.disable()
    for kind in ("Gpt", "Bert", "T5", "Vit", "ResNet", "UNet", "Moe", "Mixtral"):
        source = getattr(whole_models, kind)()
        by_fx = outcome(source, lambda model, *_: torch.fx.symbolic_trace(model))
        print(f"{kind}: torch.fx {by_fx}, torch.export {outcome(source, exported)}", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (step, ops, finding, memory, estimate, tracers)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(parts))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options.rounds)
