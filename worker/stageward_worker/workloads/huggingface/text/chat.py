"""Puts a conversation through the tokenizer's chat template, and finds the assistant's answers in the result.

Few templates mark the answers themselves. So each answer is replaced by a mark in turn, and what changes is the answer.
That also holds for a template that writes earlier turns in another way than the last.
"""

import re
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from stageward.errors import BadInput

Message = dict[str, Any]

_MARK = "\ue000answer\ue001"


class BadRow(Exception):
    """A row cannot be trained on. The text goes on from "line 3 of the file"."""


class ChatTemplate:
    """A tokenizer's template, which is looked at only once a conversation comes."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def render(self, turns: list[Any], first: int, variables: dict[str, Any]) -> tuple[str, list[tuple[int, int]]]:
        """Return the text, and the start and the end of each answer from turn `first` on, with its end token."""
        if not self._tokenizer.chat_template:
            raise BadInput(
                "workload.args: the data holds conversations, but the tokenizer has no chat template. Name a Jinja "
                "file as 'chat_template', or the 'tokenizer' of a chat model."
            )
        messages = [_checked(turn) for turn in turns]
        weighed = [at for at in range(first, len(messages)) if messages[at].get("weight") != 0]
        answers = [at for at in weighed if messages[at]["role"] == "assistant"]
        if not answers:
            roles = (
                ", ".join(dict.fromkeys(message["role"] for message in map(messages.__getitem__, weighed))) or "none"
            )
            raise BadRow(f"has no turn with the role 'assistant' to learn from. Its roles are: {roles:.80}.")
        render: Callable[..., str] = partial(self._render, **variables)
        text = render(messages)
        return text, [self._answer(render, messages, at, text) for at in answers]

    def _answer(self, render: Callable[..., str], messages: list[Message], at: int, text: str) -> tuple[int, int]:
        if messages[at].keys().isdisjoint(("tool_calls", "reasoning_content", "reasoning", "thinking")):
            marked = render([*messages[:at], messages[at] | {"content": _MARK}, *messages[at + 1 :]])
            before, mark, after = marked.partition(_MARK)
            start, end = len(before), len(text) - len(after)
            if mark and text.startswith(before) and text.endswith(after) and start <= end:
                closing = self._closing.match(text, end)
                return start, closing.end() if closing else end
        # The turn is made of more than its text, such as reasoning or a call of a tool. All that follows the prompt
        # is what the model has to write.
        prompt, whole = render(messages[:at], add_generation_prompt=True), render(messages[: at + 1]).rstrip()
        if text.startswith(prompt) and prompt != render(messages[:at]):
            if text.startswith(whole):
                return len(prompt), len(whole)
            if self._end and (found := text.find(self._end, len(prompt))) >= 0:
                return len(prompt), found + len(self._end)
        raise BadRow(
            f"has a turn, number {at + 1}, whose answer cannot be found in what the chat template makes of it."
        )

    def _render(self, messages: list[Message], **variables: Any) -> str:
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **variables))
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRow(f"does not go through the chat template: {error}") from None

    @cached_property
    def _end(self) -> str:
        """What ends the last answer of a conversation: a special token, or else a word, or nothing."""
        example = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
        tail = self._render(example).partition(_MARK)[2]
        found = re.match(rf"\s*({self._special}|\S+)", tail)
        return found[1] if found else ""

    @cached_property
    def _closing(self) -> re.Pattern[str]:
        """Matches the end of any answer. Some templates end earlier answers with another special token."""
        if not self._end:
            return re.compile("")
        return re.compile(rf"\s*({self._special if re.fullmatch(self._special, self._end) else re.escape(self._end)})")

    @cached_property
    def _special(self) -> str:
        tokens = {str(token) for token in self._tokenizer.added_tokens_decoder.values() if str(token).strip()}
        return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


def _checked(turn: Any) -> Message:
    """Parquet gives each turn the keys of all, so those without a value are dropped."""
    message = {key: value for key, value in turn.items() if value not in (None, [])} if isinstance(turn, dict) else {}
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not (isinstance(message.get("role"), str) and isinstance(content, str)):
        raise BadRow(f"has the turn {turn!r:.80}. Each needs a 'role' and a 'content' that is text.")
    return message | {"role": message["role"].strip().lower(), "content": content}
