"""Where the coordinator keeps its records, and the lease that makes it the leader.

`Store` is the interface, which `redis` and `sqlite` implement. The rest of the coordinator changes records in memory,
and leaves it to `write_behind` to store them. This package may import `deadlines`, and does not know what records mean.
"""

from collections.abc import Mapping
from typing import Protocol

Key = tuple[str, str]
"""A record's kind and its id."""


class StoreAway(ConnectionError):
    """The store cannot be reached or written just now."""


class Deposed(Exception):
    """Another coordinator has taken the lease."""


class Store(Protocol):
    """Durable text by key, with a lease that only one coordinator holds. Calls block, and may raise `StoreAway`."""

    def acquire(self) -> int | None:
        """Take the lease if it is free. Returns an epoch that is greater than every earlier one."""

    def release(self) -> None: ...

    def load(self) -> dict[Key, str]: ...

    def write(self, changes: Mapping[Key, str | None]) -> None:
        """Make all the changes durable, or none of them. None deletes. This renews the lease, even with no changes.

        Raises `Deposed` if another has taken the lease since, but not merely because it ran out.
        """
