"""Reads a script's rank from outside, when it is frozen or holds the GIL and so its watcher cannot report."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import psutil

from stageward_proto import control_pb2 as pb
from stageward_proto.stacks import add_threads, no_stack
from stageward_worker.agent.script.children import read_children
from stageward_worker.agent.script.last_report import LastReport
from stageward_worker.agent.script.ras import ask_ras
from stageward_worker.agent.script.report import OutsideLook
from stageward_worker.agent.script.watchers import WatcherMessage
from stageward_worker.agent.stacks.reader import StackReader
from stageward_worker.agent.stacks.threads import NoStack, SeenThread, as_messages, main_stack, of_script
from stageward_worker.script.watcher.frames import Frame, Stack, describe_threads, phase_of, users_line

log = logging.getLogger(__name__)

SILENT_S = 0.9
"""A watcher that has not reported for this long cannot get the GIL."""
_ASLEEP_SHARE = 0.1
"""Threads that wait for the GIL wake now and then, so this share of a processor does not count as work."""
_BEFORE_RAS_S = 3.0
"""A question to NCCL's RAS goes to every rank of the job, so it is not asked about a short silence."""


class OutsideReader:
    """Finds out where a silent rank stands, and whether it uses processor time."""

    def __init__(self, last_report: LastReport, stack_reader: StackReader) -> None:
        self.environment: Mapping[str, str] = {}
        """That of the rank, once it has been started."""
        self._last_report = last_report
        self._stack_reader = stack_reader
        self._looked_after: pb.Report | None = None
        self._processor_s = 0.0
        self._awake_at = 0.0
        """When the rank was last seen to use processor time."""

    def asleep_s(self, pid: int, now: float) -> float:
        with suppress(psutil.Error):
            times = psutil.Process(pid).cpu_times()
            processor_s = times.user + times.system
            if abs(processor_s - self._processor_s) > _ASLEEP_SHARE * max(1.0, now - self._awake_at):
                self._processor_s = processor_s
                self._awake_at = now
        return now - self._awake_at

    def look_once(self, pid: int, tasks: asyncio.TaskGroup) -> None:
        """Read the rank's stack, once for each silence. The rank may have moved on since its last report."""
        report = self._last_report.facts.report
        if report is not self._looked_after:
            self._looked_after = report
            tasks.create_task(self._look(pid, report))

    async def read_stack(self, pid: int, message: WatcherMessage | None, *, is_silent: bool) -> pb.RankStack:
        """Return its threads, with the processes that it waits for or, if it `is_silent`, what NCCL's RAS sees."""
        if not is_silent:
            stack = await self._read_threads(pid)
            children = await read_children(self._stack_reader, message) if message else []
            add_threads(stack, await as_messages([child.as_thread for child in children]))
            return stack
        stack, nccls_report = await asyncio.gather(
            self._read_threads(pid), asyncio.to_thread(ask_ras, pid, self.environment)
        )
        stack.note = "\n".join(filter(None, [stack.note, nccls_report]))
        return stack

    async def _read_threads(self, pid: int) -> pb.RankStack:
        try:
            threads = of_script(await self._stack_reader.threads_of(pid))
        except NoStack as cause:
            stack = no_stack(cause)
            place = self._last_report.facts.newest_place
            if place and place.file:
                last_seen = SeenThread("Last seen at", (Frame(place.file, "?", place.line),), is_stalled=True)
                stack.threads.extend(await as_messages([last_seen]))
            return stack
        return pb.RankStack(threads=await as_messages(threads))

    async def _look(self, pid: int, after: pb.Report) -> None:
        """A fault here only leaves the rank's line unknown. If it were let out, it would end the agent and the job."""
        try:
            await self._note_look(pid, after)
        except NoStack:
            return
        except Exception:
            log.exception("The stack of process %d could not be read.", pid)

    async def _note_look(self, pid: int, after: pb.Report) -> None:
        stack = main_stack(await self._stack_reader.threads_of(pid))
        look = await asyncio.to_thread(_describe, stack)  # That reads source files.
        if look:
            self._last_report.note_outside_look(look, after)
            await self._add_nccls_report(pid, look, after)

    async def _add_nccls_report(self, pid: int, look: OutsideLook, after: pb.Report) -> None:
        await asyncio.sleep(_BEFORE_RAS_S)
        if self._last_report.facts.report is after:
            nccls_report = await asyncio.to_thread(ask_ras, pid, self.environment)
            stack = pb.RankStack(threads=look.stack.threads, note=nccls_report)
            self._last_report.note_outside_look(replace(look, stack=stack), after)


def _describe(stack: Stack) -> OutsideLook | None:
    line = users_line(stack)
    if not line:
        return None
    place = pb.Place(file=line.file, line=line.line)
    message = pb.RankStack(threads=describe_threads(stack))
    return OutsideLook(place, message, phase_of(stack), phase_of(stack, by_names=False))
