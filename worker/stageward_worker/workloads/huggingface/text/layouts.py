"""Says what a row means, from the names of its columns: a text, or a conversation.

A layout is a set of columns that make a row, such as `prompt` and `completion`. No column whose name has a meaning is
dropped in silence: it is trained on, or it repeats what is trained on, or the row is refused.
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
_MAIN_COLUMNS = (*_TEXT, *_MESSAGES, *_PROMPTS, *_ANSWERS)
_BACKGROUND = "history", "function", "document", "reasoning", "passage", "choice", "option"
"""Other columns that an answer may rest on."""
_DIALOGUE = "question", "answer", "ideal", "role"
_MEANINGFUL = (*_MAIN_COLUMNS, *_SYSTEM, *_CONTEXTS, *_OPTIONS, *_BACKGROUND)
_VERDICTS = "label", "kto_tag"
_WEIGHTS = "weight", "sample_weight", "loss_weight"
_REJECTED = re.compile(r"(.*_)?(rejected|dispreferred|non_preferred)(_.*)?|response_k|completions")
_MEDIA = re.compile(r"(image|video|audio)s?")
_IGNORING = "To leave it out, list it under workload.args.columns.ignore."
_PREFERENCES = (
    "is preference data, as its '{}' shows, and Stageward does not train on preferences. To learn the good answers "
    "alone, save those with their prompts as 'messages'."
)


@dataclass
class RowContent:
    """What is to be learned from a row, and the names of the columns that have given it."""

    used: list[str]
    text: str | None = None
    turns: list[Turn] = field(default_factory=list)
    first_trained: int = 0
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
        self.ignored = set(map(plain_name, columns.ignore or ()))
        self._named = [plain_name(name) for name in columns.names()]
        """The columns that the job names."""
        self._job_chooses = bool(columns.text or columns.messages or columns.prompt or columns.completion)
        """Whether the job says which layout its rows have."""
        self.wanted = {*self._named, *self._usual_names_in_use()}
        """The names of which a table's header has to have some."""
        self.never_seen = set(self._named)
        """The columns that the job names, and that no row has had so far."""

    def content_of(self, columns: Any) -> RowContent | None:
        """Return what a row holds to train on, or None if it is empty."""
        if not isinstance(columns, dict):
            raise BadRow('is no object with keys. Give each row as one, such as {"text": "..."}.')
        spellings = _spellings_in(columns)
        self.never_seen -= spellings.keys()
        filled = {name: columns[spelling] for name, spelling in spellings.items() if _has_value(columns[spelling])}
        row = {name: value for name, value in filled.items() if name not in self.ignored}
        _refuse_preferences(row)
        _refuse_media(row)
        content = self._text_of(row) or self._conversation_of(row)
        if content is None:
            self._refuse_unless_empty(spellings, columns, row)
            return None
        _refuse_weights(row)
        self._refuse_unused_columns(content, row)
        content.unused += [str(spellings[name]) for name in filled if name not in content.used]
        return content

    def _usual_names_in_use(self) -> tuple[str, ...]:
        """Return the usual names that count besides the job's: all, or those of the half of a pair that it omits."""
        columns = self._columns
        if not self._job_chooses:
            return _MAIN_COLUMNS
        if columns.completion and not columns.prompt:
            return _PROMPTS
        if columns.prompt and not columns.completion:
            return _ANSWERS
        return ()

    def _find_column(self, row: Mapping[str, Any], chosen: str | None, usual: Iterable[str]) -> str | None:
        """Look in the row for the column that the job has `chosen`, or else for the first with a `usual` name."""
        candidates = [plain_name(chosen)] if chosen else [name for name in usual if name not in self._named]
        for name in candidates:
            if name in row:
                return name
        return None

    def _text_of(self, row: Mapping[str, Any]) -> RowContent | None:
        name = self._find_column(row, self._columns.text, () if self._job_chooses else _TEXT)
        if name is None:
            return None
        if holds_turns(row[name]) or name in _MESSAGES:
            return self._messages_under(name, row)
        if not isinstance(row[name], str):
            raise BadRow(
                f"has no text under '{name}', but {{found}}. Mend it, or set workload.args.columns.", row[name]
            )
        if not self._columns.text:
            self._refuse_conversation_beside_text(row)
        return RowContent([name], text=row[name])

    def _refuse_conversation_beside_text(self, row: Mapping[str, Any]) -> None:
        conversation = self._conversation_of(row)
        if conversation:
            name = conversation.used[0]
            choice = f"messages: {name}" if name in _MESSAGES else f"prompt: {name}"
            raise BadRow(
                f"holds both 'text' and a conversation, under '{name}'. To train on the answers alone, set "
                f"'columns: {{{choice}}}' under workload.args. For all of 'text', set 'columns: {{text: text}}'."
            )

    def _conversation_of(self, row: Mapping[str, Any]) -> RowContent | None:
        name = self._find_column(row, self._columns.messages, () if self._job_chooses else _MESSAGES)
        if name:
            return self._messages_under(name, row)
        if self._columns.text or self._columns.messages:
            return None
        return self._prompt_and_completion_of(row)

    def _messages_under(self, name: str, row: Mapping[str, Any]) -> RowContent:
        return self._with_options(RowContent([name], turns=_turns_of(row[name])), row)

    def _prompt_and_completion_of(self, row: Mapping[str, Any]) -> RowContent | None:
        prompt_names = self._prompt_columns(row)
        answer_name = self._find_column(row, self._columns.completion, _ANSWERS)
        if not (prompt_names and answer_name):
            return None
        if len(prompt_names) == 1:
            prompt = row[prompt_names[0]]
        else:
            prompt = "\n\n".join(_as_text(row[name]) for name in prompt_names)
        answer = row[answer_name]
        prompt_turns = _turns_of(prompt, "user")
        content = RowContent(
            used=[*prompt_names, answer_name],
            turns=prompt_turns + _turns_of(answer, "assistant"),
            first_trained=len(prompt_turns),
            is_pair=not (holds_turns(prompt) or holds_turns(answer)),
        )
        return self._with_options(content, row)

    def _prompt_columns(self, row: Mapping[str, Any]) -> list[str]:
        """Return the names of the columns that together make the row's prompt."""
        if self._columns.prompt:
            names = [name for name in map(plain_name, self._columns.prompt) if name in row]
        else:
            usual = self._find_column(row, None, _PROMPTS)
            names = [usual] if usual else []
        if names == ["instruction"]:
            names += [name for name in _CONTEXTS if name in row and name not in self._named]
        return names

    def _with_options(self, content: RowContent, row: Mapping[str, Any]) -> RowContent:
        """Add the row's system prompt, its tools and its `chat_template_kwargs` to a conversation."""
        system = self._find_column(row, self._columns.system, _SYSTEM)
        if system and not any(turn["role"] == "system" for turn in content.turns):
            content.turns.insert(0, read_turn({"role": "system", "content": row[system]}))
            content.first_trained += 1
            content.used.append(system)
        content.variables["tools"] = as_list(row["tools"]) if "tools" in row else None
        template_kwargs = from_json(row.get("chat_template_kwargs", {}))
        if not isinstance(template_kwargs, dict):
            raise BadRow(
                "has {found} as its chat_template_kwargs. They should be an object.", row["chat_template_kwargs"]
            )
        content.variables |= template_kwargs
        content.used += [name for name in _OPTIONS if name in row]
        content.unused += [f"{key} of a turn" for key in unused_keys(content.turns)]
        return content

    def _refuse_unused_columns(self, content: RowContent, row: Mapping[str, Any]) -> None:
        """Refuse a column that has a meaning, and whose value is no part of what would be trained on."""
        meaningful = self._meaningful_beside(content)
        trained_text = content.text or "\n".join(turn["content"] for turn in content.turns)
        for name, value in row.items():
            if name in content.used or not _has_meaning(name, value, meaningful) or _is_part_of(trained_text, value):
                continue
            cure = "list it under workload.args.columns.prompt" if content.is_pair else "write it into that"
            raise BadRow(
                f"has a value under '{name}', which is no part of what would be trained on "
                f"({', '.join(content.used)}). To use it, {cure}, or choose other columns. {_IGNORING}"
            )

    def _meaningful_beside(self, content: RowContent) -> set[str]:
        """Return the names of the columns that would change the meaning of this content.

        A job that has chosen its columns has chosen against the other layouts, but not against what its own lacks.
        """
        is_text = content.text is not None
        if is_text and content.used[0] not in (*_ANSWERS, "answer", "chosen"):
            if self._job_chooses:
                return set()
            return {*_PROMPTS, *_MESSAGES, *_ANSWERS, *_SYSTEM, *_DIALOGUE}
        meaningful = {*_MEANINGFUL, *self._named}
        if self._job_chooses and not is_text:
            return meaningful - set(_MAIN_COLUMNS)
        return meaningful | set(_DIALOGUE)

    def _refuse_unless_empty(self, names: Collection[str], columns: dict[Any, Any], row: Mapping[str, Any]) -> None:
        """Say why a row fits no layout. `names` are the plain names of all its `columns`, even of the empty ones."""
        for name in self._named:
            if name not in names:
                raise BadRow(f"has no column '{name}'. {_columns_are(columns)} Mend workload.args.columns.")
        known = [name for name in names if name in self.wanted]
        empty = [name for name in known if name not in row]
        if known and empty == known:
            return
        if empty:
            raise BadRow(f"has nothing under '{empty[0]}'. Fill it in, or remove the row.")
        raise BadRow(
            f"has no text under 'text', nor 'messages', nor 'prompt' and 'completion'. {_columns_are(columns)} Say "
            "which is which in workload.args.columns, such as {prompt: Question, completion: Answer}."
        )


