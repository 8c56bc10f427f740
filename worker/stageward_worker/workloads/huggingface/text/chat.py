"""Puts a conversation through the tokenizer's chat template, and finds the assistant's answers in the result.

Few templates mark the answers themselves. So each answer is replaced by a mark in turn, and what changes is the answer.
That also holds for a template that writes earlier turns in another way than the last.
"""

import copy
import json
import re
from collections.abc import Callable, Iterator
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
from stageward_worker.workloads.huggingface.text.turns import Turn, function_of, has_only_content

Span = tuple[int, int]
"""Where a part of a text starts and ends, in characters."""

_MARK = "\ue000answer\ue001"
_MATCHES_NOTHING = "(?!)"


class ChatTemplate:
    """A tokenizer's chat template. It is not inspected until a conversation comes, as plain text needs none."""

    def __init__(self, tokenizer: Any, day: date | None = None) -> None:
        self._tokenizer = tokenizer
        self._date_macro = _fixed_date_macro(day) if day else None

    def render(self, turns: list[Turn], first_trained: int, variables: dict[str, Any]) -> tuple[str, list[Span]]:
        """Return the text, and the span of each answer from turn `first_trained` on, with its end token."""
        answers = _trained_answers(turns, first_trained)
        if not self._tokenizer.chat_template:
            raise BadInput(
                "workload.args: the data holds conversations, but the tokenizer has no chat template. Name a Jinja "
                "file as 'chat_template', or the 'tokenizer' of a chat model. Or give a prompt and a completion."
            )
        render: Callable[..., str] = partial(self._render, **variables)
        turns, text = _render_with_fitting_arguments(render, turns)
        refuse_dropped_parts(self._render, turns, answers, variables)
        refuse_ignored_variables(self._render, turns, variables, text)
        spans = [self._find_answer(render, turns, index, text) for index in answers]
        for index, (start, end) in zip(answers, spans, strict=True):
            refuse_shortened(turns[index]["content"], text[start:end])
            if "tool_calls" in turns[index]:
                _refuse_result_within_call(render, turns, index + 1, text, end)
            else:
                self._refuse_doubled_end(turns[index]["content"])
        return self._with_end_tokens(text, spans)

    def _refuse_doubled_end(self, answer: str) -> None:
        end = self._answer_end
        if end and self._ends_in_special.search(end) and answer.endswith(end):
            raise BadRow("has an answer that ends in {found}, which the chat template adds. Remove it.", end)

    def _with_end_tokens(self, text: str, spans: list[Span]) -> tuple[str, list[Span]]:
        """Put the end-of-text token after each answer that the template closes with no special token."""
        closed_spans = []
        added = 0
        for start, end in spans:
            start += added
            end += added
            token = "" if self._is_closed(text, start, end) else end_token_of(self._tokenizer)
            text = text[:end] + token + text[end:]
            closed_spans.append((start, end + len(token)))
            added += len(token)
        return text, closed_spans

    def _is_closed(self, text: str, start: int, end: int) -> bool:
        """Whether the answer in this span ends with a token at which generation stops."""
        if not self._ends_in_special.search(text, start, end):
            return False
        if self._answer_end:
            return True
        # A template that closes no answer may still end a tool call with a special tag, which stops nothing.
        return text.endswith(end_token_of(self._tokenizer), 0, end)

    def _find_answer(self, render: Callable[..., str], turns: list[Turn], index: int, text: str) -> Span:
        if has_only_content(turns[index]):
            span = self._find_by_mark(render, turns, index, text)
            if span is not None:
                return span
        return self._find_after_prompt(render, turns, index, text)

    def _find_by_mark(self, render: Callable[..., str], turns: list[Turn], index: int, text: str) -> Span | None:
        """Render the conversation with a mark in place of the answer, and return the span of `text` that differs."""
        before, mark, after = render(_with_content(turns, index, _MARK)).partition(_MARK)
        start = len(before)
        end = len(text) - len(after)
        if not (mark and text.startswith(before) and text.endswith(after) and start <= end):
            return None
        closing = self._closing.match(text, end)
        if closing:
            end = closing.end()
        return start, end

    def _find_after_prompt(self, render: Callable[..., str], turns: list[Turn], index: int, text: str) -> Span:
        """Take all that follows the generation prompt for the answer, such as reasoning or a call of a tool."""
        earlier = turns[:index]
        prompt = render(earlier, add_generation_prompt=True)
        with_answer = render(turns[: index + 1]).rstrip()
        if prompt == render(earlier):  # The template has no prompt, so use what it prints before a plain answer.
            marked = render([*earlier, {"role": "assistant", "content": _MARK}])
            prompt = marked.partition(_MARK)[0].rstrip()
        if text.startswith(prompt):
            start = len(prompt)
            if text.startswith(with_answer):
                return start, len(with_answer)
            if self._answer_end and self._answer_end in text[start:]:
                return start, text.index(self._answer_end, start) + len(self._answer_end)
        raise BadRow(
            "has a turn, number {found}, whose answer cannot be found in what the chat template makes of it.", index + 1
        )

    def _render(self, messages: list[Turn], **variables: Any) -> str:
        try:
            if self._date_macro:
                template = self._tokenizer.get_chat_template(tools=variables.get("tools"))
                variables["chat_template"] = self._date_macro + template
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **variables))
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRow(f"does not go through the chat template: {error}") from None

    @cached_property
    def _answer_end(self) -> str:
        """What the template prints after a conversation's last answer: a special token, or a word, or nothing."""
        example = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
        tail = self._render(example).partition(_MARK)[2]
        match = re.match(rf"\s*({self._any_special}|\S+)", tail)
        return match[1] if match else ""

    @cached_property
    def _closing(self) -> re.Pattern[str]:
        """Matches the end of any answer. Some templates end earlier answers with another special token."""
        if not self._answer_end:
            return re.compile("")
        is_special = re.fullmatch(self._any_special, self._answer_end)
        end = self._any_special if is_special else re.escape(self._answer_end)
        return re.compile(rf"\s*({end})")

    @cached_property
    def _ends_in_special(self) -> re.Pattern[str]:
        return re.compile(rf"({self._any_special})\Z")

    @cached_property
    def _any_special(self) -> str:
        """A regular expression for any of the tokenizer's added tokens."""
        tokens = {str(token) for token in self._tokenizer.added_tokens_decoder.values() if str(token).strip()}
        longest_first = sorted(tokens, key=len, reverse=True)
        return "|".join(map(re.escape, longest_first)) or _MATCHES_NOTHING


