"""The workload behind `workload.huggingface`."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, JsonValue
from torch import nn
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from stageward.checks import Check
from stageward.errors import BadInput
from stageward.job import Job, Text, one_or_more
from stageward.schema import Amount, AnyCase, Count, Index, Section, suggest
from stageward_worker.workloads.contract import CheckedWorkload
from stageward_worker.workloads.huggingface.batches import IGNORED, Examples, Feed, Microbatch
from stageward_worker.workloads.huggingface.comparison import Comparison, random_values
from stageward_worker.workloads.huggingface.cut import Cut
from stageward_worker.workloads.huggingface.tokens import Reading, load_corpus
from stageward_worker.workloads.huggingface.weights import Weights

Files = Annotated[tuple[Text, ...], one_or_more, Field(min_length=1)]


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
        self._load(config := self._read_config())
        if self.weights and self.weights.are_tied_apart():  # Then `from_pretrained` keeps both, too.
            config.tie_word_embeddings = False
            self._load(config)
        self.num_layers = self.cut.num_layers
        with _loading(
            "workload.args.tokenizer" if args.tokenizer else "workload.huggingface",
            args.tokenizer or self.name,
        ):
            self.tokenizer: Any = AutoTokenizer.from_pretrained(args.tokenizer or self.name)
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise BadInput(f"workload.huggingface: {self.name} has no tokenizer. Name one in workload.args.tokenizer.")
        examples = self._read_examples("text", args.text)
        held_out = self._read_examples("eval_text", args.eval_text) if args.eval_text else None
        self.data = Feed(job, examples, held_out, args.microbatch_size, shuffle=args.shuffle)
        self.tensor_parallel = self.cut.tensor_rules(job.tensor_parallel.ranks) if job.tensor_parallel.ranks > 1 else {}

        groups: dict[str, list[str]] = {}
        for index in (0, self.num_layers - 1):
            for name, _ in self.cut.skeleton(index).named_parameters(prefix=str(index)):
                groups.setdefault(self.cut.first_name[self.cut.model_name(name)], []).append(name)
        self.tied = [names for names in groups.values() if len(names) > 1]
        if sum(name != first for name, first in self.cut.first_name.items()) != sum(len(g) - 1 for g in self.tied):
            raise self.cut.refusal("its blocks share parameters")

    def layer(self, index: int) -> nn.Module:
        if self.weights:
            return self.cut.layer(index, self.weights.read)
        layer = self.cut.layer(index, lambda _, like: torch.full(like.shape, math.nan) if like.is_meta else like)
        layer.apply(self.cut.model._init_weights)
        for name, parameter in layer.named_parameters(prefix=str(index)):
            if parameter.isnan().any():
                raise self.cut.refusal(f"it does not say how to initialise {self.cut.model_name(name)}")
        return layer

    def microbatch(self, step: int, index: int) -> Microbatch:
        return self.data.microbatch(step, index)

    def eval_microbatch(self, index: int) -> Microbatch:
        return self.data.eval_microbatch(index)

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

    def _load(self, config: Any) -> None:
        self.cut = Cut(config, torch.float32)
        with _loading("workload.huggingface", self.name):
            self.weights = None if self.args.from_scratch else Weights(self.name, self.cut, self._job)

    def _read_config(self) -> Any:
        with _loading("workload.huggingface", self.name):
            config = AutoConfig.from_pretrained(self.name, trust_remote_code=False)
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
            raise BadInput(f"workload.huggingface: {self.name} is no causal language model. Name one, such as GPT-2.")
        own = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
        for stored in config.architectures or () if not self.args.from_scratch else ():
            if stored != own and re.search("For(?!CausalLM)[A-Z]", stored):
                self._job.refuse(
                    Check.ARCHITECTURE,
                    f"workload.huggingface: the architecture of {self.name} is {stored}, which is no causal language "
                    f"model, and it would be trained as a {own}. Name a language model, or write a Python workload.",
                )
        for key in self.args.config:
            if not hasattr(config, key):
                raise BadInput(f"workload.args.config: unknown key '{key}'. {suggest(key, config.to_dict())}")
        config.update(self.args.config)
        limit = getattr(config, "max_position_embeddings", None)
        if limit and self.args.sequence_length > limit:
            raise BadInput(f"workload.args.sequence_length: this model takes at most {limit}. Lower it.")
        return config

    def _read_examples(self, key: str, files: tuple[str, ...]) -> Examples:
        trusts_text = Check.TEXT in self._job.waive
        reading = Reading(f"workload.args.{key}", self.args.text_field, not self.args.packing, trusts_text)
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
    is_built_in = True

    def __init__(self, job: Job) -> None:
        super().__init__(LanguageModel(job), job)

    def probe_layer(self, index: int) -> nn.Module:
        """Build the layer with random weights, so that a rank reads no weights but those of its own stages."""
        return self.source.cut.layer(
            index, lambda _, like: random_values(like.numel()).view(like.shape) if like.is_meta else like
        )

    def self_check(self) -> list[str]:
        cut, weights = self.source.cut, self.source.weights
        if Check.MODEL not in self._job.waive:
            comparison = Comparison(cut, self.source.loss)
            for training in (True, False) if self._job.eval else (True,):
                if difference := comparison.difference(training=training):
                    raise Check.MODEL.refusal(str(cut.refusal(difference)))
        return weights.account() if weights else []

    def data_position(self, step: int) -> dict[str, Any]:
        return self.source.data.position(step)

    def seek_data(self, position: dict[str, Any]) -> None:
        self.source.data.seek(position)

    def exported_name(self, name: str) -> str | None:
        return self.source.cut.model_name(name) if self.tied.get(name, name) == name else None

    def export_extras(self, folder: Path) -> None:
        model = self.source.cut.model
        model.config.architectures = [type(model).__name__]
        vars(model.config).pop("quantization_config", None)
        model.config.save_pretrained(folder)
        self.source.tokenizer.save_pretrained(folder)
        with suppress(OSError, ValueError):  # Not every model has one.
            GenerationConfig.from_pretrained(self.source.name).save_pretrained(folder)
