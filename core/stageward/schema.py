"""Strict reading of users' documents, with errors that name the field and the cure."""

import difflib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import InitErrorDetails, PydanticCustomError

from stageward.errors import BadInput
from stageward.gc_pause import gc_paused

_ERRORS_SHOWN = 30
_SURROGATE = re.compile("[\ud800-\udfff]")


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {json.dumps(value)}")
    return value


Integer = Annotated[int, BeforeValidator(_no_boolean)]
Number = Annotated[float, BeforeValidator(_no_boolean), Field(allow_inf_nan=False)]
Count = Annotated[Integer, Field(ge=1)]
Index = Annotated[Integer, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
Amount = Annotated[Number, Field(ge=0)]
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
NO_NUL = r"^[^\x00]*$"
Text = Annotated[str, Field(min_length=1, max_length=4096, pattern=NO_NUL)]

one_or_more = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
"""Lets a list of one be written without its brackets."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return the sentence that follows the report of an unknown word: the nearest choice, or else all of them."""
    choices = list(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."


@gc_paused()
def load_json(data: bytes) -> Any:
    try:
        return json.loads(data, object_pairs_hook=unique_keys)
    except BadInput:
        raise
    except (ValueError, RecursionError) as error:
        raise BadInput(f"not valid JSON: {error}") from None


def check_extent(document: object, most_values: int, deepest: int = 32) -> None:
    """Refuse a document that has too many values, nests too deeply, or holds text that is not valid Unicode.

    A limit on the file's size is not enough, because YAML aliases and nesting can make a small file stand for a huge
    document.
    """
    level = [document]
    count = 0
    for _ in range(deepest):
        next_level: list[Any] = []
        for value in level:
            if isinstance(value, dict):
                next_level.extend(value.keys())
                next_level.extend(value.values())
            elif isinstance(value, list):
                next_level.extend(value)
            elif isinstance(value, str) and not value.isascii() and _SURROGATE.search(value):
                raise BadInput(f"{value!a:.60} is not valid Unicode text.")
            if count + len(next_level) > most_values:
                raise BadInput(f"a job may hold at most {most_values:,} values.")
        count += len(next_level)
        level = next_level
    if level:
        raise BadInput(f"a job may nest at most {deepest} levels deep.")


def unique_keys(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """Build a dictionary, and refuse a repeated key where JSON and YAML parsers would silently keep the last."""
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise BadInput(f"the key '{key}' appears twice. Keep one.")
        mapping[key] = value
    return mapping


class Section(BaseModel):
    """A mapping in a user's document. Keys take any letter case, and one with no value counts as left out."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    advice: ClassVar[Mapping[str, str]] = {}
    """What to say about some unknown keys, for which the nearest known one would be the wrong guess."""

    @model_validator(mode="wrap")
    @classmethod
    def _known_keys(cls, document: object, validate: Callable[[object], Self]) -> Self:
        """Report the unknown keys together with whatever is wrong under the known ones."""
        if not isinstance(document, dict):
            return validate(document)
        by_lower_key = unique_keys((str(key).lower(), value) for key, value in document.items())
        known = {key: value for key, value in by_lower_key.items() if key in cls.model_fields and value is not None}
        if by_lower_key.keys() <= cls.model_fields.keys():
            return validate(known)
        unknown = [key for key in by_lower_key if key not in cls.model_fields][: _ERRORS_SHOWN + 1]
        cures = [cls.advice.get(key) or suggest(key, cls.model_fields) for key in unknown]
        problems = [_problem((), f"unknown key '{key}'. {cure}") for key, cure in zip(unknown, cures, strict=True)]
        try:
            validate(known)
        except ValidationError as error:
            for other in error.errors()[:_ERRORS_SHOWN]:
                if not _may_follow_from_unknown_key(other, cures):
                    problems.append(_problem(other["loc"], _explain(other)))
        raise ValidationError.from_exception_data(cls.__name__, problems)

    @classmethod
    def parse(cls, document: object, *within: str) -> Self:
        """Validate `document`, which lies under the keys `within` of a larger one."""
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            lines = [_describe(problem, within) for problem in error.errors()[:_ERRORS_SHOWN]]
            if error.error_count() > _ERRORS_SHOWN:
                lines.append("There are more.")
            raise BadInput("\n".join(lines)) from None


def _problem(place: tuple[int | str, ...], text: str) -> InitErrorDetails:
    return {"type": PydanticCustomError("explained", "{text}", {"text": text}), "loc": place, "input": None}


def _may_follow_from_unknown_key(problem: Mapping[str, Any], cures: list[str]) -> bool:
    """Whether a problem of a section may be only that one of its keys has the wrong name."""
    place = problem["loc"]
    is_missing = len(place) == 1 and _explain(problem).startswith("is required")
    return not place or (is_missing and any(f"{place[0]}'" in cure for cure in cures))


def _describe(problem: Mapping[str, Any], within: tuple[str, ...]) -> str:
    path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in (*within, *problem["loc"]))
    return f"{path.lstrip('.')}: {_explain(problem)}" if path else _explain(problem)


def _explain(problem: Mapping[str, Any]) -> str:
    match problem["type"]:
        case "explained":
            return str(problem["ctx"]["text"])
        case "value_error":
            return str(problem["ctx"]["error"])
        case "missing":
            return "is required. Add it."
        case "model_type" | "dict_type":
            return f"should be a mapping of keys to values, not {problem['input']!r:.60}."
    return f"{problem['msg'].removeprefix('Input ')}, not {problem['input']!r:.60}."
