"""Tells how far each CUDA stream has got, which torch does not: to it, an op that is queued looks like one that runs.

Around each op, its stream is asked to write a number to pinned memory. That takes no kernel and no event, and reading
the number takes no call to the driver, which may be blocked just when it matters.
"""

import ctypes
import threading
from contextlib import suppress
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from stageward_worker.script.watcher.private_torch import CudaQueries, cuda_queries

_RING = 1 << 16
"""Marks are numbered round a ring. The driver queues about a thousand launches, so no stream lags by a whole turn."""
_MOST_STREAMS = 1024
_PORTABLE_AND_MAPPED = 3
_RELAXED_CAPTURE = 2


class Gap(IntEnum):
    """What a stream has to get through between one mark and the next."""

    WORK = 0
    WAIT = 1
    """Nothing but the wait for an op."""
    LIKELY_WAIT = 2
    """What follows the last of some collectives that C++ code has issued, and waits for unseen, as DDP does."""


class Stream:
    """The marks of one CUDA stream."""

    def __init__(self, handle: int, address: int) -> None:
        self._handle = handle
        self._address = address
        self._written = ctypes.c_uint32.from_address(address)
        self._written.value = 0
        self._queued = 0
        self._gaps = bytearray(_RING)
        self._lock = threading.RLock()  # A signal's handler may communicate too.

    def mark(self, after: Gap) -> "Mark | None":
        with self._lock:
            self._queued += 1  # First, or a reader could see more written than is queued.
            number = self._queued
            self._gaps[number % _RING] = after
            if _driver().cuStreamWriteValue32_v2(self._handle, self._address, number % _RING, 0):
                self._queued -= 1
                return None
        return Mark(self, number)

    def passed(self) -> int:
        """Return the number of the last mark that the stream has passed."""
        written = self._written.value
        queued = self._queued
        return queued - (queued - written) % _RING

    def is_behind(self) -> bool:
        """Whether it has yet to pass a mark."""
        return self.passed() < self._queued

    def next_gap(self) -> Gap:
        """Return what stands between the stream and its next mark."""
        passed = self.passed()
        return Gap(self._gaps[(passed + 1) % _RING]) if passed < self._queued else Gap.WORK


class Mark(NamedTuple):
    """A place in a stream's queue."""

    stream: Stream
    number: int

    def is_passed(self) -> bool:
        return self.stream.passed() >= self.number


class Marks:
    """The marks of all streams. The script's threads place them, and the reporter reads them."""

    def __init__(self) -> None:
        self._streams: dict[tuple[int, int], Stream] = {}
        self._memory = ctypes.c_void_p()
        self._lock = threading.RLock()
        self._cuda: CudaQueries | None = None

    def prepare(self) -> None:
        """Find NVIDIA's driver and torch's CUDA functions. Without them, as on AMD's GPUs, no mark is placed."""
        with suppress(OSError, AttributeError):
            _driver()
            self._cuda = cuda_queries()

    def place(self, after: Gap = Gap.WORK) -> Mark | None:
        """Mark this thread's current stream. It gets none if the thread has not used a GPU, or the driver refuses."""
        if not self._cuda:
            return None
        device = _current_device()
        if device is None or self._cuda.is_capturing():
            return None
        handle = self._cuda.current_stream(device)
        stream = self._streams.get((device, handle)) or self._add(device, handle)
        return stream.mark(after) if stream else None

    def is_capturing(self) -> bool:
        """Whether this thread's work goes into a CUDA graph."""
        return self._cuda is not None and _current_device() is not None and self._cuda.is_capturing()

    def streams(self) -> list[Stream]:
        return list(self._streams.values())

    def _add(self, device: int, handle: int) -> Stream | None:
        size = ctypes.sizeof(ctypes.c_uint32)
        key = device, handle
        with self._lock:
            if not self._memory:
                _driver().cuMemHostAlloc(ctypes.byref(self._memory), size * _MOST_STREAMS, _PORTABLE_AND_MAPPED)
            if self._memory.value and key not in self._streams and len(self._streams) < _MOST_STREAMS:
                self._streams[key] = Stream(handle, self._memory.value + size * len(self._streams))
            return self._streams.get(key)


def _current_device() -> int | None:
    """Ask the driver for this thread's GPU. Asking torch would start CUDA on GPU 0, if the script has chosen none."""
    device = ctypes.c_int()
    return device.value if _driver().cuCtxGetDevice(ctypes.byref(device)) == 0 else None


def spare_captures() -> None:
    """Let this thread query events. Otherwise that would ruin a CUDA graph that another thread is capturing."""
    with suppress(OSError):
        _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))


@cache
def _driver() -> ctypes.CDLL:
    """Load NVIDIA's driver. Each of its functions returns 0 if it has succeeded."""
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuStreamWriteValue32_v2.argtypes = [ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint32, ctypes.c_uint]
    driver.cuMemHostAlloc.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint]
    return driver
