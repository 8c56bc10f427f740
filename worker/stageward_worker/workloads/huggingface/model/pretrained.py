"""The model that a job names: its config, its tokenizer and its layers, and the form in which it is saved."""

import copy
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from stageward.errors import BadInput
from stageward.schema import suggest
from stageward.spec.checks import Check
from stageward.spec.finetuning import Arguments
from stageward.spec.job import Job
from stageward_worker.workloads.huggingface.hub import Hub
from stageward_worker.workloads.huggingface.model import adapter
from stageward_worker.workloads.huggingface.model.comparison import Comparison
from stageward_worker.workloads.huggingface.model.cut import Cut
from stageward_worker.workloads.huggingface.model.initial_adapter import InitialAdapter
from stageward_worker.workloads.huggingface.model.weights import Weights, as_stored
from stageward_worker.workloads.start import Start

_MOST_WHOLE_LOGITS = 1 << 24
_CPU_CHUNK_TOKENS = 128
_GPU_CHUNK_TOKENS = 1024
"""Each chunk reads the head's weight and its gradient again. With this many tokens, computing outweighs that."""


class Pretrained:
    """The model that a job names. Building this reads only the config; the rest is fetched when it is first needed."""

    def __init__(self, job: Job, start: Start | None = None) -> None:
        assert job.workload.huggingface
        args = Arguments.parse(job.workload.args, "workload", "args")
        self._job = job
        self.args = args
        self.hub = Hub(start or Start())
        self._repository = self.hub.repository("workload.huggingface", job.workload.huggingface, revision=args.revision)
        self._initial_adapter: InitialAdapter | None = None
        if args.lora and args.lora.start_from:
            self._initial_adapter = InitialAdapter(job, args.lora, self.hub)
        self._config = self._read_config()
        self.saved_dtype = self._choose_saved_dtype()
        # Weights that are trained are in float32. Only frozen ones may be held in the dtype that the job gives.
        self.cut = self._make_cut(self.saved_dtype if args.lora and args.dtype else torch.float32)
        self._stored_vocabulary = self.cut.vocabulary
        self.weights: Weights | None = None
        if self._initial_adapter:
            self._initial_adapter.check_fit(self.cut)

    @property
    def max_length(self) -> int | None:
        return getattr(self._config, "max_position_embeddings", None)

    def make_room_for(self, token: int) -> None:
        """Grow the embeddings to the tokenizer's size, if the data has a token that was added to it beyond them."""
        if token < self.cut.vocabulary:
            return
        size = max(self.tokenizer.get_vocab().values()) + 1
        are_added = set(range(self.cut.vocabulary, size)) <= self.tokenizer.added_tokens_decoder.keys()
        if not (are_added or self.args.from_scratch):
            raise BadInput(
                f"workload.args.tokenizer: it gives ids beyond the model's {self.cut.vocabulary}. Use the model's own."
            )
        if self.args.lora:
            raise BadInput(
                f"workload.args.lora: the data has the added token {self.tokenizer.decode([token])!r}, whose embedding "
                "the model lacks, and an adapter trains no embeddings. Train without 'lora', which grows them."
            )
        self.grow(size)

    def grow(self, vocabulary: int) -> None:
        """Give the embeddings at least this many rows. Call it before `find_weights`."""
        if vocabulary > self.cut.vocabulary:
            self._config.vocab_size = vocabulary
            self.cut = self._make_cut(self.cut.dtype)

    def find_weights(self) -> None:
        """Open the files of the weights. If they hold tied weights with different values, this changes the cut."""
        self.weights = None if self.args.from_scratch else self._open_weights()
        if self.weights and self.weights.are_tied_apart():  # Then `from_pretrained` keeps both, too.
            self.untie()

    def untie(self) -> None:
        """Make two parameters of the embeddings and the head."""
        self._config.tie_word_embeddings = False
        self.cut = self._make_cut(self.cut.dtype)
        if self.weights:
            self.weights = self._open_weights()

    def _open_weights(self) -> Weights:
        return Weights(self._repository, self.cut, self._job, self._stored_vocabulary)

    @cached_property
    def tokenizer(self) -> Any:
        args = self.args
        source = self.hub.repository("workload.args.tokenizer", args.tokenizer) if args.tokenizer else self._repository
        commit = source.commit

        def load(offline: bool) -> Any:
            tokenizer: Any = AutoTokenizer.from_pretrained(source.name, revision=commit, local_files_only=offline)
            if len(tokenizer) <= len(tokenizer.all_special_ids):
                raise ValueError("It has no tokenizer. Name one in workload.args.tokenizer.")
            return tokenizer

        tokenizer = source.load(load)
        try:
            if args.chat_template:
                tokenizer.chat_template = Path(args.chat_template).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise BadInput(f"workload.args.chat_template: it should be a Jinja file in UTF-8. ({error})") from None
        return tokenizer

    def layer(self, index: int) -> nn.Module:
        if not self.weights:
            return self._layer_from_scratch(index)
        layer = self.cut.layer(index, self.weights.read)
        if self.args.lora:
            adapter.initialise(layer)
        if self._initial_adapter:
            self._initial_adapter.load_into(layer, index, self.cut)
        return layer

    def _layer_from_scratch(self, index: int) -> nn.Module:
        """Let the model initialise a layer. It starts as NaN, which shows any parameter that the model leaves out."""
        layer = self.cut.layer(index, lambda _, like: torch.full(like.shape, math.nan) if like.is_meta else like)
        layer.apply(self.cut.model._init_weights)
        for name, parameter in layer.named_parameters(prefix=str(index)):
            if parameter.isnan().any():
                raise self.cut.refusal(f"it does not say how to initialise {self.cut.model_name(name)}")
        return layer

    def loss_chunk_tokens(self, length: int, *, on_gpu: bool) -> int:
        """Return on how many tokens at a time the head and the loss run, or 0 for whole micro-batches.

        Small logits stay whole, since a schedule can then put the head's weight gradient off.
        """
        if self.args.loss_chunk_tokens is not None:
            return self.args.loss_chunk_tokens
        tokens = self.args.microbatch_size * length
        chunk = _GPU_CHUNK_TOKENS if on_gpu else _CPU_CHUNK_TOKENS
        logits = tokens * self.cut.vocabulary
        return chunk if tokens > chunk and logits > _MOST_WHOLE_LOGITS else 0

    def check_cut(self, *, packed: bool) -> None:
        """Refuse a model whose chain of layers differs from the whole."""
        cut = self.cut if self.cut.dtype == torch.float32 else self._make_cut(torch.float32)
        comparison = Comparison(cut)
        modes = [True, False] if self._job.eval else [True]
        for training in modes:
            difference = comparison.difference(training=training)
            if difference:
                raise Check.MODEL.refusal(str(cut.refusal(difference)))
        if packed and not comparison.keeps_documents_apart():
            raise Check.MODEL.refusal(
                f"workload.args.packing: in {type(cut.model).__name__}, conversations that share a row would affect "
                "each other. Set it to false."
            )

    def as_saved(self, weights: Iterable[tuple[str, Any]], *, merged: bool = False) -> Iterator[tuple[str, Any]]:
        """Turn weights of the layers into those of the saved model, or of the saved adapter unless that is `merged`."""
        for name, value in weights:
            if name.split(".")[1] != "part":  # Such as the checksum of the frozen weights.
                continue
            model_name = self.cut.model_name(name)
            saves_adapter = bool(self.args.lora) and not merged
            if adapter.is_of_adapter(model_name):
                if saves_adapter:
                    yield adapter.name_in_adapter_file(model_name), value
            elif not saves_adapter:
                yield from self._as_saved_in_model(model_name, value)

    def _as_saved_in_model(self, name: str, value: Any) -> Iterable[tuple[str, Any]]:
        """Return what the model's file holds of one tensor. A tied parameter is saved only under its first name."""
        is_parameter = name in self.cut.first_name
        is_alias = is_parameter and self.cut.first_name[name] != name
        if is_alias and not self._adapts_tied:
            return []
        if is_parameter and not self.cut.stays_float32(name):
            value = value.to(self.saved_dtype)
        return as_stored(self.cut, adapter.name_in_base(name), value)

    def from_checkpoint(self, index: int, saved: dict[str, Any], *, merge: bool) -> Iterator[tuple[str, Any]]:
        """Do as `as_saved` for what a checkpoint holds of one layer. To `merge`, call `find_weights` first."""
        state = {name.partition(".")[2]: value for name, value in saved.items()}
        layer = self.cut.skeleton(index)
        mismatched = self._mismatched_names(layer, state)
        if mismatched:
            raise self._another_model(f"Only one of them has {min(mismatched)}.")
        try:
            if merge:
                layer = self.layer(index).float()
            layer.load_state_dict(state, strict=False, assign=True)  # This also checks the shapes.
        except RuntimeError as error:
            raise self._another_model(str(error)) from None
        if not merge:
            return self.as_saved(saved.items())
        adapter.merge(layer)
        return self.as_saved(layer.state_dict(prefix=f"{index}.").items(), merged=True)

    def _mismatched_names(self, layer: nn.Module, state: dict[str, Any]) -> set[str]:
        """Return the names that only the layer or only its saved state has. With LoRA, only missing ones count."""
        if self.args.lora:
            return {name for name in layer.state_dict() if adapter.is_of_adapter(name) and name not in state}
        return set(layer.state_dict()) ^ {name for name in state if name.startswith("part.")}

    def _another_model(self, evidence: str) -> BadInput:
        return BadInput(f"The checkpoint is of another model than {self._repository.name}. {evidence}")

    def save_extras(self, folder: Path, *, merged: bool = False) -> None:
        """Write the files, besides the weights, that it takes to load the model or the adapter."""
        self.tokenizer.save_pretrained(folder)
        if self.args.lora and not merged:
            self.cut.adapter_config.base_model_name_or_path = self._repository.name
            self.cut.adapter_config.revision = self._repository.commit
            self.cut.adapter_config.inference_mode = True
            self.cut.adapter_config.save_pretrained(folder)
            return
        config = copy.deepcopy(self.cut.model.config)
        config.architectures = [type(self.cut.model).__name__]
        config.dtype = self.saved_dtype
        if self._adapts_tied:
            config.tie_word_embeddings = False
        vars(config).pop("quantization_config", None)
        config.save_pretrained(folder)
        path = self._repository.file("generation_config.json", optional=True)
        if path:
            with suppress(ValueError):  # Some hold settings that transformers refuses to save.
                GenerationConfig.from_pretrained(Path(path).parent).save_pretrained(folder)

    @property
    def _adapts_tied(self) -> bool:
        """Whether merging the adapter would change only one of two names of a parameter."""
        for name, first in self.cut.first_name.items():
            if name != first and (".base_layer." in name or ".base_layer." in first):
                return True
        return False

    def _choose_saved_dtype(self) -> torch.dtype:
        """Return the dtype that the job gives, or else that of the model's files, or else float32."""
        if self.args.dtype:
            return getattr(torch, self.args.dtype)  # type: ignore[no-any-return]
        if self.args.from_scratch:
            return torch.float32
        return self._config.dtype or torch.float32

    def _make_cut(self, dtype: torch.dtype) -> Cut:
        initial_config = self._initial_adapter.config if self._initial_adapter else None
        return Cut(copy.deepcopy(self._config), dtype, self.args.lora, initial_config)

    def _read_config(self) -> Any:
        name = self._repository.name
        if Path(name, "adapter_config.json").is_file() and not Path(name, "config.json").is_file():
            raise BadInput(
                f"workload.huggingface: {name} holds an adapter, and no model. To train it further, name its base here "
                "and that folder as workload.args.lora.start_from. To make a model of it, use "
                "'stageward export --merge'."
            )
        commit = self._repository.commit
        config = self._repository.load(
            lambda offline: AutoConfig.from_pretrained(
                name, revision=commit, trust_remote_code=False, local_files_only=offline
            )
        )
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
            raise BadInput(f"workload.huggingface: {name} is no causal language model. Name one, such as GPT-2.")
        if not self.args.from_scratch:
            self._check_architecture(config)
        self._override(config)
        limit = getattr(config, "max_position_embeddings", None)
        if limit and (self.args.sequence_length or 0) > limit:
            raise BadInput(f"workload.args.sequence_length: this model takes at most {limit}. Lower it.")
        return config

    def _check_architecture(self, config: Any) -> None:
        """Refuse weights that were saved with another head, such as a classifier's."""
        trained_as = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
        for stored in config.architectures or ():
            if stored != trained_as and re.search("For(?!CausalLM)[A-Z]", stored):
                self._job.refuse(
                    Check.ARCHITECTURE,
                    f"workload.huggingface: the architecture of {self._repository.name} is {stored}, which is no "
                    f"causal language model, and it would be trained as a {trained_as}. Name a language model, or "
                    "write a Python workload.",
                )

    def _override(self, config: Any) -> None:
        """Apply `workload.args.config` to the model's config."""
        unknown = [key for key in self.args.config if not hasattr(config, key)]
        if unknown:
            lines = (f"workload.args.config: unknown key '{key}'. {suggest(key, config.to_dict())}" for key in unknown)
            raise BadInput("\n".join(lines))
        config.update(self.args.config)
        if isinstance(config.dtype, str):
            config.dtype = getattr(torch, config.dtype, None)
