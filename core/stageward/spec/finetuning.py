"""The job file's `workload.args` for a Hugging Face model, which `docs/fine-tuning.md` describes key by key."""

import re
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from stageward.schema import Amount, AnyCase, Count, Index, Positive, Section, Text, one_or_more
from stageward.spec.foreign_keys import ADVICE

Names = Annotated[tuple[Text, ...], one_or_more, Field(min_length=1)]

USUAL_LENGTH = 128
"""The length of an example, unless the job gives one or its conversations need more."""

_SHORT_DTYPES = {"bf16": "bfloat16", "fp32": "float32"}
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?", re.ASCII)
_FILE_SUFFIX = re.compile(r"\.([a-z]+|bz2)$", re.IGNORECASE)


def may_be_on_hub(text: str) -> bool:
    """Whether an entry of `text` has the form of a dataset's name, such as `trl-lib/Capybara`, and not a file's."""
    return bool(_HUB_NAME.fullmatch(text)) and not _FILE_SUFFIX.search(text)


def _full_dtype_name(dtype: object) -> object:
    return _SHORT_DTYPES.get(dtype, dtype) if isinstance(dtype, str) else dtype


class Lora(Section):
    """A low-rank adapter, which is trained in place of the model's own weights."""

    advice: ClassVar[Mapping[str, str]] = ADVICE

    rank: Annotated[Count, Field(le=1 << 16)] = 8
    alpha: Positive = 8.0
    dropout: Annotated[Amount, Field(lt=1)] = 0
    targets: Names | None = None
    start_from: Text | None = None
    """An adapter to begin with, whose rank, alpha and targets are then this one's."""


class Columns(Section):
    """What the data calls its columns, where those are not the usual names."""

    text: Text | None = None
    messages: Text | None = None
    prompt: Names | None = None
    """Several are joined, with an empty line between them."""
    completion: Text | None = None
    system: Text | None = None
    ignore: Names | None = None
    """Columns to leave out, though their names say that they matter."""

    @model_validator(mode="after")
    def _one_layout(self) -> Self:
        layouts = [layout for layout in (self.text, self.messages, self.prompt or self.completion) if layout]
        if len(layouts) > 1:
            raise ValueError("give only one of 'text', 'messages', and 'prompt' with 'completion'.")
        if self.text and self.system:
            raise ValueError("'system' is for conversations, and not for 'text'.")
        return self

    def names(self) -> list[str]:
        """Return the columns that are to be read."""
        return [name for name in (self.text, self.messages, *(self.prompt or ()), self.completion, self.system) if name]


class Arguments(Section):
    """The data, the model's form, and the optimizer."""

    advice: ClassVar[Mapping[str, str]] = ADVICE

    text: Names
    eval_text: Names | None = None
    text_field: Text | None = None
    columns: Columns = Columns()
    subset: Text | None = None
    split: Text = "train"
    eval_split: Text = "test"
    packing: bool = True
    shuffle: bool = True
    sequence_length: Count | None = None
    microbatch_size: Count = 1
    loss_chunk_tokens: Index | None = None
    revision: Text | None = None
    tokenizer: Text | None = None
    chat_template: Text | None = None
    from_scratch: bool = False
    config: dict[str, JsonValue] = Field(default_factory=dict)
    lora: Lora | None = None
    dtype: Annotated[Literal["float32", "bfloat16"], BeforeValidator(_full_dtype_name), AnyCase] | None = None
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

    @model_validator(mode="after")
    def _one_choice_of_columns(self) -> Self:
        if self.text_field and set(self.columns.names()) - {self.columns.system}:
            raise ValueError("'text_field' is the same as 'columns.text'. Give the columns in one place.")
        return self

    @property
    def named_columns(self) -> Columns:
        return self.columns.model_copy(update={"text": self.text_field}) if self.text_field else self.columns