def end_token_of(tokenizer: Any) -> str:
    if not tokenizer.eos_token:
        raise BadInput(
            "workload.args.tokenizer: nothing would teach the model to stop, as no special token ends an answer and "
            "the tokenizer has no eos_token. Give it one."
        )
    return str(tokenizer.eos_token)


def _trained_answers(turns: list[Turn], first_trained: int) -> list[int]:
    """Return the indices of the assistant's turns that count in the loss. Refuse a row that has none."""
    candidates = [index for index in range(first_trained, len(turns)) if turns[index].get("weight") != 0]
    answers = [index for index in candidates if turns[index]["role"] == "assistant"]
    if not answers:
        if any(turn["role"] == "assistant" for turn in turns[first_trained:]):
            raise BadRow("has the weight 0 on all its answers. Remove the row.")
        roles = list(dict.fromkeys(turns[index]["role"] for index in candidates))
        raise BadRow("has no turn with the role 'assistant' to learn from. Its roles are: {found}.", roles)
    for index in answers:
        if has_only_content(turns[index]) and not turns[index]["content"].strip():
            raise BadRow(
                "has an empty answer, from which the model would learn to say nothing. Fill it in, or remove it."
            )
    return answers


def _with_content(turns: list[Turn], index: int, content: str) -> list[Turn]:
    """Return a copy of the conversation in which one turn has other content."""
    changed = list(turns)
    changed[index] = turns[index] | {"content": content}
    return changed


def _refuse_result_within_call(
    render: Callable[..., str], turns: list[Turn], result_index: int, text: str, call_end: int
) -> None:
    """Refuse if the template prints a tool's result before `call_end`, within the turn that has called the tool."""
    if result_index >= len(turns) or turns[result_index]["role"] == "assistant":
        return
    marked = render(_with_content(turns, result_index, _MARK + turns[result_index]["content"]))
    if not marked.startswith(text[:call_end]):
        raise BadRow(
            "has a tool's result that the chat template prints within turn {found}, so the model would learn to "
            "make results up. Take the text out of that turn, and leave only its calls.",
            result_index,
        )


def prints_the_day(tokenizer: Any) -> bool:
    """Whether the chat template mentions `strftime_now`, through which `transformers` gives it the time."""
    return "strftime_now" in str(getattr(tokenizer, "chat_template", None))


def _fixed_date_macro(day: date) -> str:
    """Return a Jinja macro that replaces `strftime_now`, since a template can be given no function of ours."""
    filters = ""
    for flag in ("", "-"):
        for letter in "aAbBcdDeFHIjmMpSTuwxXyYzZ":
            code = f"%{flag}{letter}"
            filters += f"|replace({code!r}, {day.strftime(code)!r})"
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


def _render_with_fitting_arguments(render: Callable[..., str], turns: list[Turn]) -> tuple[list[Turn], str]:
    """Return the turns and their text, with the arguments of tool calls in the form that the template expects.

    They stay dicts, unless the template then fails or prints them in Python's syntax. In that case they become JSON.
    """
    all_arguments = [function["arguments"] for function in _called_functions(turns) if "arguments" in function]
    try:
        text = render(turns)
    except BadRow:
        if not all_arguments:
            raise
    else:
        if not any(arguments and repr(arguments) in text for arguments in all_arguments):
            return turns, text
    turns = copy.deepcopy(turns)
    for function in _called_functions(turns):
        function["arguments"] = json.dumps(function.get("arguments", {}), ensure_ascii=False)
    return turns, render(turns)


def _called_functions(turns: list[Turn]) -> Iterator[dict[str, Any]]:
    for turn in turns:
        for call in turn.get("tool_calls", ()):
            yield function_of(call)
