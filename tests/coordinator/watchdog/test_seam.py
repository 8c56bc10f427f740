"""The watchdog never asks which kind of job it has. The import rules keep the kinds' classes from it."""

import ast
from pathlib import Path

from stageward_coordinator import watchdog

KINDS = {"script", "pipeline"}
ATTRIBUTES_OF_ONE_KIND = KINDS | {"workload", "SCRIPT", "PYTHON_WORKLOAD", "HUGGINGFACE_WORKLOAD"}


def tells_the_kind(node):
    match node:
        case ast.Constant(value):
            return value in KINDS
        case ast.Attribute(attr=name):
            return name in ATTRIBUTES_OF_ONE_KIND or ast.unparse(node).endswith("record.kind")
        case ast.Name(name):
            return name in ("isinstance", "hasattr")
    return False


def test_it_reads_nothing_that_would_tell():
    telling = []
    for path in Path(watchdog.__file__).parent.rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        telling += [f"{path.name}:{node.lineno} {ast.unparse(node)}" for node in nodes if tells_the_kind(node)]
    assert telling == []
