"""The libraries that only some jobs need, and that come with Stageward's extras."""

import importlib.util

from stageward.errors import BadInput


def require(module: str, need: str, extra: str = "huggingface") -> None:
    if not importlib.util.find_spec(module):
        raise BadInput(f"{need} needs {module}. Install Stageward with its '{extra}' extra.")
