"""Reads a thread's stack: which lines are the user's own, and what kind of work they are doing."""

import ast
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import NamedTuple

SAVING = "saving a checkpoint"

_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_MOST_FRAMES = 40

_COMPILERS = ("_dynamo/convert_frame", "_inductor/compile_fx", "_inductor/async_compile", "utils/cpp_extension")
_SAVERS = ("serialization", "distributed/checkpoint/")
_SAVES = re.compile(r"(^|_)(save|saving|upload|push_to_hub|(write|dump|store|do|make)_(checkpoint|ckpt))|^checkpoint$")
_EVALUATES = re.compile(r"(^|_)(eval|validat|predict|infer|generate|(val|valid|test)($|_(step|epoch|loop|model)))")
_NO_GRADIENTS = re.compile(r"\b(no_grad|inference_mode)\b|set_grad_enabled\(False")


class Frame(NamedTuple):
    """A place in some code. Unlike a frame of Python's own, it keeps no variables alive."""

    file: str
    function: str
    line: int
    instruction: tuple[CodeType, int] | None = None


Stack = tuple[Frame, ...]
"""From the innermost frame outwards, without those of the watcher itself."""


def stack_from(frame: FrameType | None) -> Stack:
    found = []
    while frame:
        code = frame.f_code
        found.append(Frame(code.co_filename, code.co_name, frame.f_lineno or 0, (code, frame.f_lasti)))
        frame = frame.f_back
    return without_ours(found)


def without_ours(frames: Iterable[Frame]) -> Stack:
    return tuple(frame for frame in frames if not frame.file.startswith(_OURS))


def in_torch(file: str) -> str:
    """Return the path of a file within the torch package, or nothing if it lies elsewhere."""
    package = getattr(sys.modules.get("torch"), "__file__", None)
    folder = package and package.removesuffix("__init__.py")
    return file.removeprefix(folder) if folder and file.startswith(folder) else file.partition("-packages/torch/")[2]


def is_users(frame: Frame) -> bool:
    file = frame.file
    is_generated = file.startswith("<") or "torchinductor_" in file
    return not (is_generated or file.startswith(_STANDARD) or _INSTALLED.search(file) or in_torch(file))


def users_line(stack: Stack) -> Frame | None:
    """An installed script has no line outside the libraries. Then any but torch's and Python's will do."""
    installed = (f for f in stack if _INSTALLED.search(f.file) and not in_torch(f.file))
    return next(filter(is_users, stack), None) or next(installed, None)


def expression_at(frame: Frame) -> str:
    """Return the source of what the frame is evaluating, such as `loss.item()`."""
    assert frame.instruction
    code, offset = frame.instruction
    first, last, begin, end = next(islice(code.co_positions(), max(0, offset) // 2, None), (None,) * 4)
    lines = [linecache.getline(frame.file, number).encode() for number in range(first or 1, (last or 0) + 1)]
    if lines:
        lines[-1] = lines[-1][:end]
        lines[0] = lines[0][begin:]
    return b"".join(lines).decode(errors="replace").strip()


def phase_of(stack: Stack, *, by_names: bool = True) -> str:
    """Return the value of a `Phase`. This goes by torch's own files, by `no_grad` blocks, and by functions' names."""
    if any(in_torch(frame.file).startswith(_COMPILERS) for frame in stack):
        return "compiling"
    if stack and (line := users_line(stack)) and _is_importing(stack[: stack.index(line)]):
        return "starting"
    names = _telling_names(stack) if by_names else []
    if any(in_torch(frame.file).startswith(_SAVERS) for frame in stack) or any(map(_SAVES.search, names)):
        return SAVING
    is_evaluating = any(map(_EVALUATES.search, names)) or any(map(_is_without_gradients, filter(is_users, stack)))
    return "evaluating" if is_evaluating else "training"


def _telling_names(stack: Stack) -> list[str]:
    names = (frame.function.lower() for frame in stack if not (in_torch(frame.file) or is_pythons(frame.file)))
    return [name for name in names if "train" not in name]


def is_pythons(file: str) -> bool:
    return file.startswith(_STANDARD) and not _INSTALLED.search(file)


def _is_importing(inner: Stack) -> bool:
    return any(frame.file.startswith("<frozen importlib") for frame in inner)


def _is_without_gradients(frame: Frame) -> bool:
    return any(first <= frame.line <= last for first, last in _blocks_without_gradients(frame.file))


@lru_cache(256)
def _blocks_without_gradients(file: str) -> list[tuple[int, int]]:
    try:
        nodes = list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except (SyntaxError, ValueError):
        return []
    return [
        (node.lineno, node.end_lineno or node.lineno)
        for node in nodes
        if isinstance(node, ast.With | ast.FunctionDef)
        for heading in (node.items if isinstance(node, ast.With) else node.decorator_list)
        if _NO_GRADIENTS.search(ast.unparse(heading))
    ]


def format_stack(stack: Stack) -> str:
    """Write it as a traceback. Of each run of libraries' frames, only the first and the last are kept."""
    own = [is_users(frame) for frame in stack]
    lines = []
    for index, frame in enumerate(stack):
        is_inner_end, is_outer_end = index == 0 or own[index - 1], index + 1 < len(stack) and own[index + 1]
        if own[index] or not any(own) or is_outer_end or (is_inner_end and any(own[index:])):
            source = linecache.getline(frame.file, frame.line).strip()
            lines.append(f'  File "{frame.file}", line {frame.line}, in {frame.function}')
            lines[-1] += f"\n    {source[:200]}" if source else ""
    return "\n".join(reversed(lines[:_MOST_FRAMES]))
