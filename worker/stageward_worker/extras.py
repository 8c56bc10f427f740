"""Checks for the libraries that only some jobs need, and that come with Stageward's extras."""

import importlib.util

from stageward.errors import BadInput


def require(module: str, need: str, extra: str = "huggingface") -> None:
    """Raise `BadInput` if the module is not installed. `need` names the setting or the feature that needs it."""
    if not importlib.util.find_spec(module):
        raise BadInput(f"{need} needs {module}. Install Stageward with its '{extra}' extra.")
