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
from stageward_worker.workloads.huggingface.model.first_adapter import FirstAdapter
from stageward_worker.workloads.huggingface.model.weights import Weights, as_stored
from stageward_worker.workloads.start import Start

_MOST_WHOLE_LOGITS = 1 << 24
_CPU_CHUNK_TOKENS, _GPU_CHUNK_TOKENS = 128, 1024
"""Each chunk reads the head's weight and its gradient again. With this many tokens, computing outweighs that."""


class Pretrained:
    """Building this reads only the config. The tokenizer and the weights are fetched when they are first needed."""

    def __init__(self, job: Job, start: Start | None = None) -> None:
        assert job.workload.huggingface
        self._job = job
        self.args = args = Arguments.parse(job.workload.args, "workload", "args")
        self.hub = Hub(start or Start())
        self._repository = self.hub.repository("workload.huggingface", job.workload.huggingface, revision=args.revision)
        self._first_adapter = FirstAdapter(job, args.lora, self.hub) if args.lora and args.lora.start_from else None
        self._config = self._read_config()
        stored = None if self.args.from_scratch else self._config.dtype
        self.saved_dtype = getattr(torch, self.args.dtype) if self.args.dtype else stored or torch.float32
        self.cut = self._make_cut(self.saved_dtype if self.args.lora and self.args.dtype else torch.float32)
        self._stored_vocabulary = self.cut.vocabulary
        self.weights: Weights | None = None
        if self._first_adapter:
            self._first_adapter.check_fit(self.cut)

    @property
    def longest_row(self) -> int | None:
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
        """This comes before `find_weights`."""
        if vocabulary > self.cut.vocabulary:
            self._config.vocab_size = vocabulary
            self.cut = self._make_cut(self.cut.dtype)

    def find_weights(self) -> None:
        """This may change the cut."""
        self.weights = None if self.args.from_scratch else self._open_weights()
        if self.weights and self.weights.are_tied_apart():  # Then `from_pretrained` keeps both, too.
            self.untie()

    def untie(self) -> None:
        self._config.tie_word_embeddings = False
        self.cut = self._make_cut(self.cut.dtype)
        self.weights = self.weights and self._open_weights()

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
        if self.weights:
            layer = self.cut.layer(index, self.weights.read)
            if self.args.lora:
                adapter.initialise(layer)
            if self._first_adapter:
                self._first_adapter.load_into(layer, index, self.cut)
            return layer
        layer = self.cut.layer(index, lambda _, like: torch.full(like.shape, math.nan) if like.is_meta else like)
        layer.apply(self.cut.model._init_weights)
        for name, parameter in layer.named_parameters(prefix=str(index)):
            if parameter.isnan().any():
                raise self.cut.refusal(f"it does not say how to initialise {self.cut.model_name(name)}")
        return layer

    def loss_chunk_tokens(self, length: int, *, on_gpu: bool) -> int:
        """Small logits stay whole, since a schedule can then put the head's weight gradient off."""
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
        for training in (True, False) if self._job.eval else (True,):
            if difference := comparison.difference(training=training):
                raise Check.MODEL.refusal(str(cut.refusal(difference)))
        if packed and not comparison.keeps_documents_apart():
            raise Check.MODEL.refusal(
                f"workload.args.packing: in {type(cut.model).__name__}, conversations that share a row would affect "
                "each other. Set it to false."
            )

    def as_saved(self, weights: Iterable[tuple[str, Any]], *, merged: bool = False) -> Iterator[tuple[str, Any]]:
        """Turn weights of the layers into those of the saved model, or of the saved adapter unless that is `merged`."""
        for name, value in weights:
            if name.split(".")[1] != "part":
                continue
            own, dtype = self.cut.model_name(name), self.saved_dtype
            if self.args.lora and not merged:
                if adapter.is_of_adapter(own):
                    yield adapter.name_in_adapter_file(own), value
            elif not adapter.is_of_adapter(own) and (self.cut.first_name.get(own, own) == own or self._adapts_tied):
                is_cast = own in self.cut.first_name and not self.cut.stays_float32(own)
                yield from as_stored(self.cut, adapter.name_in_base(own), value.to(dtype) if is_cast else value)

    def from_checkpoint(self, index: int, saved: dict[str, Any], *, merge: bool) -> Iterator[tuple[str, Any]]:
        """Do the same for what a checkpoint holds of one layer. To `merge`, the weights have to have been found."""
        layer, own = self.cut.skeleton(index), {name.partition(".")[2]: value for name, value in saved.items()}
        expected = {name for name in layer.state_dict() if not self.args.lora or adapter.is_of_adapter(name)}
        try:
            if wrong := expected ^ {
                name for name in own if name.startswith("part.") and (name in expected or not self.args.lora)
            }:
                raise RuntimeError(f"Only one of them has {min(wrong)}.")
            layer = self.layer(index).float() if merge else layer
            layer.load_state_dict(own, strict=False, assign=True)
        except RuntimeError as error:
            raise BadInput(f"The checkpoint is of another model than {self._repository.name}. {error}") from None
        if merge:
            adapter.merge(layer)
        return self.as_saved((layer.state_dict(prefix=f"{index}.") if merge else saved).items(), merged=merge)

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
        config.architectures, config.dtype = [type(self.cut.model).__name__], self.saved_dtype
        if self._adapts_tied:
            config.tie_word_embeddings = False
        vars(config).pop("quantization_config", None)
        config.save_pretrained(folder)
        if path := self._repository.file("generation_config.json", optional=True):
            with suppress(ValueError):  # Some hold settings that transformers refuses to save.
                GenerationConfig.from_pretrained(Path(path).parent).save_pretrained(folder)

    @property
    def _adapts_tied(self) -> bool:
        """Whether merging the adapter would change only one of two names of a parameter."""
        return any(name != first and ".base_layer." in name + first for name, first in self.cut.first_name.items())

    def _make_cut(self, dtype: torch.dtype) -> Cut:
        begun = self._first_adapter.config if self._first_adapter else None
        return Cut(copy.deepcopy(self._config), dtype, self.args.lora, begun)

    def _read_config(self) -> Any:
        name, args = self._repository.name, self.args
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
        own = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
        for stored in config.architectures or () if not args.from_scratch else ():
            if stored != own and re.search("For(?!CausalLM)[A-Z]", stored):
                self._job.refuse(
                    Check.ARCHITECTURE,
                    f"workload.huggingface: the architecture of {name} is {stored}, which is no causal language "
                    f"model, and it would be trained as a {own}. Name a language model, or write a Python workload.",
                )
        if unknown := [key for key in args.config if not hasattr(config, key)]:
            lines = (f"workload.args.config: unknown key '{key}'. {suggest(key, config.to_dict())}" for key in unknown)
            raise BadInput("\n".join(lines))
        config.update(args.config)
        if isinstance(config.dtype, str):
            config.dtype = getattr(torch, config.dtype, None)
        limit = getattr(config, "max_position_embeddings", None)
        if limit and (args.sequence_length or 0) > limit:
            raise BadInput(f"workload.args.sequence_length: this model takes at most {limit}. Lower it.")
        return config
