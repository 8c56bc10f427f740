"""The agent's end of the connection on which a process tells its own stacks."""

import asyncio
import ctypes
import json
import re
from contextlib import suppress
from pathlib import Path

from stageward_worker.agent.stacks.threads import SeenThread
from stageward_worker.interprocess.stack_answers import DUMP_SIGNAL
from stageward_worker.script.watcher.frames import Frame

_DUMP_PAUSE_S = 0.2
"""A dump has no last line, so it is taken to be whole after a pause of this length."""
_DUMPED_THREAD = re.compile(r"(?:Current thread|Thread) (0x[0-9a-f]+)")
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_ESCAPED = re.compile(r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U[0-9a-f]{8}")


class AnsweringProcess:
    """A process whose `thread` runs `stack_answers`. Those who ask at the same time share one answer."""

    def __init__(self, writer: asyncio.StreamWriter, pid: int, thread: int, main_ident: int) -> None:
        self.pid = pid
        self._writer = writer
        self._thread = thread
        self._main_ident = main_ident
        self._answer: asyncio.Future[list[SeenThread]] | None = None
        self._dump: list[str] = []
        self._dump_end: asyncio.TimerHandle | None = None

    def ask(self) -> asyncio.Future[list[SeenThread]]:
        """Return the next answer, which may never come."""
        if self._answer is None or self._answer.done():
            self._answer = asyncio.get_running_loop().create_future()
            self._writer.write(b"?")
        return self._answer

    def insist(self) -> None:
        """Have it answer without the GIL. That is safe only while the GIL is kept, for then no frame can change."""
        with suppress(OSError, AttributeError):  # An old C library has no `tgkill`.
            if _is_caught(self.pid, DUMP_SIGNAL):
                ctypes.CDLL(None).tgkill(self.pid, self._thread, DUMP_SIGNAL)

    def hear(self, line: bytes) -> None:
        if line.startswith(b"["):
            with suppress(ValueError):  # A dump has come in between.
                self._give([self._seen(*thread) for thread in json.loads(line)])
            return
        self._dump.append(line.decode(errors="replace"))
        if self._dump_end:
            self._dump_end.cancel()
        self._dump_end = asyncio.get_running_loop().call_later(_DUMP_PAUSE_S, self._end_dump)

    def _end_dump(self) -> None:
        self._give([self._seen(ident, "", places) for ident, places in parse_dump(self._dump).items()])
        self._dump = []

    def _seen(self, ident: int, name: str, places: list[tuple[str, str, int]]) -> SeenThread:
        return SeenThread(name, tuple(Frame(*place) for place in places), is_main=ident == self._main_ident)

    def _give(self, threads: list[SeenThread]) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_result(threads)


def parse_dump(lines: list[str]) -> dict[int, list[tuple[str, str, int]]]:
    """Return the file, function and line of each frame in what `faulthandler` has written, by the thread's ident."""
    threads: dict[int, list[tuple[str, str, int]]] = {}
    places: list[tuple[str, str, int]] = []
    for line in lines:
        heading = _DUMPED_THREAD.match(line)
        frame = _DUMPED_FRAME.match(_ESCAPED.sub(lambda escape: chr(int(escape[0][2:], 16)), line))
        if heading:
            places = []
            threads[int(heading[1], 16)] = places
        elif frame:
            places.append((frame[1], frame[3], int(frame[2])))
    return threads


def _is_caught(pid: int, signal_number: int) -> bool:
    """Whether the process has a handler for a signal. Without one, as when Python shuts down, it would die of it."""
    mask = re.search(rb"^SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_bytes(), re.MULTILINE)
    return mask is not None and bool(int(mask[1], 16) >> (signal_number - 1) & 1)
