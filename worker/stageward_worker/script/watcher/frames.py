"""Reads a thread's stack: which lines are the user's own, and what kind of work they are doing."""

import ast
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterable
from functools import lru_cache
from itertools import dropwhile, islice
from types import CodeType, FrameType
from typing import NamedTuple

# These are values of `Phase`, which the watcher may not import.
TRAINING = "training"
SAVING = "saving a checkpoint"

_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_OURS = tuple(os.path.join(_PACKAGE, folder, "") for folder in ("script", "interprocess"))
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_MOST_FRAMES = 40
_MOST_SOURCE_CHARACTERS = 200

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
    frames = []
    while frame:
        code = frame.f_code
        frames.append(Frame(code.co_filename, code.co_name, frame.f_lineno or 0, (code, frame.f_lasti)))
        frame = frame.f_back
    return without_ours(frames)


def without_ours(frames: Iterable[Frame]) -> Stack:
    """Leave out our own frames, and those of a call that our code is making into the standard library.

    So a rank for which we poll, as at a warm restart, is seen to stand still where the script has called us.
    """
    stack = tuple(frames)
    outside_python = tuple(dropwhile(lambda frame: is_pythons(frame.file), stack))
    if outside_python and outside_python[0].file.startswith(_OURS):
        stack = outside_python
    return tuple(frame for frame in stack if not frame.file.startswith(_OURS))


def in_torch(file: str) -> str:
    """Return the path of a file within the torch package, or nothing if it lies elsewhere."""
    init_file = getattr(sys.modules.get("torch"), "__file__", None) or ""
    folder = init_file.removesuffix("__init__.py")
    if folder and file.startswith(folder):
        return file.removeprefix(folder)
    return file.partition("-packages/torch/")[2]  # The agent reads stacks too, and has no torch.


def is_users(frame: Frame) -> bool:
    file = frame.file
    is_generated = file.startswith("<") or "torchinductor_" in file
    return not (is_generated or file.startswith(_STANDARD) or _INSTALLED.search(file) or in_torch(file))


def users_line(stack: Stack) -> Frame | None:
    """Return the innermost line of the user's own code."""
    for frame in stack:
        if is_users(frame):
            return frame
    # An installed script has no line outside the libraries. Then any but torch's and Python's will do.
    for frame in stack:
        if _INSTALLED.search(frame.file) and not in_torch(frame.file):
            return frame
    return None


def expression_at(frame: Frame) -> str:
    """Return the source of what the frame is evaluating, such as `loss.item()`."""
    assert frame.instruction
    code, offset = frame.instruction
    index = max(0, offset) // 2  # Each instruction has two bytes.
    position = next(islice(code.co_positions(), index, None), None)
    if position is None:
        return ""
    first_line, last_line, first_column, end_column = position
    if not last_line:
        return ""
    numbers = range(first_line or 1, last_line + 1)
    lines = [linecache.getline(frame.file, number).encode() for number in numbers]  # Columns count bytes.
    if lines:
        lines[-1] = lines[-1][:end_column]
        lines[0] = lines[0][first_column:]
    return b"".join(lines).decode(errors="replace").strip()


def phase_of(stack: Stack, *, by_names: bool = True) -> str:
    """Return the value of a `Phase`. This goes by torch's own files, by `no_grad` blocks, and by functions' names."""
    if any(in_torch(frame.file).startswith(_COMPILERS) for frame in stack):
        return "compiling"
    line = users_line(stack)
    if line and _is_importing(stack[: stack.index(line)]):
        return "starting"
    names = _telling_names(stack) if by_names else []
    if any(in_torch(frame.file).startswith(_SAVERS) for frame in stack) or any(map(_SAVES.search, names)):
        return SAVING
    if any(map(_EVALUATES.search, names)) or any(_is_without_gradients(frame) for frame in stack if is_users(frame)):
        return "evaluating"
    return TRAINING


def _telling_names(stack: Stack) -> list[str]:
    """Return the functions' names that may tell the phase. One such as `train_and_evaluate` does not."""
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
    """Return the first and last line of each `with` block and each function that turns gradients off."""
    try:
        nodes = list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except (SyntaxError, ValueError, RecursionError, SystemError):  # Python 3.11 raises the last if two threads parse.
        return []
    blocks = []
    for node in nodes:
        if isinstance(node, ast.With | ast.FunctionDef):
            headings = node.items if isinstance(node, ast.With) else node.decorator_list
            if any(_NO_GRADIENTS.search(ast.unparse(heading)) for heading in headings):
                blocks.append((node.lineno, node.end_lineno or node.lineno))
    return blocks


def describe_frames(stack: Stack) -> list[dict[str, object]]:
    """Return a stack as the fields of `StackFrame`s. Of each run of libraries' frames, only the ends are kept."""
    is_own = [is_users(frame) for frame in stack]
    kept = []
    for index, frame in enumerate(stack):
        is_called_by_user = index + 1 < len(stack) and is_own[index + 1]
        is_innermost_of_run = index == 0 or is_own[index - 1]
        is_below_user = any(is_own[index:])
        if is_own[index] or is_called_by_user or (is_innermost_of_run and is_below_user) or not any(is_own):
            kept.append(frame)
    return [_describe_frame(frame) for frame in reversed(kept[:_MOST_FRAMES])]


def _describe_frame(frame: Frame) -> dict[str, object]:
    return {
        "file": frame.file,
        "line": frame.line,
        "function": frame.function,
        "source": linecache.getline(frame.file, frame.line).strip()[:_MOST_SOURCE_CHARACTERS],
        "is_users": is_users(frame),
    }


def describe_threads(main: Stack, *others: Stack) -> list[dict[str, object]]:
    """Return a script's threads as the fields of `ThreadStack`s."""
    threads: list[dict[str, object]] = [{"name": "Main thread", "frames": describe_frames(main), "is_stalled": True}]
    threads += [{"name": "Another thread", "frames": describe_frames(stack)} for stack in others]
    return threads if main or others else []
