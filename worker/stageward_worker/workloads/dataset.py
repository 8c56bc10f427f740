"""Makes micro-batches of a workload's `dataset()`, in worker processes that read one step ahead."""

import multiprocessing
import numbers
import pickle
from collections.abc import Callable, Mapping
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from stageward.errors import BadInput
from stageward.spec.job import Job
from stageward_worker.private_torch import tree_map_only
from stageward_worker.tensors.seeds import Seeds
from stageward_worker.workloads.sampler import Sampler

_MOST_WORKERS = 256


class _Request(NamedTuple):
    """All that a micro-batch depends on."""

    member: str
    examples: tuple[tuple[int, int], ...]
    """Each one's place in the line of all epochs, and its number in the dataset."""


class _Reader(NamedTuple):
    """Reads micro-batches. An example's random numbers go by its place, so augmentation is the same on any layout."""

    datasets: Mapping[str, Any]
    collate: Callable[[list[Any]], Any]
    seeds: Seeds

    def read(self, request: _Request) -> Any:
        examples = []
        for place, number in request.examples:
            self.seeds.all_for(request.member, place)
            examples.append(self.datasets[request.member][number])
        return self.collate(examples)


class DatasetFeed:
    """Gives the micro-batches of a workload that has `dataset()` in place of `microbatch`."""

    def __init__(self, source: Any, job: Job) -> None:
        self._size = _count(source, "batch_size", None, range(1, 1 << 31))
        self._workers = _count(source, "num_workers", 2, range(_MOST_WORKERS + 1))
        members = ["dataset", *["eval_dataset"] * bool(job.eval and hasattr(source, "eval_dataset"))]
        datasets = {member: _checked(member, getattr(source, member)()) for member in members}
        collate = getattr(source, "collate", None) or getattr(source, "collate_fn", None) or default_collate
        self._reader = _Reader(datasets, collate, Seeds(job.seed, torch.device("cpu")))
        self.sampler = Sampler(job, len(datasets["dataset"]), self._size, shuffle=getattr(source, "shuffle", True))
        self._held_out = range(len(datasets.get("eval_dataset", ())))
        self.eval_microbatches = -(-len(self._held_out) // self._size) or None
        self._reads: dict[_Request, tuple[int, Future[bytes]]] = {}
        """What has been asked of the workers, each with its step."""
        # Forked now, the workers share neither the model's memory nor the connections to other ranks.
        self._pool = self._start_workers() if self._workers else None

    def microbatch(self, step: int, index: int) -> Any:
        self._reads = {request: read for request, read in self._reads.items() if read[0] >= step}
        wanted, later = (_Request("dataset", self.sampler.draw(each, index)) for each in (step, step + 1))
        return self._fetch({wanted: step} | ({later: step + 1} if later != wanted else {}))

    def eval_microbatch(self, index: int) -> Any:
        starts = index * self._size, (index + 1) * self._size
        batches = (self._held_out[start : start + self._size] or range(1) for start in starts)
        return self._fetch({_Request("eval_dataset", tuple(zip(each, each, strict=True))): 0 for each in batches})

    def _fetch(self, steps: Mapping[_Request, int]) -> Any:
        """Return the first of these micro-batches, and have the others read meanwhile."""
        wanted = next(iter(steps))
        if not self._workers:
            return _copied(self._reader.read(wanted))
        self._pool = self._pool or self._start_workers()
        try:
            for request, step in steps.items():
                if request not in self._reads:
                    self._reads[request] = step, self._pool.submit(_read_in_worker, request)
            return pickle.loads(self._reads[wanted][1].result())
        except BrokenExecutor:
            self._pool, self._reads = None, {}
            raise ChildProcessError("A process that reads dataset() has died, perhaps for lack of memory.") from None
        except Exception:
            self._reads = {}  # The next attempt may have better luck.
            raise

    def _start_workers(self) -> ProcessPoolExecutor:
        pool = ProcessPoolExecutor(self._workers, multiprocessing.get_context("fork"), _become_worker, (self._reader,))
        pool.submit(int).result()  # The first call forks them all.
        return pool


_readers: list[_Reader] = []
"""In a worker, this holds its reader, which it has inherited and so need not be picklable."""


def _become_worker(reader: _Reader) -> None:
    torch.set_num_threads(1)
    _readers.append(reader)


def _read_in_worker(request: _Request) -> bytes:
    """Return bytes, as the pool would pass tensors through `/dev/shm`, of which a container has little."""
    return pickle.dumps(_copied(_readers[-1].read(request)), pickle.HIGHEST_PROTOCOL)


def _copied(batch: Any) -> Any:
    """A view would take the whole dataset along, and let a layer change it in place."""
    return tree_map_only(torch.Tensor, torch.clone, batch)


def _count(source: Any, member: str, default: int | None, allowed: range) -> int:
    value = getattr(source, member, default)
    if not isinstance(value, numbers.Integral) or int(value) not in allowed:
        raise BadInput(
            f"workload: with dataset(), its {member} should be a whole number from {allowed.start} to "
            f"{allowed[-1]:,}, not {value!r:.60}. Set it as an attribute of the class."
        )
    return int(value)


def _checked(member: str, dataset: Any) -> Any:
    has_index = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not has_index or isinstance(dataset, IterableDataset | DataLoader):
        raise BadInput(
            f"workload: {member}() should return a map-style dataset, which has a length and gives an example for "
            f"each index, not {type(dataset).__name__}."
        )
    if not len(dataset):
        raise BadInput(f"workload: {member}() has no examples. Give it some.")
    return dataset
