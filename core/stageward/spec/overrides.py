"""Applies `--set KEY=VALUE` to a job's document, before it is checked."""

import os
from collections.abc import Iterable, Sequence

from stageward.errors import BadInput
from stageward.spec.job import load_yaml

_MOST_KEYS = 32


def with_overrides(document: object, overrides: Iterable[str]) -> object:
    """Return the document as if each value had been written in the file. The keys of a path have dots between them."""
    problems = []
    for override in overrides:
        path, equals, text = override.partition("=")
        if not (equals and all(keys := path.strip().split("."))):
            problems.append(f"--set: write KEY=VALUE, such as timeouts.compute_s=10, not {override!r:.60}.")
            continue
        if len(keys) > _MOST_KEYS:
            problems.append(f"--set: a key may have at most {_MOST_KEYS} parts.")
            continue
        try:
            # A variable's value is text, even if YAML would read it as a number or a truth value.
            is_variable = len(keys) == 2 and keys[0].lower() == "env"
            document = _with_value(document, keys, text if is_variable else load_yaml(os.fsencode(text)))
        except BadInput as error:
            problems.append(f"--set {path}: {error}")
    if problems:
        raise BadInput("\n".join(problems))
    return document


def _with_value(section: object, keys: Sequence[str], value: object) -> object:
    if not keys:
        return value
    if not isinstance(section, dict | None):
        raise BadInput(f"'{keys[0]}' cannot be set within {section!r:.60}, which has no keys.")
    section = section or {}
    in_any_case = (key for key in section if str(key).lower() == keys[0].lower())
    key = keys[0] if keys[0] in section else next(in_any_case, keys[0])
    return section | {key: _with_value(section.get(key), keys[1:], value)}
