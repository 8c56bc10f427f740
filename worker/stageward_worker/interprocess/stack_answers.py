"""A thread that tells the agent its process's stacks, which needs no permission to read another process's memory.

It sends one line of JSON that introduces it, and another for each byte that the agent writes. While some other thread
keeps the GIL it cannot, and the agent sends it `DUMP_SIGNAL`, on which `faulthandler` writes to the same connection.
That signal goes to this thread alone, so it interrupts no system call of the user's code.
"""

import faulthandler
import json
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from types import FrameType

DUMP_SIGNAL = signal.SIGRTMAX - 1
INTRODUCTION = "answers_about_stacks"
"""The only key of the first line."""


def answer_about_stacks(agent: socket.socket) -> None:
    """Start the thread, which keeps the connection for as long as the process lives."""
    agent.setblocking(True)
    faulthandler.register(DUMP_SIGNAL, agent.fileno(), all_threads=True)
    os.register_at_fork(after_in_child=agent.close)
    threading.Thread(target=_serve, args=(agent,), name="stageward stacks", daemon=True).start()


def _serve(agent: socket.socket) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {DUMP_SIGNAL})
    speaker = {"pid": os.getpid(), "thread": threading.get_native_id(), "main_ident": threading.main_thread().ident}
    with suppress(OSError):
        _send(agent, {INTRODUCTION: speaker})
        while agent.recv(64):
            _send(agent, _other_threads())


def _send(agent: socket.socket, message: object) -> None:
    agent.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)


def _other_threads() -> list[tuple[int, str, list[tuple[str, str, int]]]]:
    """Return each thread's ident, its name, and its frames from the innermost outwards."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # It would make a cycle, which keeps the other frames' tensors alive.
    return [(ident, names.get(ident, ""), _places(frame)) for ident, frame in frames.items()]


def _places(frame: FrameType | None) -> list[tuple[str, str, int]]:
    places = []
    while frame:
        places.append((frame.f_code.co_filename, frame.f_code.co_qualname, frame.f_lineno or 0))
        frame = frame.f_back
    return places
