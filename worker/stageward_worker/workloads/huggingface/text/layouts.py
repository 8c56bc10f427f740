"""Says what a row means, from the names of its columns: a text, or a conversation.

A column whose name has a meaning is either part of that, or repeats a part of it, or makes the row a bad one.
"""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from stageward.spec.finetuning import Columns
from stageward_worker.workloads.huggingface.text.headers import plain_name
from stageward_worker.workloads.huggingface.text.rows import BadRow
from stageward_worker.workloads.huggingface.text.turns import (
    Turn,
    as_list,
    from_json,
    holds_turns,
    read_turn,
    unused_keys,
)

_TEXT = ("text",)
_MESSAGES = "messages", "conversations", "conversation"
_PROMPTS = "prompt", "instruction"
_ANSWERS = "completion", "output", "response"
_SYSTEM = "system", "system_prompt", "system_message", "system_instruction"
_CONTEXTS = "input", "context"
"""What Alpaca's and Dolly's layouts add to an `instruction`."""
_OPTIONS = "tools", "chat_template_kwargs"
_WHOLE_LAYOUTS = (*_TEXT, *_MESSAGES, *_PROMPTS, *_ANSWERS)
_GIVEN = "history", "function", "document", "reasoning", "passage", "choice", "option"
"""What else an answer may rest on."""
_OF_A_DIALOGUE = "question", "answer", "ideal", "role"
_MEANINGFUL = (*_WHOLE_LAYOUTS, *_SYSTEM, *_CONTEXTS, *_OPTIONS, *_GIVEN)
_VERDICTS = "label", "kto_tag"
_WEIGHTS = "weight", "sample_weight", "loss_weight"
_REJECTED = re.compile(r"(.*_)?(rejected|dispreferred|non_preferred)(_.*)?|response_k|completions")
_MEDIA = re.compile(r"(image|video|audio)s?")
_IGNORING = "To leave it out, list it under workload.args.columns.ignore."


@dataclass
class Content:
    """What is to be learned from a row, and the names of the columns that have given it."""

    used: list[str]
    text: str | None = None
    turns: list[Turn] = field(default_factory=list)
    first_learnt: int = 0
    """The turns before this one are only context."""
    is_pair: bool = False
    """Whether it is a prompt and a completion in plain words, which need no chat template."""
    variables: dict[str, Any] = field(default_factory=dict)
    """What else the chat template gets."""
    unused: list[str] = field(default_factory=list)


