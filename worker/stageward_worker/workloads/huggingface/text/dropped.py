"""Finds what a chat template drops of a row, by holding the row against what is rendered."""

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
    marks: dict[str, str] = {}

    def marked(value: Any, what: str) -> Any:
        mark = f"zq{len(marks)}qz"
        marks[mark] = what
        if isinstance(value, dict):
            return value | {mark: mark}
        return f"{value}{mark}"

    turns, variables = copy.deepcopy((turns, variables))
    for at, turn in enumerate(turns):
        for key in (key for key in PARTS if turn.get(key) and (at in answers or key not in _REASONING)):
            what = f"the {key} of a turn with the role '{turn['role']}'"
            if key != "tool_calls":
                turn[key] = marked(turn[key], what)
                continue
            for function in map(function_of, turn[key]):
                function["name"] = marked(function["name"], what)
                if function.get("arguments"):
                    function["arguments"] = marked(function["arguments"], "the arguments of a tool call")
    for tool in variables.get("tools") or ():
        if isinstance(tool, dict):
            function_of(tool)["name"] = marked(function_of(tool).get("name", ""), "its tools")
    text = render(turns, **variables)
    if dropped := [what for mark, what in marks.items() if mark not in text]:
        raise BadRow(f"would be trained on without {dropped[0]}, which the chat template does not print. {_CURE}")


def refuse_ignored_variables(
    render: Callable[..., str], turns: list[Turn], variables: dict[str, Any], text: str
) -> None:
    """A text among the `chat_template_kwargs`, such as an instruction, has to make a difference to what is rendered."""
    for name in [name for name, value in variables.items() if value and isinstance(value, str)]:
        try:
            is_ignored = all(render(turns, **variables | {name: other}) == text for other in ("", "zqz"))
        except BadRow:
            continue  # The template checks its value.
        if is_ignored:
            raise BadRow(f"would be trained on without {{found}}, which the chat template ignores. {_CURE}", name)


def refuse_shortened(answer: str, rendered: str) -> None:
    """A template may escape an answer or change its spaces, but all its other characters have to be there in order."""
    if answer in rendered:
        return
    characters = iter(rendered)
    if not all(character in characters for character in "".join(answer.split())):
        raise BadRow(
            "has the answer {found}, of which the chat template prints only a part, as some do that drop reasoning. "
            f"{_CURE}",
            answer,
        )
