"""Where the coordinator keeps its records, and the lease that makes it the leader."""

from collections.abc import Mapping
from typing import Protocol

Key = tuple[str, str]
"""A record's kind and its id."""

LEASE_S = 5.0


class StoreAway(ConnectionError):
    """The store cannot be reached or written just now."""


class Deposed(Exception):
    """Another coordinator has taken the lease."""


class Store(Protocol):
    """Calls block, and may raise `StoreAway`."""

    def acquire(self) -> int | None:
        """Take the lease if it is free. Returns an epoch that is greater than every earlier one."""

    def release(self) -> None: ...

    def load(self) -> dict[Key, str]: ...

    def write(self, changes: Mapping[Key, str | None]) -> None:
        """All or nothing, and durably; None deletes. It renews the lease, even with no changes.

        Raises `Deposed` if another has taken the lease since, but not merely because it ran out.
        """
