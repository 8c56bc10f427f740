"""Puts a conversation through the tokenizer's chat template, and finds the assistant's answers in the result.

Few templates mark the answers themselves. So each answer is replaced by a mark in turn, and what changes is the answer.
That also holds for a template that writes earlier turns in another way than the last.
"""

import copy
import json
import re
from collections.abc import Callable
from datetime import date
from functools import cached_property, partial
from typing import Any

from stageward.errors import BadInput
from stageward_worker.workloads.huggingface.text.dropped import (
    refuse_dropped_parts,
    refuse_ignored_variables,
    refuse_shortened,
)
from stageward_worker.workloads.huggingface.text.rows import BadRow
from stageward_worker.workloads.huggingface.text.turns import PARTS, Turn, function_of

Span = tuple[int, int]

_MARK = "\ue000answer\ue001"


class ChatTemplate:
    """A tokenizer's template, which is looked at only once a conversation comes."""

    def __init__(self, tokenizer: Any, day: date | None = None) -> None:
        self._tokenizer = tokenizer
        self._clock = _stopped_clock(day) if day else None

    def render(self, turns: list[Turn], first: int, variables: dict[str, Any]) -> tuple[str, list[Span]]:
        """Return the text, and the start and the end of each answer from turn `first` on, with its end token."""
        answers = _answers_among(turns, first)
        if not self._tokenizer.chat_template:
            raise BadInput(
                "workload.args: the data holds conversations, but the tokenizer has no chat template. Name a Jinja "
                "file as 'chat_template', or the 'tokenizer' of a chat model. Or give a prompt and a completion."
            )
        render: Callable[..., str] = partial(self._render, **variables)
        turns, text = _in_the_templates_form(render, turns)
        refuse_dropped_parts(self._render, turns, answers, variables)
        refuse_ignored_variables(self._render, turns, variables, text)
        spans = [self._answer(render, turns, at, text) for at in answers]
        for at, (start, end) in zip(answers, spans, strict=True):
            refuse_shortened(turns[at]["content"], text[start:end])
            if "tool_calls" in turns[at]:
                _refuse_learnt_result(render, turns, at + 1, text, end)
            elif self._end and self._ends_in_special.search(self._end) and turns[at]["content"].endswith(self._end):
                raise BadRow("has an answer that ends in {found}, which the chat template adds. Remove it.", self._end)
        return self._with_end_tokens(text, spans)

    def _with_end_tokens(self, text: str, spans: list[Span]) -> tuple[str, list[Span]]:
        """Put the end-of-text token after each answer that the template closes with no special token."""
        closed, added = [], 0
        for start, end in spans:
            is_closed = bool(self._ends_in_special.search(text, start + added, end + added))
            if is_closed and not self._end:  # A template that closes nothing may still end a call with a tag.
                is_closed = text.endswith(end_token_of(self._tokenizer), 0, end + added)
            token = "" if is_closed else end_token_of(self._tokenizer)
            text = text[: end + added] + token + text[end + added :]
            closed.append((start + added, end + added + len(token)))
            added += len(token)
        return text, closed

    def _answer(self, render: Callable[..., str], messages: list[Turn], at: int, text: str) -> tuple[int, int]:
        if messages[at].keys() & PARTS == {"content"}:
            marked = render([*messages[:at], messages[at] | {"content": _MARK}, *messages[at + 1 :]])
            before, mark, after = marked.partition(_MARK)
            start, end = len(before), len(text) - len(after)
            if mark and text.startswith(before) and text.endswith(after) and start <= end:
                closing = self._closing.match(text, end)
                return start, closing.end() if closing else end
        # The turn is made of more than its text, such as reasoning or a call of a tool. All that follows the prompt
        # is what the model has to write.
        prompt, whole = render(messages[:at], add_generation_prompt=True), render(messages[: at + 1]).rstrip()
        if prompt == render(messages[:at]):  # The template has no prompt, so it is what comes before a plain answer.
            prompt = render([*messages[:at], {"role": "assistant", "content": _MARK}]).partition(_MARK)[0].rstrip()
        if text.startswith(prompt):
            if text.startswith(whole):
                return len(prompt), len(whole)
            if self._end and (found := text.find(self._end, len(prompt))) >= 0:
                return len(prompt), found + len(self._end)
        raise BadRow(
            "has a turn, number {found}, whose answer cannot be found in what the chat template makes of it.", at + 1
        )

    def _render(self, messages: list[Turn], **variables: Any) -> str:
        try:
            if self._clock:
                template = self._tokenizer.get_chat_template(tools=variables.get("tools"))
                variables["chat_template"] = self._clock + template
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
    def _ends_in_special(self) -> re.Pattern[str]:
        return re.compile(rf"({self._special})\Z")

    @cached_property
    def _special(self) -> str:
        tokens = {str(token) for token in self._tokenizer.added_tokens_decoder.values() if str(token).strip()}
        return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