def _spellings_in(columns: dict[Any, Any]) -> dict[str, Any]:
    """Map the plain name of each column to its name in the row. Of `Text` and `text`, the exact one counts."""
    spellings = {plain_name(name): name for name in columns}
    if len(spellings) < len(columns):
        spellings |= {name: name for name in spellings if name in columns}
    return spellings


def _refuse_preferences(row: Mapping[str, Any]) -> None:
    """Refuse a row that has a rejected answer, or a verdict on its answer."""
    for name, value in row.items():
        if _REJECTED.fullmatch(name) and isinstance(value, str | list | dict):
            raise BadRow(_PREFERENCES.format(name))
    if row.keys().isdisjoint((*_ANSWERS, *_MESSAGES)):
        return
    for name in _VERDICTS:
        if str(row.get(name)).lower() in ("true", "false", "0", "1"):
            cure = f"If '{name}' is no verdict, list it under workload.args.columns.ignore."
            raise BadRow(f"{_PREFERENCES.format(name)} {cure}")


def _refuse_media(row: Mapping[str, Any]) -> None:
    for name in row:
        if _MEDIA.fullmatch(name):
            raise BadRow(f"has '{name}', but Stageward trains on text alone, and on no image or sound. {_IGNORING}")


def _refuse_weights(row: Mapping[str, Any]) -> None:
    for name in _WEIGHTS:
        if row.get(name, 1) not in (1, "1", "1.0"):
            raise BadRow(f"has {{found}} under '{name}', but all rows weigh the same. {_IGNORING}", row[name])


