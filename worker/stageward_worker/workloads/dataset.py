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
from stageward_worker.workloads.sampler import Sampler, ceil_div

_MOST_WORKERS = 256


class _Request(NamedTuple):
    """Says which examples of which dataset make a micro-batch."""

    member: str
    """Either `dataset` or `eval_dataset`."""
    examples: tuple[tuple[int, int], ...]
    """Each example's place in the sequence of all epochs, and its number in the dataset."""


class _Read(NamedTuple):
    """A micro-batch that the workers have been asked for, and the step that needs it. That is 0 for an evaluation."""

    step: int
    pickled: Future[bytes]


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
        self._batch_size = _read_count(source, "batch_size", None, range(1, 1 << 31))
        self._workers = _read_count(source, "num_workers", 2, range(_MOST_WORKERS + 1))
        datasets = {"dataset": _read_dataset(source, "dataset")}
        if job.eval and hasattr(source, "eval_dataset"):
            datasets["eval_dataset"] = _read_dataset(source, "eval_dataset")
        collate = getattr(source, "collate", None) or getattr(source, "collate_fn", None) or default_collate
        self.collates_by_default = collate is default_collate
        """If so, an example's tuples come out as lists."""
        self._reader = _Reader(datasets, collate, Seeds(job.seed, torch.device("cpu")))
        shuffle = getattr(source, "shuffle", True)
        self.sampler = Sampler(job, len(datasets["dataset"]), self._batch_size, shuffle=shuffle)
        self._held_out = range(len(datasets.get("eval_dataset", ())))
        self.eval_microbatches = ceil_div(len(self._held_out), self._batch_size) or None
        self._reads: dict[_Request, _Read] = {}
        # Forked now, the workers share neither the model's memory nor the connections to other ranks.
        self._pool = self._start_workers() if self._workers else None

    def microbatch(self, step: int, index: int) -> Any:
        self._reads = {request: read for request, read in self._reads.items() if read.step >= step}
        wanted = _Request("dataset", self.sampler.draw(step, index))
        following = _Request("dataset", self.sampler.draw(step + 1, index))
        return self._fetch(wanted, step, following, step + 1)

    def eval_microbatch(self, index: int) -> Any:
        return self._fetch(self._eval_request(index), 0, self._eval_request(index + 1), 0)

    def _eval_request(self, index: int) -> _Request:
        """Return the request for a micro-batch of `eval_dataset`. One beyond its end gets the first example."""
        start = index * self._batch_size
        numbers = self._held_out[start : start + self._batch_size] or range(1)
        return _Request("eval_dataset", tuple((number, number) for number in numbers))

    def _fetch(self, wanted: _Request, step: int, following: _Request, following_step: int) -> Any:
        """Return the wanted micro-batch, and have the following one read meanwhile."""
        if not self._workers:
            return _copied(self._reader.read(wanted))
        self._pool = self._pool or self._start_workers()
        try:
            if wanted not in self._reads:
                self._reads[wanted] = _Read(step, self._pool.submit(_read_in_worker, wanted))
            if following not in self._reads:
                self._reads[following] = _Read(following_step, self._pool.submit(_read_in_worker, following))
            return pickle.loads(self._reads[wanted].pickled.result())
        except BrokenExecutor:
            self._pool = None
            self._reads = {}
            raise ChildProcessError("A process that reads dataset() has died, perhaps for lack of memory.") from None
        except Exception:
            self._reads = {}  # A replay should read again, and not get the same failure.
            raise

    def _start_workers(self) -> ProcessPoolExecutor:
        context = multiprocessing.get_context("fork")
        pool = ProcessPoolExecutor(self._workers, context, initializer=_become_worker, initargs=(self._reader,))
        pool.submit(int).result()  # The first call forks them all.
        return pool


_worker_reader: _Reader | None = None
"""In a worker, its reader. That is inherited through the fork, and so need not be picklable."""


def _become_worker(reader: _Reader) -> None:
    global _worker_reader
    _worker_reader = reader
    torch.set_num_threads(1)


def _read_in_worker(request: _Request) -> bytes:
    """Return bytes, as the pool would pass tensors through `/dev/shm`, of which a container has little."""
    assert _worker_reader is not None
    return pickle.dumps(_copied(_worker_reader.read(request)), pickle.HIGHEST_PROTOCOL)


def _copied(batch: Any) -> Any:
    """Clone a batch's tensors. A view would take the whole dataset along, and let a layer change it in place."""
    return tree_map_only(torch.Tensor, torch.clone, batch)


def _read_count(source: Any, member: str, default: int | None, allowed: range) -> int:
    value = getattr(source, member, default)
    if not isinstance(value, numbers.Integral) or int(value) not in allowed:
        raise BadInput(
            f"workload: with dataset(), its {member} should be a whole number from {allowed.start} to "
            f"{allowed[-1]:,}, not {value!r:.60}. Set it as an attribute of the class."
        )
    return int(value)


def _read_dataset(source: Any, member: str) -> Any:
    dataset = getattr(source, member)()
    has_index = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not has_index or isinstance(dataset, IterableDataset | DataLoader):
        raise BadInput(
            f"workload: {member}() should return a map-style dataset, which has a length and gives an example for "
            f"each index, not {type(dataset).__name__}."
        )
    if not len(dataset):
        raise BadInput(f"workload: {member}() has no examples. Give it some.")
    return dataset
