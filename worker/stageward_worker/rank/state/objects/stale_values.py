"""A stand-in for a value that only another stage keeps up to date.

It may be counted on, added to, stored and printed, as none of that reaches the model. What is worked out from it is a
stand-in too. It raises where it would decide a branch, become a plain number or meet a tensor.
"""

import operator
import sys
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from stageward.spec.checks import Check
from stageward_worker.private_torch import tree_leaves
from stageward_worker.rank.state.objects.contents import ABSENT
from stageward_worker.rank.state.objects.user_code import is_user_module, is_users_type_check
from stageward_worker.tensors.placeholders import users_line

_ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_OTHER_OPERATORS = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "getitem")
_CONVERSIONS = ("bool", "int", "float", "complex", "index", "len", "iter", "contains", "hash", "array")


class StaleValue:
    """`origin` names the state and the layer that sets it. `value` is what this stage has, or `ABSENT`."""

    def __init__(self, origin: str, value: Any) -> None:
        self._origin = origin
        self._value = value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for this."""
        if is_users_type_check(sys._getframe(1)):
            self._refuse()
        return type(self)

    def __getattr__(self, key: str) -> "StaleValue":
        if key.startswith("_"):  # Libraries ask any object for these.
            raise AttributeError(key)
        return self._derive(getattr, key)

    def __call__(self, *args: Any, **kwargs: Any) -> "StaleValue":
        if not isinstance(getattr(self._value, "__self__", None), list | dict | set | deque):
            self._refuse_tensors(args, kwargs)
        return self._derive(lambda function: function(*args, **kwargs))

    def __setitem__(self, key: Any, item: Any) -> None:
        self._derive(operator.setitem, key, item)

    def __round__(self, digits: int | None = None) -> "StaleValue":
        return self._derive(round, digits)

    def __format__(self, specification: str) -> str:
        text = own_value(self._derive(format, specification))
        return "?" if text is ABSENT or self._value is ABSENT else str(text)

    def __repr__(self) -> str:
        return format(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return StaleValue, (self._origin, None)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        leaves = tree_leaves((args, kwargs))
        next(leaf for leaf in leaves if isinstance(leaf, cls))._refuse()

    def _derive(self, function: Callable[..., Any], *operands: Any) -> "StaleValue":
        try:
            value = function(self._value, *map(own_value, operands))
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError):  # The true value may have done.
            value = ABSENT
        return StaleValue(self._origin, value)

    def _refuse_tensors(self, *operands: Any) -> None:
        if any(map(torch.is_tensor, tree_leaves(operands))):
            self._refuse()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _refusal(users_line(), self._origin)


def refuse_stand_ins(values: Any, reader: str) -> None:
    """Raise if there is one among some nested values, which the `reader` has worked out."""
    for leaf in tree_leaves(values):
        if isinstance(leaf, StaleValue):
            raise _refusal(reader, leaf._origin)


def refuse_rejected_stand_in(error: TypeError) -> None:
    """Raise if a library that takes only the real thing, as `json` does, has raised the error over a stand-in."""
    frames = list(traceback.walk_tb(error.__traceback__))
    of_user = [(frame, line) for frame, line in frames if is_user_module(frame.f_globals.get("__name__", ""))]
    if not of_user or of_user[-1] == frames[-1]:
        return
    caller, line = of_user[-1]
    raiser, _ = frames[-1]
    for value in raiser.f_locals.values():
        if type(value) is StaleValue:
            raise _refusal(f"{caller.f_code.co_filename}:{line}", value._origin) from error


def _refusal(reader: str, origin: str) -> Exception:
    return Check.SIDE_CHANNELS.refusal(
        f"workload: {reader} reads {origin}, but the two may be on different ranks. Pass it on with the layers' "
        "outputs, work it out from the step, or give a pipeline.layers_per_stage that keeps the two in one stage."
    )


def own_value(value: Any) -> Any:
    """Return what this stage has for a stand-in, and any other value as it is."""
    return value._value if isinstance(value, StaleValue) else value


def _operator(name: str, *, is_reflected: bool = False) -> Callable[..., StaleValue]:
    function = getattr(operator, f"__{name}__")

    def method(stale: StaleValue, *operands: Any) -> StaleValue:
        stale._refuse_tensors(operands)
        if is_reflected:
            return stale._derive(lambda value, other: function(other, value), *operands)
        return stale._derive(function, *operands)

    return method


def _in_place_operator(name: str) -> Callable[..., StaleValue]:
    """A running total may take in tensors."""
    function = getattr(operator, f"__i{name}__")
    return lambda stale, other: stale._derive(function, other)


for _name in _ARITHMETIC:
    setattr(StaleValue, f"__r{_name}__", _operator(_name, is_reflected=True))
    setattr(StaleValue, f"__i{_name}__", _in_place_operator(_name))
for _name in (*_ARITHMETIC, *_OTHER_OPERATORS):
    setattr(StaleValue, f"__{_name}__", _operator(_name))
for _name in _CONVERSIONS:
    setattr(StaleValue, f"__{_name}__", StaleValue._refuse)
