"""Brings the turns of a conversation, however they are written, into the form that chat templates take."""

import json
import re
from itertools import chain
from typing import Any

from stageward_worker.workloads.huggingface.text.rows import BadRow

Turn = dict[str, Any]

PARTS = "content", "tool_calls", "refusal", "reasoning_content", "reasoning", "thinking"
"""The keys of a turn that hold what is said in it."""
_OTHER_KEYS = "role", "weight", "name", "tool_call_id"
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_MASK = re.compile(r"(.*_)?(train|training|trainable|loss|mask|masked)(_.*)?")
_ADDRESS_KEYS = "channel", "recipient"
_ROLES = {
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot"),
    "user": ("user", "human"),
    "system": ("system",),
    "developer": ("developer",),
    "tool": ("tool", "observation", "function"),
    "ipython": ("ipython",),
}
_ROLE_BY_NAME = {name: role for role, names in _ROLES.items() for name in names}
_WRITTEN_TURNS = re.compile(
    rf"""\s*\[\s*{{.*?["'](role|from)["']\s*:\s*["']({"|".join(_ROLE_BY_NAME)})["']""", re.DOTALL
)


def holds_turns(value: Any) -> bool:
    """Whether it is a list, or the text of a list of turns, as a table's cell has it."""
    return isinstance(value, list) or (isinstance(value, str) and bool(_WRITTEN_TURNS.match(value)))


def read_turn(written: Any) -> Turn:
    """Return a turn with one of the usual roles, and with its content as one text. Refuse one that is unclear."""
    turn = _with_tool_calls(_with_usual_keys(written))
    default_content = "" if "tool_calls" in turn else None
    content = _joined(turn.get("content", default_content))
    if not (isinstance(turn.get("role"), str) and isinstance(content, str)):
        raise BadRow("has the turn {found}. Each needs a 'role' and a 'content' that is text.", written)
    role = _ROLE_BY_NAME.get(turn["role"].strip().lower())
    if role is None:
        fault = f"has the role {{found}}, which may or may not be the model's. The roles are: {', '.join(_ROLES)}."
        raise BadRow(fault, turn["role"])
    _refuse_unclear_training(turn)
    if "tool_calls" in turn:
        turn["tool_calls"] = [_read_call(call) for call in as_list(turn["tool_calls"])]
    return turn | {"role": role, "content": content}


def has_only_content(turn: Turn) -> bool:
    """Whether a turn is plain text, with no reasoning, refusal or call of a tool."""
    return turn.keys() & PARTS == {"content"}


def unused_keys(turns: list[Turn]) -> list[str]:
    """Return the keys of these turns that have no known meaning, each once."""
    keys = dict.fromkeys(chain.from_iterable(turns))
    return [key for key in keys if key not in (*PARTS, *_OTHER_KEYS)]


def as_list(value: Any) -> list[Any]:
    items = from_json(value)
    if not isinstance(items, list):
        raise BadRow("has {found} where a list should be. In a table, write the list as JSON.", value)
    return items


def from_json(value: Any) -> Any:
    """Parse a text as JSON, as a table's cell holds a list or an object. Return None if it is not JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """Return the object with a tool's `name`, which OpenAI's form has within another."""
    function = call.get("function")
    return function if isinstance(function, dict) else call


def _with_usual_keys(written: Any) -> Turn:
    """Return the keys that have a value, in lower case and with ShareGPT's names translated."""
    if not isinstance(written, dict):
        return {}
    turn = {}
    for key, value in written.items():
        if value not in (None, []):
            name = key.lower()
            turn[_SHAREGPT_KEYS.get(name, name)] = value
    return turn


def _refuse_unclear_training(turn: Turn) -> None:
    """Refuse a turn whose keys ask for a weight, a mask or an addressee that training would not honour."""
    if turn.get("weight", 1) not in (0, 1):
        raise BadRow("has a turn with the weight {found}. A turn counts or it does not: give 1 or 0.", turn["weight"])
    for key in turn:
        if _MASK.fullmatch(key):
            raise BadRow("has a turn with the key {found}. To leave an answer out, give it '\"weight\": 0'.", key)
    for key in _ADDRESS_KEYS:
        if turn.get(key, "final") not in ("final", "all"):
            fault = "has a turn that goes to {found}, and not to the user. Write it as 'thinking', or as 'tool_calls'."
            raise BadRow(fault, turn[key])


def _with_tool_calls(turn: Turn) -> Turn:
    """Turn the older forms of a call into `tool_calls`, and a tool's result that is an object into JSON.

    ShareGPT gives a call the role `function_call`, and OpenAI used to give it that key.
    """
    if turn.get("role") == "function_call":
        turn["role"] = "assistant"
        turn["function_call"] = turn.pop("content", "")
    if "function_call" in turn:
        written = turn.pop("function_call")
        functions = from_json(written) or written
        if not isinstance(functions, list):
            functions = [functions]
        calls = [{"type": "function", "function": function} for function in functions]
        turn["tool_calls"] = as_list(turn.get("tool_calls", [])) + calls
    if turn.get("role") in _ROLES["tool"] and isinstance(turn.get("content"), dict):
        turn["content"] = json.dumps(turn["content"], ensure_ascii=False)
    return turn


def _read_call(call: Any) -> dict[str, Any]:
    if not (isinstance(call, dict) and isinstance(function_of(call).get("name"), str)):
        raise BadRow("has the tool call {found}. Each needs a 'name' and 'arguments'.", call)
    function = function_of(call)
    if "arguments" in function:
        written = function["arguments"]
        function["arguments"] = from_json(written or {})
        if not isinstance(function["arguments"], dict):
            raise BadRow("has a tool call with the arguments {found}. They should be an object in JSON.", written)
    return call


def _joined(content: Any) -> Any:
    """Return content that comes as a list of parts as one text, and any other as it is."""
    if not (isinstance(content, list) and all(isinstance(part, dict) for part in content)):
        return content
    for part in content:
        if not isinstance(part.get("text"), str):
            raise BadRow(
                "has a part of the type {found}. Stageward trains on text alone, and on no image.", part.get("type")
            )
    return "".join(part["text"] for part in content)
