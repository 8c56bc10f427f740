"""Refuses a row of which the chat template drops a part, by comparing the row with the rendered text."""

import copy
from collections.abc import Callable, Collection
from typing import Any

from stageward_worker.workloads.huggingface.text.rows import BadRow
from stageward_worker.workloads.huggingface.text.turns import PARTS, Turn, function_of

_REASONING = "reasoning_content", "reasoning", "thinking"
_CURE = "Name a 'chat_template' that prints it, or take it out of the data."


def refuse_dropped_parts(
    render: Callable[..., str], turns: list[Turn], answers: Collection[int], variables: dict[str, Any]
) -> None:
    """Add a mark to each part of each turn and to each tool, and see that all marks come out.

    Only the reasoning of a turn that is not learned may be dropped, as it is when the model is used.
    """
    marks = _Marks()
    turns, variables = copy.deepcopy((turns, variables))
    for index, turn in enumerate(turns):
        _mark_turn(turn, marks, is_trained=index in answers)
    for tool in variables.get("tools") or ():
        if isinstance(tool, dict):
            function = function_of(tool)
            function["name"] = marks.add_to(function.get("name", ""), "its tools")
    text = render(turns, **variables)
    for mark, description in marks.descriptions.items():
        if mark not in text:
            raise BadRow(f"would be trained on without {description}, which the chat template does not print. {_CURE}")


class _Marks:
    """Gives out marks that no text holds by chance, and remembers what each one was added to."""

    def __init__(self) -> None:
        self.descriptions: dict[str, str] = {}

    def add_to(self, value: Any, description: str) -> Any:
        mark = f"zq{len(self.descriptions)}qz"
        self.descriptions[mark] = description
        if isinstance(value, dict):
            return value | {mark: mark}
        return f"{value}{mark}"


def _mark_turn(turn: Turn, marks: _Marks, *, is_trained: bool) -> None:
    for key in PARTS:
        may_be_dropped = key in _REASONING and not is_trained
        if may_be_dropped or not turn.get(key):
            continue
        description = f"the {key} of a turn with the role '{turn['role']}'"
        if key != "tool_calls":
            turn[key] = marks.add_to(turn[key], description)
            continue
        for call in turn[key]:
            function = function_of(call)
            function["name"] = marks.add_to(function["name"], description)
            if function.get("arguments"):
                function["arguments"] = marks.add_to(function["arguments"], "the arguments of a tool call")


def refuse_ignored_variables(
    render: Callable[..., str], turns: list[Turn], variables: dict[str, Any], text: str
) -> None:
    """Refuse a text among the `chat_template_kwargs`, such as an instruction, that makes no difference to `text`."""
    for name, value in variables.items():
        if not (value and isinstance(value, str)):
            continue
        try:
            is_ignored = all(render(turns, **variables | {name: other}) == text for other in ("", "zqz"))
        except BadRow:
            continue  # The template checks its value.
        if is_ignored:
            raise BadRow(f"would be trained on without {{found}}, which the chat template ignores. {_CURE}", name)


def refuse_shortened(answer: str, rendered: str) -> None:
    """Refuse unless the answer's characters are all rendered in order. A template may escape some, or change spaces."""
    if answer in rendered:
        return
    remaining = iter(rendered)  # Each `in` consumes this up to the character that it finds.
    if not all(character in remaining for character in "".join(answer.split())):
        raise BadRow(
            "has the answer {found}, of which the chat template prints only a part, as some do that drop reasoning. "
            f"{_CURE}",
            answer,
        )
