"""Changes to a framework's classes and objects."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any


def around(owner: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """Have the decorated function called in place of a method. Its first argument is that method."""
    original = getattr(owner, name)

    def install(function: Callable[..., Any]) -> None:
        @wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        setattr(owner, name, method)

    return install


@contextmanager
def overridden(instance: object, **attributes: object) -> Iterator[None]:
    """Give one object other attributes or methods for a while. It is not asked, as some refuse any change."""
    own = vars(instance)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)
