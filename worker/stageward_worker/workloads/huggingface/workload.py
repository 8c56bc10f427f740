"""The workload behind `workload.huggingface`."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, Field, JsonValue
from torch import nn
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

from stageward.errors import BadInput
from stageward.job import Job, Text
from stageward.schema import Amount, AnyCase, Count, Index, Section, suggest
from stageward_worker.workloads.contract import CheckedWorkload
from stageward_worker.workloads.huggingface.batches import IGNORED, Epochs, Examples, Microbatch, Prefetcher
from stageward_worker.workloads.huggingface.cut import Cut
from stageward_worker.workloads.huggingface.tokens import Reading, load_corpus
from stageward_worker.workloads.huggingface.weights import Weights

Files = Annotated[
    tuple[Text, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    Field(min_length=1),
]


class Arguments(Section):
    """The job file's `workload.args` for a Hugging Face model. `docs/workloads.md` describes each."""

    text: Files
    eval_text: Files | None = None
    text_field: Text = "text"
    packing: bool = True
    shuffle: bool = True
    sequence_length: Count = 128
    microbatch_size: Count = 1
    tokenizer: Text | None = None
    from_scratch: bool = False
    config: dict[str, JsonValue] = Field(default_factory=dict)
    optimizer: Annotated[Literal["adamw", "sgd"], AnyCase] = "adamw"
    learning_rate: Amount = 5e-5
    weight_decay: Amount = 0.01
    warmup_steps: Index = 0
    decay: Annotated[Literal["constant", "linear", "cosine"], AnyCase] = "constant"
    final_learning_rate: Amount = 0