class Layouts:
    """Reads rows by the usual names of their columns, and by those that the job gives."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._ignored = set(map(plain_name, columns.ignore or ()))
        self._given = [plain_name(name) for name in columns.names()]
        self._chooses = bool(columns.text or columns.messages or columns.prompt or columns.completion)
        self.wanted = {*self._given, *(() if self._chooses else _WHOLE_LAYOUTS)} | self._halves_left_open()
        """The names of which a table's header has to have some."""
        self.never_seen = set(self._given)
        """The columns that the job names, and that no row has had so far."""

    def content_of(self, columns: Any) -> Content | None:
        """Return None for a row that is empty."""
        if not isinstance(columns, dict):
            raise BadRow('is no object with keys. Give each row as one, such as {"text": "..."}.')
        names = {plain_name(name): name for name in columns}
        if len(names) < len(columns):
            names |= {name: name for name in names if name in columns}  # Of `Text` and `text`, the exact one counts.
        self.never_seen -= names.keys()
        row = {plain: columns[name] for plain, name in names.items() if _has_value(columns[name])}
        kept = {name: value for name, value in row.items() if name not in self._ignored}
        _refuse_other_training(kept)
        content = self._text_of(kept) or self._conversation_of(kept)
        if content is None and (missing := [name for name in self._given if name not in names]):
            raise BadRow(f"has no column '{missing[0]}'. {_columns_are(columns)} Mend workload.args.columns.")
        if content is None:
            self._refuse_unless_empty(columns, names, kept)
            return None
        self._refuse_what_is_left(content, kept)
        content.unused += [str(names[name]) for name in row if name not in content.used]
        return content

    def _halves_left_open(self) -> set[str]:
        columns = self._columns
        return {
            *(_PROMPTS if columns.completion and not columns.prompt else ()),
            *(_ANSWERS if columns.prompt and not columns.completion else ()),
        }

    def _first(self, row: Mapping[str, Any], given: str | None, usual: Iterable[str]) -> str | None:
        names = [plain_name(given)] if given else [name for name in usual if name not in self._given]
        return next((name for name in names if name in row), None)

    def _text_of(self, row: Mapping[str, Any]) -> Content | None:
        given = self._columns.text
        name = self._first(row, given, () if self._chooses else _TEXT)
        if name is None:
            return None
        if holds_turns(row[name]) or name in _MESSAGES:
            return self._with_options(Content([name], turns=_turns_of(row[name])), row)
        if not isinstance(row[name], str):
            raise BadRow(
                f"has no text under '{name}', but {{found}}. Mend it, or set workload.args.columns.", row[name]
            )
        if not given and (conversation := self._conversation_of(row)):
            other = conversation.used[0]
            choice = f"messages: {other}" if other in _MESSAGES else f"prompt: {other}"
            raise BadRow(
                f"holds both 'text' and a conversation, under '{other}'. To train on the answers alone, set "
                f"'columns: {{{choice}}}' under workload.args. For all of 'text', set 'columns: {{text: text}}'."
            )
        return Content([name], text=row[name])

    def _conversation_of(self, row: Mapping[str, Any]) -> Content | None:
        columns = self._columns
        if name := self._first(row, columns.messages, () if self._chooses else _MESSAGES):
            return self._with_options(Content([name], turns=_turns_of(row[name])), row)
        if columns.text or columns.messages:
            return None
        prompts = [name for name in map(plain_name, columns.prompt or ()) if name in row]
        if not columns.prompt and (name := self._first(row, None, _PROMPTS)):
            prompts = [name]
        if prompts == ["instruction"]:
            prompts += [name for name in _CONTEXTS if name in row and name not in self._given]
        answer = self._first(row, columns.completion, _ANSWERS)
        if not (prompts and answer):
            return None
        prompt = row[prompts[0]] if len(prompts) == 1 else "\n\n".join(_words_of(row[name]) for name in prompts)
        asked = _turns_of(prompt, "user")
        content = Content(
            [*prompts, answer], turns=asked + _turns_of(row[answer], "assistant"), first_learnt=len(asked)
        )
        content.is_pair = not (holds_turns(prompt) or holds_turns(row[answer]))
        return self._with_options(content, row)

    def _with_options(self, content: Content, row: Mapping[str, Any]) -> Content:
        system = self._first(row, self._columns.system, _SYSTEM)
        if system and not any(turn["role"] == "system" for turn in content.turns):
            content.turns.insert(0, read_turn({"role": "system", "content": row[system]}))
            content.first_learnt += 1
            content.used.append(system)
        content.variables["tools"] = as_list(row["tools"]) if "tools" in row else None
        extras = from_json(row.get("chat_template_kwargs", {}))
        if not isinstance(extras, dict):
            raise BadRow(
                "has {found} as its chat_template_kwargs. They should be an object.", row["chat_template_kwargs"]
            )
        content.variables |= extras
        content.used += [name for name in _OPTIONS if name in row]
        content.unused += dict.fromkeys(f"{key} of a turn" for turn in content.turns for key in unused_keys(turn))
        return content

    def _refuse_what_is_left(self, content: Content, row: Mapping[str, Any]) -> None:
        """A job that has chosen its columns has chosen against the other layouts, but not against what they lack."""
        if weights := [name for name in _WEIGHTS if row.get(name, 1) not in (1, "1", "1.0")]:
            raise BadRow(
                f"has {{found}} under '{weights[0]}', but all rows weigh the same. {_IGNORING}", row[weights[0]]
            )
        meaningful = {*_MEANINGFUL, *self._given}
        if content.text is not None and content.used[0] not in (*_ANSWERS, "answer", "chosen"):
            meaningful = set() if self._chooses else {*_PROMPTS, *_MESSAGES, *_ANSWERS, *_SYSTEM, *_OF_A_DIALOGUE}
        elif self._chooses and content.text is None:
            meaningful -= set(_WHOLE_LAYOUTS)
        else:
            meaningful |= set(_OF_A_DIALOGUE)
        said = content.text or "\n".join(turn["content"] for turn in content.turns)
        for name, value in row.items():
            if _is_one_of(meaningful, name, value) and name not in content.used and not _is_part_of(said, value):
                place = "list it under workload.args.columns.prompt" if content.is_pair else "write it into that"
                raise BadRow(
                    f"has a value under '{name}', which is no part of what would be trained on "
                    f"({', '.join(content.used)}). To use it, {place}, or choose other columns. {_IGNORING}"
                )

    def _refuse_unless_empty(self, columns: dict[Any, Any], names: Mapping[str, Any], row: Mapping[str, Any]) -> None:
        known = [name for name in names if name in self.wanted]
        if known and row.keys().isdisjoint(known):
            return
        if empty := [name for name in known if name not in row]:
            raise BadRow(f"has nothing under '{empty[0]}'. Fill it in, or remove the row.")
        raise BadRow(
            f"has no text under 'text', nor 'messages', nor 'prompt' and 'completion'. {_columns_are(columns)} Say "
            "which is which in workload.args.columns, such as {prompt: Question, completion: Answer}."
        )


