"""Finds out, while a script's rank stands still, what its watcher cannot see from within its process."""

import asyncio
from collections import deque

from stageward_proto.stacks import script_stack_text
from stageward_proto.timing import AwakeClock
from stageward_worker.agent.script.activity import Usage, has_moved, has_worked, usage_below
from stageward_worker.agent.script.children import describe_children, read_children
from stageward_worker.agent.script.report import ChildrenLook
from stageward_worker.agent.script.watchers import WatcherMessage
from stageward_worker.agent.stacks.reader import StackReader

_LOOK_EVERY_S = 1.0
_LOOKS_COMPARED = 6


class Standstill:
    """Looks at the processes below one rank, now and then, for as long as that neither communicates nor steps."""

    def __init__(self, stack_reader: StackReader, clock: AwakeClock, launcher_pid: int = 0) -> None:
        """An inner rank has a `launcher_pid`. It may only serve that process, so whatever works below that counts."""
        self._launcher_pid = launcher_pid
        self.children: ChildrenLook | None = None
        self.idle_s = 0.0
        """For how long the rank has been seen on one line, with none of its processes at work."""
        self._stack_reader = stack_reader
        self._clock = clock
        self._subject: object = None
        self._usages: dict[int, Usage] = {}
        self._stacks: deque[str] = deque(maxlen=_LOOKS_COMPARED)
        self._looked_at = 0.0
        self._look_task: asyncio.Task[None] | None = None

    def follow(self, message: WatcherMessage | None, tasks: asyncio.TaskGroup) -> None:
        """Take the last message of the rank's watcher, or None if there is no such rank any more."""
        is_still = message is not None and (message.report.script.detailed or bool(message.loader_workers))
        subject = (message.pid, message.report.changes, message.loader_workers[:1]) if message and is_still else None
        if subject != self._subject:
            self._subject = subject
            self.children = None
            self.idle_s = 0.0
            self._usages = {}
            self._stacks.clear()
        is_looking = self._look_task is not None and not self._look_task.done()
        if message and is_still and not is_looking and self._clock.now() - self._looked_at > _LOOK_EVERY_S:
            self._look_task = tasks.create_task(self._look(message, subject))

    async def _look(self, message: WatcherMessage, subject: object) -> None:
        # A rank that waits for others is not idle, and most standstills are such waits.
        usages = {} if message.report.HasField("waiting_in") else await self._read_usages(message.pid)
        if subject != self._subject:
            return
        self._note_usages(usages, message)
        if message.loader_workers or (self.idle_s and not self.children):
            children = await read_children(self._stack_reader, message)
            look = await asyncio.to_thread(describe_children, children)
            if subject == self._subject:
                self.children = look
            self._usages = usages and await self._read_usages(message.pid)  # To answer us is no work.
            self._looked_at = self._clock.now()
        elif not self.idle_s:
            self.children = None

    async def _read_usages(self, pid: int) -> dict[int, Usage]:
        of_launcher = await asyncio.to_thread(usage_below, self._launcher_pid) if self._launcher_pid else {}
        return of_launcher | await asyncio.to_thread(usage_below, pid)

    def _note_usages(self, usages: dict[int, Usage], message: WatcherMessage) -> None:
        now = self._clock.now()
        seconds = now - self._looked_at
        stack = script_stack_text(message.report.script.stack)
        self._stacks.append(stack)
        if not usages or has_worked(self._usages, usages, seconds) or has_moved(self._stacks):
            self.idle_s = 0.0
        elif self._stacks.count(stack) > 1:
            self.idle_s += seconds
        self._usages = usages
        self._looked_at = now
