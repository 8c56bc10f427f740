"""The job file's `workload.args` for a Hugging Face model, which `docs/fine-tuning.md` describes key by key."""

import re
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from stageward.foreign_keys import ADVICE
from stageward.schema import Amount, AnyCase, Count, Index, Positive, Section, Text, one_or_more

Names = Annotated[tuple[Text, ...], one_or_more, Field(min_length=1)]

_SHORT_DTYPES = {"bf16": "bfloat16", "fp32": "float32"}
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?", re.ASCII)
_FILE_SUFFIX = re.compile(r"\.([a-z]+|bz2)$", re.IGNORECASE)


def may_be_on_hub(text: str) -> bool:
    """Whether an entry of `text` has the form of a dataset's name, such as `trl-lib/Capybara`, and not a file's."""
    return bool(_HUB_NAME.fullmatch(text)) and not _FILE_SUFFIX.search(text)


def _in_full(dtype: object) -> object:
    return _SHORT_DTYPES.get(dtype, dtype) if isinstance(dtype, str) else dtype


class Lora(Section):
    """A low-rank adapter, which is trained in place of the model's own weights."""

    advice: ClassVar[Mapping[str, str]] = ADVICE

    rank: Annotated[Count, Field(le=1 << 16)] = 8
    alpha: Positive = 8.0
    dropout: Annotated[Amount, Field(lt=1)] = 0
    targets: Names | None = None


class Arguments(Section):
    """The data, the model's form, and the optimizer."""

    advice: ClassVar[Mapping[str, str]] = ADVICE

    text: Names
    eval_text: Names | None = None
    text_field: Text = "text"
    subset: Text | None = None
    split: Text = "train"
    eval_split: Text = "test"
    packing: bool = True
    shuffle: bool = True
    sequence_length: Count = 128
    microbatch_size: Count = 1
    loss_chunk_tokens: Index | None = None
    tokenizer: Text | None = None
    chat_template: Text | None = None
    from_scratch: bool = False
    config: dict[str, JsonValue] = Field(default_factory=dict)
    lora: Lora | None = None
    dtype: Annotated[Literal["float32", "bfloat16"], BeforeValidator(_in_full), AnyCase] | None = None
    optimizer: Annotated[Literal["adamw", "sgd"], AnyCase] = "adamw"
    learning_rate: Amount = 5e-5
    weight_decay: Amount = 0.01
    warmup_steps: Index = 0
    decay: Annotated[Literal["constant", "linear", "cosine"], AnyCase] = "constant"
    final_learning_rate: Amount = 0

    @model_validator(mode="after")
    def _adapter_has_a_base(self) -> Self:
        if self.lora and self.from_scratch:
            raise ValueError("an adapter needs pretrained weights. Leave out either 'lora' or 'from_scratch'.")
        return self
