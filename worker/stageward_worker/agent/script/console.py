"""Carries what a script's ranks print to the job's log, to files, and to the terminal of `stageward launch`."""

import os
import socket
import termios
import threading
import tty
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

STDOUT, STDERR = 1, 2
"""The descriptors, which are also the bits of torchrun's `--redirects` and `--tee`."""
_FILES = {STDOUT: "stdout.log", STDERR: "stderr.log"}


@dataclass(frozen=True)
class Console:
    """Where `stageward launch` wants its ranks' output. All is by local rank, and means what it does for torchrun."""

    stdout: int = STDOUT
    """The descriptor that gets the ranks' standard output."""
    redirects: Mapping[int, int] = field(default_factory=dict)
    tee: Mapping[int, int] = field(default_factory=dict)
    shown_ranks: Collection[int] = ()
    """If this is empty, all are shown."""
    prefix: str = "[${role_name}${local_rank}]:"
    """The template for what stands before each line of a stream that `tee` names."""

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
        local_rank, self._prefix = int(variables["LOCAL_RANK"]), b""
        self._target: int | None = None
        self._file = folder and folder / _FILES[stream]
        if console:
            is_teed, is_redirected = (stream & bits.get(local_rank, 0) for bits in (console.tee, console.redirects))
            if (is_teed or not is_redirected) and local_rank in (console.shown_ranks or [local_rank]):
                self._target = console.stdout if stream == STDOUT else STDERR
            if is_teed:
                self._prefix = os.fsencode(console.prefix_for(variables))
            self._file = self._file if is_teed or is_redirected else None
        self._source, self.ranks_end = self._open()

    def start(self, on_block: Callable[[bytes], None]) -> None:
        """`on_block` is called on that thread with all that arrives, and last with no bytes."""
        threading.Thread(target=self._pump, args=[on_block], name="output", daemon=True).start()

    def _open(self) -> tuple[int, int]:
        """A rank whose output goes straight to a terminal gets one too, so that it draws its progress bars."""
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
                self._keep(block, on_block)
                if self._prefix:
                    block = self._prefix * is_new_line + block[:-1].replace(b"\n", b"\n" + self._prefix) + block[-1:]
                    is_new_line = block.endswith(b"\n")
                while block and self._target is not None:
                    block = block[os.write(self._target, block) :]

    def _keep(self, block: bytes, on_block: Callable[[bytes], None]) -> None:
        """A log file that cannot be written must not end the rank."""
        if self._file:
            try:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                with self._file.open("ab") as file:
                    file.write(block)
            except OSError as error:
                on_block(os.fsencode(f"\nStageward cannot write {self._file}: {error.strerror}.\n"))
                self._file = None
