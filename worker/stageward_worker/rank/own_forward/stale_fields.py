"""Refuses a late use of a field that the forward sets, such as `config.x`, on a stage that has not set it yet.

A dict or a namespace cannot be watched as a module can. So each forward begins with a stand-in in the field, which
raises if it is used. The rehearsal picks the fields for which that makes no difference.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, Self

from stageward.spec.checks import Check
from stageward_worker.private_torch import tree_leaves
from stageward_worker.rank.own_forward.outer_state import CURE, OuterState
from stageward_worker.rank.state.objects import Location
from stageward_worker.tensors.placeholders import users_line

_BINARY = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_UNARY = ("bool", "int", "float", "index", "neg", "abs", "invert", "round", "len", "iter", "format", "str")
_OTHERS = ("eq", "ne", "lt", "le", "gt", "ge", "getitem", "setitem", "contains", "call")


class StandIn:
    """Stands for a value that a plain loop would have from an earlier forward, or from another stage's block."""

    def __init__(self, name: str) -> None:
        self._name = name

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Check.STATE.refusal(
            f"workload: {users_line()} has begun to read {self._name}, but the forward sets that on another stage or "
            f"in an earlier micro-batch, so this stage lacks the value that a plain loop would have. {CURE}"
        )

    def __getattr__(self, key: str) -> NoReturn:
        if key.startswith("_"):  # Libraries ask any object for these.
            raise AttributeError(key)
        self.refuse()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        leaves = tree_leaves((args, kwargs))
        next(leaf for leaf in leaves if isinstance(leaf, cls)).refuse()


for _operator in (*_BINARY, *(f"r{name}" for name in _BINARY), *_UNARY, *_OTHERS):
    setattr(StandIn, f"__{_operator}__", StandIn.refuse)


@contextmanager
def with_stand_ins(fields: Iterable[Location], outer_state: OuterState) -> Iterator[None]:
    """Enter this while the outer state is being undone, which takes them out again."""
    for location in fields:
        change = outer_state.field_at(location)
        if change:
            change.with_value(StandIn(str(change))).redo()
    yield