def _refuse_other_training(row: Mapping[str, Any]) -> None:
    rejected = [name for name in row if _REJECTED.fullmatch(name) and isinstance(row[name], str | list | dict)]
    verdicts = [name for name in _VERDICTS if str(row.get(name)).lower() in ("true", "false", "0", "1")]
    if signs := rejected or ([] if row.keys().isdisjoint((*_ANSWERS, *_MESSAGES)) else verdicts):
        raise BadRow(
            f"is preference data, as its '{signs[0]}' shows, and Stageward does not train on preferences. To learn "
            "the good answers alone, save those with their prompts as 'messages'."
            + ("" if rejected else f" If '{signs[0]}' is no verdict, list it under workload.args.columns.ignore.")
        )
    if media := [name for name in row if _MEDIA.fullmatch(name)]:
        raise BadRow(f"has '{media[0]}', but Stageward trains on text alone, and on no image or sound. {_IGNORING}")


def _is_one_of(meanings: Collection[str], name: str, value: Any) -> bool:
    """A name's last word says what the column holds: `extra_instructions` are instructions, and `prompt_id` is none."""
    head = name.rpartition("_")[2]
    holds_words = isinstance(value, str | list | dict)
    return name in meanings or (holds_words and (head in meanings or head.removesuffix("s") in meanings))


def _is_part_of(said: str, value: Any) -> bool:
    parts = value if isinstance(value, list) else [value]
    return all(isinstance(part, str | int) and str(part).strip() in said for part in parts)


def _has_value(value: Any) -> bool:
    """pandas writes an empty cell as NaN."""
    return value not in (None, "", [], {}) and not (isinstance(value, float) and math.isnan(value))


def _words_of(value: Any) -> str:
    """A number in JSON or in Parquet stands for its digits, as it does in a CSV file."""
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise BadRow("has {found} where a text should be.", value)
    return str(value)


def _turns_of(value: Any, role: str | None = None) -> list[Turn]:
    """With a `role`, the value may also be the text of one turn."""
    if role and not holds_turns(value):
        return [{"role": role, "content": _words_of(value)}]
    return [read_turn(turn) for turn in as_list(value)]


def _columns_are(columns: Iterable[object]) -> str:
    return f"Its columns are: {', '.join(map(str, columns)):.400}."