class LanguageModel:
    """A causal language model and its text, behind the same members as a user's workload class."""

    def __init__(self, job: Job) -> None:
        assert job.workload.huggingface
        self._job, self.name = job, job.workload.huggingface
        self.args = args = Arguments.parse(job.workload.args, "workload", "args")
        self.cut = Cut(self._read_config(), torch.float32)
        self.num_layers = self.cut.num_layers
        with _loading(
            "workload.args.tokenizer" if args.tokenizer else "workload.huggingface",
            args.tokenizer or self.name,
        ):
            self.tokenizer: Any = AutoTokenizer.from_pretrained(args.tokenizer or self.name)
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise BadInput(f"workload.huggingface: {self.name} has no tokenizer. Name one in workload.args.tokenizer.")
        self._read_data()
        self.tensor_parallel = self.cut.tensor_rules(job.tensor_parallel.ranks) if job.tensor_parallel.ranks > 1 else {}

        groups: dict[str, list[str]] = {}
        for index in (0, self.num_layers - 1):
            for name, _ in self.cut.skeleton(index).named_parameters(prefix=str(index)):
                groups.setdefault(self.cut.first_name[self.cut.model_name(name)], []).append(name)
        self.tied = [names for names in groups.values() if len(names) > 1]
        if sum(name != first for name, first in self.cut.first_name.items()) != sum(len(g) - 1 for g in self.tied):
            raise self.cut.refusal("its blocks share parameters")

    def layer(self, index: int) -> nn.Module:
        if not self.args.from_scratch:
            return self.cut.layer(index, self.weights.read)
        layer = self.cut.layer(index, lambda _, like: torch.full(like.shape, math.nan) if like.is_meta else like)
        layer.apply(self.cut.model._init_weights)
        for name, parameter in layer.named_parameters(prefix=str(index)):
            if parameter.isnan().any():
                raise self.cut.refusal(f"it does not say how to initialise {self.cut.model_name(name)}")
        return layer

    def microbatch(self, step: int, index: int) -> Microbatch:
        return self._prefetcher.get(step, index)

    def eval_microbatch(self, index: int) -> Microbatch:
        size = self.args.microbatch_size
        if numbers := self._held_out[index * size : (index + 1) * size]:
            return self._eval_examples.microbatch(numbers)
        return torch.zeros(1, 1, dtype=torch.long), torch.full((1, 1), IGNORED)

    def loss(self, logits: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        total = nn.functional.cross_entropy(logits.flatten(0, 1).float(), target.flatten(), reduction="sum")
        return total, (target != IGNORED).sum()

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
        args, steps = self.args, self._job.steps
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: learning_rate_factor(args, steps, done))

    @cached_property
    def weights(self) -> Weights:
        with _loading("workload.huggingface", self.name):
            return Weights(self.name, self.cut)

    def _read_config(self) -> Any:
        with _loading("workload.huggingface", self.name):
            config = AutoConfig.from_pretrained(self.name, trust_remote_code=False)
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
            raise BadInput(f"workload.huggingface: {self.name} is no causal language model. Name one, such as GPT-2.")
        for key in self.args.config:
            if not hasattr(config, key):
                raise BadInput(f"workload.args.config: unknown key '{key}'. {suggest(key, config.to_dict())}")
        config.update(self.args.config)
        limit = getattr(config, "max_position_embeddings", None)
        if limit and self.args.sequence_length > limit:
            raise BadInput(f"workload.args.sequence_length: this model takes at most {limit}. Lower it.")
        return config

    def _read_data(self) -> None:
        job, args = self._job, self.args
        self._examples = self._eval_examples = self._read_examples("text", args.text)
        count = len(self._examples)
        self._held_out = range(0)
        if args.eval_text:
            self._eval_examples = self._read_examples("eval_text", args.eval_text)
            self._held_out = range(len(self._eval_examples))
        elif job.eval:
            wanted = job.eval.microbatches * job.data_parallel.ranks * args.microbatch_size
            self._held_out = range(count - min(wanted, count // 2), count)
            count -= len(self._held_out)
            if not self._held_out:
                raise BadInput("eval: the text is too short to hold any of it out. Set workload.args.eval_text.")
        self._epochs = Epochs(count, job.seed, shuffle=args.shuffle)
        self._prefetcher = Prefetcher(self._read_step)

    def _read_examples(self, key: str, files: tuple[str, ...]) -> Examples:
        reading = Reading(f"workload.args.{key}", self.args.text_field, by_line=not self.args.packing)
        corpus = load_corpus([Path(file) for file in files], reading, self.tokenizer)
        examples = Examples(corpus, self.args.sequence_length, packed=self.args.packing)
        if not len(examples):
            raise BadInput(f"{reading.setting}: the text has no two tokens in a row to learn from. Give more.")
        vocabulary = self.cut.model.get_input_embeddings().num_embeddings
        if len(self.tokenizer) > vocabulary and corpus.tokens.max() >= vocabulary:
            raise BadInput(
                f"workload.args.tokenizer: it gives ids beyond the model's {vocabulary}. Use the model's own."
            )
        return examples

    def _read_step(self, step: int) -> list[Microbatch]:
        assert self._job.pipeline.microbatches
        size, count = (
            self.args.microbatch_size,
            self._job.pipeline.microbatches * self._job.data_parallel.ranks,
        )
        firsts = range((step - 1) * count * size, step * count * size, size)
        return [self._examples.microbatch(self._epochs[first + row] for row in range(size)) for first in firsts]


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


@contextmanager
def _loading(setting: str, name: str) -> Iterator[None]:
    if os.path.isabs(name) and not os.path.exists(name):
        raise BadInput(f"{setting}: there is no folder {name}. Relative paths start at the job file's folder.")
    try:
        yield
    except BadInput:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise BadInput(
            f"{setting}: cannot load '{name}'. Check the name or folder, and the network. ({cause})"
        ) from None


class HuggingFaceWorkload(CheckedWorkload):
    """Adds to `LanguageModel` the check of its cut, and an export that `from_pretrained` can load."""

    source: LanguageModel

    def __init__(self, job: Job) -> None:
        super().__init__(LanguageModel(job), job)

    def probe_layer(self, index: int) -> nn.Module:
        """Build the layer with random weights, so that a rank reads no weights but those of its own stages."""
        return self.source.cut.layer(
            index, lambda _, like: torch.empty(like.shape).uniform_(-0.05, 0.05) if like.is_meta else like
        )

    def self_check(self) -> None:
        self.source.cut.check()
        if not self.source.args.from_scratch:
            self.source.weights.check_complete()

    def exported_name(self, name: str) -> str | None:
        return self.source.cut.model_name(name) if self.tied.get(name, name) == name else None

    def export_extras(self, folder: Path) -> None:
        model = self.source.cut.model
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)
        self.source.tokenizer.save_pretrained(folder)
        with suppress(OSError, ValueError):  # Not every model has one.
            GenerationConfig.from_pretrained(self.source.name).save_pretrained(folder)