def end_token_of(tokenizer: Any) -> str:
    if not tokenizer.eos_token:
        raise BadInput(
            "workload.args.tokenizer: nothing would teach the model to stop, as no special token ends an answer and "
            "the tokenizer has no eos_token. Give it one."
        )
    return str(tokenizer.eos_token)


def _answers_among(turns: list[Turn], first: int) -> list[int]:
    weighed = [at for at in range(first, len(turns)) if turns[at].get("weight") != 0]
    answers = [at for at in weighed if turns[at]["role"] == "assistant"]
    if not answers:
        if any(turn["role"] == "assistant" for turn in turns[first:]):
            raise BadRow("has the weight 0 on all its answers. Remove the row.")
        roles = list(dict.fromkeys(turns[at]["role"] for at in weighed))
        raise BadRow("has no turn with the role 'assistant' to learn from. Its roles are: {found}.", roles)
    for turn in map(turns.__getitem__, answers):
        if not turn["content"].strip() and turn.keys() & PARTS == {"content"}:
            raise BadRow(
                "has an empty answer, from which the model would learn to say nothing. Fill it in, or remove it."
            )
    return answers


def _refuse_learnt_result(render: Callable[..., str], turns: list[Turn], at: int, text: str, end: int) -> None:
    """Some templates print a tool's result within the turn that has called it, which ends at `end`."""
    if at < len(turns) and turns[at]["role"] != "assistant":
        marked = render([*turns[:at], turns[at] | {"content": _MARK + turns[at]["content"]}, *turns[at + 1 :]])
        if not marked.startswith(text[:end]):
            raise BadRow(
                "has a tool's result that the chat template prints within turn {found}, so the model would learn to "
                "make results up. Take the text out of that turn, and leave only its calls.",
                at,
            )


def prints_the_day(tokenizer: Any) -> bool:
    """Whether the template asks `transformers` for the time."""
    return "strftime_now" in str(getattr(tokenizer, "chat_template", None))


def _stopped_clock(day: date) -> str:
    """Return a macro that takes the place of that function, since a template can be given no function of ours."""
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcdDeFHIjmMpSTuwxXyYzZ"]
    filters = "".join(f"|replace({code!r}, {day.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


def _in_the_templates_form(render: Callable[..., str], turns: list[Turn]) -> tuple[list[Turn], str]:
    """Return the turns and their text. A tool's arguments are an object, unless the template needs them as JSON."""
    calls = [function_of(call) for turn in turns for call in turn.get("tool_calls", ())]
    arguments = [call["arguments"] for call in calls if "arguments" in call]
    try:
        text = render(turns)
        if not any(each and repr(each) in text for each in arguments):
            return turns, text
    except BadRow:
        if not arguments:
            raise
    turns = copy.deepcopy(turns)
    for function in (function_of(call) for turn in turns for call in turn.get("tool_calls", ())):
        function["arguments"] = json.dumps(function.get("arguments", {}), ensure_ascii=False)
    return turns, render(turns)
