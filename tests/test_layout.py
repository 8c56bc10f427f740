"""What keeps the source easy to find one's way in. The import rules are in `pyproject.toml`."""

import ast
import importlib.util
import re
import sys
from collections import Counter

import pytest

from stageward_worker.interprocess import entry_points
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


@pytest.mark.parametrize("name", ["FORK_SERVER", "SCRIPT_SERVER", "GPU_CHECKS", "HUGGINGFACE_WORKLOAD"])
def test_each_module_that_is_named_in_a_string_exists(name):
    assert importlib.util.find_spec(getattr(entry_points, name))


def test_each_function_that_marks_a_thread_in_a_stack_exists():
    in_ranks = {node.name for path, node in definitions(ast.FunctionDef) if "rank" in path.parts}
    assert entry_points.THREAD_ROLES.keys() <= in_ranks


def private_names(tree):
    """Yield the names with one leading underscore that a module imports from torch, or reads of other objects."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
            names = [node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom) and ast.unparse(node).split()[1].split(".")[0] == "torch":
            names = re.findall(r"\w+", ast.unparse(node))
        else:
            names = []
        yield from (name for name in names if re.match("_[A-Za-z]", name))


def test_a_pipelines_ranks_reach_torchs_private_parts_through_one_module():
    of_python = {"_asdict", "_current_frames", "_exit", "_fields", "_getframe", "_replace"}
    of_hugging_face = {
        *("_can_record_outputs", "_fingerprint", "_init_weights"),
        *("_keep_in_fp32_modules_strict", "_keys_to_ignore_on_load_unexpected"),
    }
    found = []
    for path, tree in SOURCE.items():
        if path.parts[0] == "worker" and not {"script", "private_torch.py"} & set(path.parts):
            own = set(re.findall(r"self\.(_\w+)", ast.unparse(tree)))
            found += [f"{path} {name}" for name in set(private_names(tree)) - of_python - of_hugging_face - own]
    assert found == []


def patches(tree):
    """Yield the code by which a module changes another one, or something that it has reached through one."""
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import)]
    modules = {"torch", *(alias.name.partition(".")[0] for node in imports for alias in node.names)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id in ("setattr", "delattr"):
            yield node.id
        elif isinstance(node, ast.Attribute):
            code = ast.unparse(node)
            is_written = not isinstance(node.ctx, ast.Load)
            if code == "sys.meta_path" or (is_written and re.match(r"\w*", code)[0] in modules):
                yield code


def private_names_in_strings(tree):
    """Yield the private names and C++ symbols that a module could look up by their text."""
    yield from re.findall(r"'(_[a-zZ]\w+)'", ast.unparse(tree))


def test_a_scripts_process_is_patched_and_reaches_private_parts_through_one_module():
    documented = {"_current_frames", "_exit", "_getframe", "_replace"}
    set_by_python_for_any_script = {"sys.argv", "sys.orig_argv"}
    found = []
    for path, tree in SOURCE.items():
        is_exempt = path.name == "private_torch.py" or path.parent.name == "frameworks"
        if path.is_relative_to("worker/stageward_worker/script") and not is_exempt:
            uses = {*private_names(tree), *private_names_in_strings(tree), *patches(tree)}
            found += [f"{path} {use}" for use in uses - documented - set_by_python_for_any_script]
    assert found == []


def test_the_watcher_imports_only_the_standard_library_and_its_own_modules():
    own = ("stageward_worker.script.watcher", "stageward_worker.script.keeping.start", "stageward_worker.interprocess")
    imported = set()
    for path, node in definitions(ast.Import, ast.ImportFrom):
        if path.is_relative_to("worker/stageward_worker/script/watcher"):
            imported |= {node.module} if isinstance(node, ast.ImportFrom) else {alias.name for alias in node.names}
    packages = {name.partition(".")[0] for name in imported if not name.startswith(own)}
    assert packages <= sys.stdlib_module_names
