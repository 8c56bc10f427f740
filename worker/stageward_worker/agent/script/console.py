"""Carries what a script's ranks print to the job's log, to files, and to the terminal of `stageward launch`."""

import asyncio
import os
import socket
import termios
import threading
import tty
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

from stageward_worker.agent.processes.rank_process import Lines

# These descriptors are also the bits of torchrun's `--redirects` and `--tee`.
STDOUT = 1
STDERR = 2
_FILES = {STDOUT: "stdout.log", STDERR: "stderr.log"}
_LOCK_S = 1.0
"""How long a message waits for ranks that print without a pause."""


class Cursor:
    """Knows whether the ranks have left a line unfinished, as a progress bar does."""

    def __init__(self) -> None:
        self._unfinished: set[int] = set()
        """The descriptors on which the last line has no end yet."""
        self._stderr_lock = threading.Lock()

    def write(self, target: int, block: bytes) -> None:
        """Write a rank's output to one of the agent's own descriptors."""
        with ExitStack() as stack:
            if _is_stderr(target):  # Another file may be blocked, which must not hold up the launcher's messages.
                stack.enter_context(self._stderr_lock)
                self._unfinished -= {other for other in self._unfinished.copy() if _is_stderr(other)}
            if block.endswith(b"\n"):
                self._unfinished.discard(target)
            else:
                self._unfinished.add(target)
            while block:
                written = os.write(target, block)
                block = block[written:]

    @contextmanager
    def on_new_line(self) -> Iterator[None]:
        """Begin a new line on standard error, and keep the ranks' output off it until the block ends.

        Standard output is left as the script has written it, but counts too, since the two often end up in one log.
        """
        has_lock = self._stderr_lock.acquire(timeout=_LOCK_S)
        try:
            if self._unfinished:
                self._unfinished.clear()
                with suppress(OSError):
                    os.write(STDERR, b"\n")
            yield
        finally:
            if has_lock:
                self._stderr_lock.release()


def _is_stderr(descriptor: int) -> bool:
    return os.path.sameopenfile(descriptor, STDERR)


@dataclass(frozen=True)
class Console:
    """Where `stageward launch` wants its ranks' output. Ranks are local ones, and each field is as in torchrun."""

    stdout: int = STDOUT
    """The descriptor that gets the ranks' standard output."""
    redirects: Mapping[int, int] = field(default_factory=dict)
    tee: Mapping[int, int] = field(default_factory=dict)
    shown_ranks: Collection[int] = ()
    """If this is empty, all are shown."""
    prefix: str = "[${role_name}${local_rank}]:"
    """The template for what stands before each line of a stream that `tee` names."""
    cursor: Cursor = field(default_factory=Cursor, compare=False)

    def shows(self, local_rank: int) -> bool:
        return not self.shown_ranks or local_rank in self.shown_ranks

    def prefix_for(self, variables: Mapping[str, str]) -> str:
        """Fill in the template for the rank that has this environment."""
        return Template(self.prefix).safe_substitute(
            role_name=variables["ROLE_NAME"],
            rank=variables["RANK"],
            local_rank=variables["LOCAL_RANK"],
            hostname=socket.gethostname(),
        )


class Outlet:
    """One standard stream of one rank. A thread empties it, since a terminal or a file may block for any time."""

    def __init__(self, stream: int, console: Console | None, folder: Path | None, variables: Mapping[str, str]) -> None:
        """`folder` is for the rank's log files, and `variables` is its environment."""
        self._prefix = b""
        self._console = console
        self._target: int | None = None
        """The agent's own descriptor to which the stream is copied, if it is shown."""
        self._file = folder / _FILES[stream] if folder else None
        if console:
            local_rank = int(variables["LOCAL_RANK"])
            is_teed = stream & console.tee.get(local_rank, 0)
            is_redirected = stream & console.redirects.get(local_rank, 0)
            if (is_teed or not is_redirected) and console.shows(local_rank):
                self._target = console.stdout if stream == STDOUT else STDERR
            if is_teed:
                self._prefix = os.fsencode(console.prefix_for(variables))
            if not (is_teed or is_redirected):
                self._file = None
        self._source, self.ranks_end = self._open()

    def start(self, on_block: Callable[[bytes], None]) -> None:
        """Start the thread. It calls `on_block` with all that arrives, and last with no bytes."""
        threading.Thread(target=self._pump, args=[on_block], name="output", daemon=True).start()

    def _open(self) -> tuple[int, int]:
        """Return both ends of a pipe, or of a terminal if the output goes straight to one: progress bars need that."""
        if self._target is None or self._prefix or not os.isatty(self._target):
            return os.pipe()
        ours, theirs = os.openpty()
        tty.setraw(theirs)
        termios.tcsetwinsize(theirs, termios.tcgetwinsize(self._target))
        return ours, theirs

    def _pump(self, on_block: Callable[[bytes], None]) -> None:
        with ExitStack() as stack, suppress(OSError):  # A terminal ends with an error, and so does a closed target.
            stack.callback(on_block, b"")
            stack.callback(os.close, self._source)
            is_new_line = True
            while block := os.read(self._source, 1 << 16):
                on_block(block)
                self._write_to_file(block, on_block)
                self._show(self._with_prefixes(block, is_new_line=is_new_line))
                is_new_line = block.endswith(b"\n")

    def _with_prefixes(self, block: bytes, *, is_new_line: bool) -> bytes:
        if not self._prefix:
            return block
        # A newline at the very end gets its prefix only when the next line comes.
        block = block[:-1].replace(b"\n", b"\n" + self._prefix) + block[-1:]
        return self._prefix + block if is_new_line else block

    def _show(self, block: bytes) -> None:
        if self._console and self._target is not None:
            self._console.cursor.write(self._target, block)

    def _write_to_file(self, block: bytes, on_block: Callable[[bytes], None]) -> None:
        """Append to the log file. One that cannot be written is given up, since it must not end the rank."""
        if self._file:
            try:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                with self._file.open("ab") as file:
                    file.write(block)
            except OSError as error:
                on_block(os.fsencode(f"\nStageward cannot write {self._file}: {error.strerror}.\n"))
                self._file = None


class RankOutput:
    """Brings what a rank's outlets read to the agent's event loop, as lines for the job's log."""

    def __init__(self, on_line: Callable[[str], None], on_close: Callable[[], None]) -> None:
        self._on_line = on_line
        self._on_close = on_close
        self._open_outlets = 0

    @property
    def is_open(self) -> bool:
        return self._open_outlets > 0

    def follow(self, outlet: Outlet) -> None:
        loop = asyncio.get_running_loop()
        lines = Lines(self._on_line)

        def hand_to_loop(block: bytes) -> None:
            with suppress(RuntimeError):  # The loop has ended.
                loop.call_soon_threadsafe(self._take, lines, block)

        self._open_outlets += 1
        outlet.start(hand_to_loop)

    def _take(self, lines: Lines, block: bytes) -> None:
        lines.add(block)
        if not block:
            self._open_outlets -= 1
            self._on_close()
