"""Applies `--set KEY=VALUE` to a job's document, before it is checked."""

import os
from collections.abc import Iterable, Sequence

from stageward.errors import BadInput
from stageward.spec.yaml_loader import load_yaml

_MOST_KEYS = 32


def with_overrides(document: object, overrides: Iterable[str]) -> object:
    """Return the document as if each value had been written in the file. The keys of a path have dots between them."""
    problems = []
    for override in overrides:
        path, equals, text = override.partition("=")
        keys = path.strip().split(".")
        if not equals or not all(keys):
            problems.append(f"--set: write KEY=VALUE, such as timeouts.compute_s=10, not {override!r:.60}.")
            continue
        if len(keys) > _MOST_KEYS:
            problems.append(f"--set: a key may have at most {_MOST_KEYS} parts.")
            continue
        try:
            # A variable's value is text, even if YAML would read it as a number or a truth value.
            is_variable = len(keys) == 2 and keys[0].lower() == "env"
            value = text if is_variable else load_yaml(os.fsencode(text))
            document = _with_value(document, keys, value)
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
    key = _as_written(keys[0], section)
    return section | {key: _with_value(section.get(key), keys[1:], value)}


def _as_written(key: str, section: dict[object, object]) -> object:
    """Return the section's own spelling of `key`, which may be in another letter case. A new key stays as it is."""
    if key in section:
        return key
    for written in section:
        if str(written).lower() == key.lower():
            return written
    return key
