"""What keeps the source easy to find one's way in. The import rules are in `pyproject.toml`."""

import ast
import importlib.util
from collections import Counter

import pytest

from stageward_worker import entry_points
from tests.support.harness import ROOT

SOURCE = {
    path.relative_to(ROOT): ast.parse(path.read_text())
    for root in ("core", "proto", "coordinator", "worker", "cli")
    for path in (ROOT / root).rglob("*.py")
    if "_pb2" not in path.name
}


def definitions(*kinds):
    return [(path, node) for path, tree in SOURCE.items() for node in ast.walk(tree) if isinstance(node, kinds)]


def test_every_module_and_class_says_what_it_is_for():
    silent = [(path, node) for path, node in definitions(ast.Module, ast.ClassDef) if not ast.get_docstring(node)]
    assert [f"{path} {getattr(node, 'name', '')}" for path, node in silent] == []


def test_no_two_classes_that_other_modules_can_use_share_a_name():
    names = Counter(node.name for _, node in definitions(ast.ClassDef) if not node.name.startswith("_"))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize(
    "name", ["FORK_SERVER", "SCRIPT_SERVER", "GPU_CHECKS", "DRILL_WORKLOAD", "DRILL_SCRIPT", "HUGGINGFACE_WORKLOAD"]
)
def test_each_module_that_is_named_in_a_string_exists(name):
    assert importlib.util.find_spec(getattr(entry_points, name))


def test_each_function_that_marks_a_thread_in_a_stack_exists():
    in_ranks = {node.name for path, node in definitions(ast.FunctionDef) if "rank" in path.parts}
    assert entry_points.THREAD_ROLES.keys() <= in_ranks
