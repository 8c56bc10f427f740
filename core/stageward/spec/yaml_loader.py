"""Reads YAML as people mean it: `1e-4` is a number, a date stays text, and a repeated key is a mistake."""

import re
from typing import Any

import yaml

from stageward.errors import BadInput
from stageward.schema import unique_keys


class _Loader(yaml.SafeLoader):
    """PyYAML's safe loader, which here refuses a repeated key."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        unique_keys((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def load_yaml(data: bytes) -> object:
    try:
        return yaml.load(data, _Loader)
    except BadInput:
        raise
    except (yaml.YAMLError, RecursionError, ValueError, TypeError, LookupError) as error:  # Tags raise the last three.
        raise BadInput(f"not valid YAML: {error}".replace('in "<byte string>", ', "at ")) from None
