"""Where the coordinator keeps its records, and the lease that makes it the leader.

`Store` is the interface, which `redis` and `sqlite` implement. The rest of the coordinator changes records in memory,
and leaves it to `write_behind` to store them.
This package does not know what records mean.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

Key = tuple[str, str]
"""A record's kind and its id."""


class StoreAway(ConnectionError):
    """The store cannot be reached or written just now."""


class StoreBehind(Exception):
    """The store has lost earlier writes, as after a wipe, a restore or a failover. It is raised once for each loss."""


class Deposed(Exception):
    """Another coordinator has taken the lease."""


class Store(Protocol):
    """Durable text by key, with a lease that only one coordinator holds. Calls block, and may raise `StoreAway`."""

    def acquire(self) -> int | None:
        """Take the lease if it is free. Returns an epoch that is greater than every earlier one."""

    def renew(self) -> None:
        """Raise `Deposed` if another has taken the lease since, but not merely because it ran out."""

    def release(self) -> None: ...

    def keys(self) -> list[Key]: ...

    def read(self, keys: Sequence[Key]) -> dict[Key, str]:
        """Return those of the records that exist."""

    def write(self, changes: Mapping[Key, str | None]) -> None:
        """Renew the lease, and make all the changes durable or none of them. None deletes. May raise `StoreBehind`."""