def _has_meaning(name: str, value: Any, meaningful: Collection[str]) -> bool:
    """Whether a column's name, or its last word, is meaningful: `extra_instructions` is, and `prompt_id` is not."""
    if name in meaningful:
        return True
    if not isinstance(value, str | list | dict):
        return False
    last_word = name.rpartition("_")[2]
    return last_word in meaningful or last_word.removesuffix("s") in meaningful


def _is_part_of(text: str, value: Any) -> bool:
    parts = value if isinstance(value, list) else [value]
    return all(isinstance(part, str | int) and str(part).strip() in text for part in parts)


def _has_value(value: Any) -> bool:
    """Whether a cell is not empty. pandas writes an empty one as NaN."""
    return value not in (None, "", [], {}) and not (isinstance(value, float) and math.isnan(value))


def _as_text(value: Any) -> str:
    """Return a cell as text. A whole number in JSON or in Parquet stands for its digits, as it does in a CSV file."""
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise BadRow("has {found} where a text should be.", value)
    return str(value)


def _turns_of(value: Any, role: str | None = None) -> list[Turn]:
    """Read a cell as a list of turns. With a `role`, it may also be the text of one turn."""
    if role and not holds_turns(value):
        return [{"role": role, "content": _as_text(value)}]
    return [read_turn(turn) for turn in as_list(value)]


def _columns_are(columns: Iterable[object]) -> str:
    return f"Its columns are: {', '.join(map(str, columns)):.400}."
