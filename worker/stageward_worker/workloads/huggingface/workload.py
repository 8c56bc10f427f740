"""The workload behind `workload.huggingface`."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stageward.checks import Check
from stageward.errors import BadInput
from stageward.finetuning import Arguments
from stageward.job import Job
from stageward_worker.workloads.contract import CheckedWorkload
from stageward_worker.workloads.huggingface.model.comparison import random_values
from stageward_worker.workloads.huggingface.model.layers import summed_loss
from stageward_worker.workloads.huggingface.model.pretrained import Pretrained
from stageward_worker.workloads.huggingface.text.batches import Examples, Feed, Microbatch
from stageward_worker.workloads.huggingface.text.documents import Reading
from stageward_worker.workloads.huggingface.text.sources import Finder, Source
from stageward_worker.workloads.huggingface.text.tokens import load_corpus

OnTokenising = Callable[[float | None], None]


def find_text(
    job: Job, args: Arguments, key: str, on_download: Callable[[], object] = tuple
) -> tuple[list[Source], Reading, list[str]]:
    """Return the sources under `text` or `eval_text`, how to read them, and any warnings."""
    reading = Reading(f"workload.args.{key}", args.text_field, not args.packing, Check.TEXT in job.waive)
    finder = Finder(reading.setting, args.subset, args.split if key == "text" else args.eval_split, on_download)
    return finder.find(getattr(args, key)), reading, finder.warnings


class LanguageModel:
    """A causal language model and its text, behind the same members as a user's workload class."""

    loss = staticmethod(summed_loss)

    def __init__(self, job: Job, on_tokenising: OnTokenising = lambda share: None) -> None:
        self._job, self.pretrained = job, Pretrained(job)
        self.args = args = self.pretrained.args
        self.pretrained.find_weights()
        cut = self.pretrained.cut
        self.num_layers, self.tied, self.layer = cut.num_layers, cut.tied_names(), self.pretrained.layer
        self.tensor_parallel = cut.tensor_rules(job.tensor_parallel.ranks) if job.tensor_parallel.ranks > 1 else {}
        self.warnings: list[str] = []
        examples = self._read_examples("text", on_tokenising)
        held_out = self._read_examples("eval_text", on_tokenising) if args.eval_text else None
        on_tokenising(None)
        if args.eval_text and not job.eval:
            self.warnings.append("workload.args.eval_text is not used, as the job has no 'eval'. Set eval.every_steps.")
        self.shares_rows = examples.shares_rows or bool(held_out and held_out.shares_rows)
        self.data = Feed(
            job, examples, held_out, args.microbatch_size, shuffle=args.shuffle, with_lengths=cut.has_router_loss
        )

    def microbatch(self, step: int, index: int) -> Microbatch:
        return self.data.prefetcher.get(step, index)

    def eval_microbatch(self, index: int) -> Microbatch:
        return self.data.eval_microbatch(index)

    def optimizer(self, parameters: dict[str, nn.Parameter]) -> torch.optim.Optimizer:
        groups = [
            {
                "params": [p for p in parameters.values() if p.ndim >= 2],
                "weight_decay": self.args.weight_decay,
            },
            {"params": [p for p in parameters.values() if p.ndim < 2], "weight_decay": 0.0},
        ]
        if self.args.optimizer == "sgd":
            return torch.optim.SGD(groups, lr=self.args.learning_rate)
        return torch.optim.AdamW(groups, lr=self.args.learning_rate, fused=True)

    def scheduler(self, optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LRScheduler:
        args, sampler = self.args, self.data.sampler
        return torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda done: learning_rate_factor(args, sampler.steps, done)
        )

    def _read_examples(self, key: str, on_tokenising: OnTokenising) -> Examples:
        tokenizer, length = self.pretrained.tokenizer, self.args.sequence_length
        sources, reading, warnings = find_text(self._job, self.args, key, lambda: on_tokenising(0))
        corpus = load_corpus(sources, reading, tokenizer, on_tokenising)
        examples = Examples(corpus, length, packed=self.args.packing)
        self.warnings += warnings + corpus.warnings
        if examples.cut_off:
            cut_off = (
                f"{reading.setting}: {examples.cut_off:,} of {corpus.conversations:,} conversations have an answer "
                f"that is cut off at the sequence_length of {length:,}."
                + f" Of those, {examples.left_out:,} have none left, and are left out." * bool(examples.left_out)
                + f" To keep them whole, raise it to {int(corpus.answers.max()):,}."
            )
            if not len(examples):
                raise BadInput(cut_off)
            self.warnings.append(cut_off)
        if not len(examples):
            raise BadInput(f"{reading.setting}: the text has no two tokens in a row to learn from. Give more.")
        if corpus.largest_token >= (vocabulary := len(self.pretrained.cut.model.get_input_embeddings().weight)):
            raise BadInput(
                f"workload.args.tokenizer: it gives ids beyond the model's {vocabulary}. Use the model's own."
            )
        return examples


def learning_rate_factor(args: Arguments, steps: int, done: int) -> float:
    """The share of the learning rate for the step after `done` others.

    `transformers.get_scheduler` gives other rates: its warm-up wastes the first step at a rate of zero.
    """
    if done < args.warmup_steps:
        return (done + 1) / args.warmup_steps
    share = min(1.0, (done - args.warmup_steps) / max(1, steps - args.warmup_steps))
    left = {"constant": 1.0, "linear": 1 - share, "cosine": (1 + math.cos(math.pi * share)) / 2}[args.decay]
    floor = args.final_learning_rate / args.learning_rate if args.learning_rate else 0.0
    return floor + (1 - floor) * left


class HuggingFaceWorkload(CheckedWorkload):
    """Adds to `LanguageModel` the check of its cut, and an export that `from_pretrained` can load."""

    source: LanguageModel
    is_built_in = True

    def __init__(self, job: Job, on_tokenising: OnTokenising = lambda share: None) -> None:
        super().__init__(LanguageModel(job, on_tokenising), job)
        self._pretrained = self.source.pretrained
        self.sampler, self.trains_adapter = self.source.data.sampler, bool(self.source.args.lora)

    def loss_chunk_tokens(self, *, on_gpu: bool) -> int:
        return self._pretrained.loss_chunk_tokens(on_gpu=on_gpu)

    def probe_layer(self, index: int) -> nn.Module:
        """Build the layer with random weights, so that a rank reads no weights but those of its own stages."""
        return self._pretrained.cut.layer(
            index, lambda _, like: random_values(like.numel(), like.dtype).view(like.shape) if like.is_meta else like
        )

    def self_check(self) -> list[str]:
        if Check.MODEL not in self.job.waive:
            self._pretrained.check_cut(packed=self.source.shares_rows)
        weights = self._pretrained.weights
        return self.source.warnings + (weights.account() if weights else [])

    def seek_data(self, position: dict[str, Any]) -> None:
        super().seek_data(position)
        self.source.data.prefetcher.forget()

    def exported(self, weights: Iterable[tuple[str, Any]]) -> Iterable[tuple[str, Any]]:
        return self._pretrained.as_saved(weights)

    def export_extras(self, folder: Path) -> None:
        self._pretrained.save_extras(folder)
