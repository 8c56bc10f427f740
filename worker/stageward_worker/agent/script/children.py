"""Reads the stacks of the processes that a script's rank waits for: a `DataLoader`'s worker, or what it has started."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from stageward_proto import control_pb2 as pb
from stageward_worker.agent.script.report import ChildrenLook
from stageward_worker.agent.script.watchers import WatcherMessage
from stageward_worker.agent.stacks.reader import StackReader
from stageward_worker.agent.stacks.threads import NoStack, SeenThread, main_stack
from stageward_worker.script.watcher.frames import Stack, describe_frames, is_users, users_line

_MOST_CHILDREN = 16


class AwaitedChild(NamedTuple):
    """A process below a rank, with the stack of its main thread."""

    stack: Stack
    worker: int | None = None
    """Its number, if it is a `DataLoader`'s worker."""

    @property
    def as_thread(self) -> SeenThread:
        if self.worker is None:
            return SeenThread("A child process", self.stack)
        return SeenThread(f"DataLoader worker {self.worker}", self.stack, is_stalled=True)


async def read_children(stack_reader: StackReader, message: WatcherMessage) -> list[AwaitedChild]:
    """Return the worker that the rank waits for. A rank without a process group may be a launcher, waiting for any."""
    if message.loader_workers:
        workers = message.loader_workers[:_MOST_CHILDREN]
        for number, pid in workers:
            stack = await _stack_at_work(stack_reader, pid)
            if stack:
                return [AwaitedChild(stack, number)]
        return []
    pids = [] if message.membership else [pid for pid in stack_reader.pids if pid != message.pid]
    stacks = await asyncio.gather(*(_stack_at_work(stack_reader, pid) for pid in sorted(pids)[:_MOST_CHILDREN]))
    return [AwaitedChild(stack) for stack in dict.fromkeys(stacks) if stack]


def describe_children(children: Sequence[AwaitedChild]) -> ChildrenLook | None:
    """This reads source files."""
    if not children:
        return None
    threads = [
        pb.ThreadStack(name=thread.name, frames=describe_frames(thread.stack), is_stalled=thread.is_stalled)
        for thread in (child.as_thread for child in children)
    ]
    first = children[0]
    line = users_line(first.stack) or first.stack[0]
    return ChildrenLook(threads, first.worker, pb.Place(file=line.file, line=line.line), is_users(line))


async def _stack_at_work(stack_reader: StackReader, pid: int) -> Stack:
    """Return nothing for a process that only waits to be given work."""
    with suppress(NoStack):
        stack = main_stack(await stack_reader.threads_of(pid))
        is_in_queue = any(frame.file.endswith("/multiprocessing/queues.py") for frame in stack)
        if not is_in_queue or any(map(is_users, stack)):
            return stack
    return ()
