"""The private parts of a `DataLoader`'s iterator. Torch has no public way to tell which worker owes the next batch."""

import sys
from typing import Any


def iterator_base() -> type | None:
    """Return the class from which torch's and torchdata's iterators derive, once the script has imported it."""
    return getattr(sys.modules.get("torch.utils.data.dataloader"), "_BaseDataLoaderIter", None)


def workers_of(iterator: Any) -> list[Any]:
    """Return its worker processes by their numbers. It has none if it loads in the script's own process."""
    return list(getattr(iterator, "_workers", ()))


def workers_that_owe_batches(iterator: Any) -> list[int]:
    """Return the worker's number for each batch that has been asked for and has not come, the oldest first."""
    tasks = dict(getattr(iterator, "_task_info", {}))
    return [task[0] for _, task in sorted(tasks.items()) if len(task) == 1]
