"""Reads the stacks of one rank's processes, in the gentlest way that works."""

import asyncio
from contextlib import closing, suppress

from stageward_worker.agent.processes.rank_process import is_suspended
from stageward_worker.agent.stacks.inside import AnsweringProcess
from stageward_worker.agent.stacks.py_spy import read_with_py_spy
from stageward_worker.agent.stacks.threads import NoStack, SeenThread

MOST_ANSWER_BYTES = 64 << 20

_ANSWER_S = 0.3
"""A process that has not answered by then is read from outside."""
_GIL_KEPT_S = 0.7
"""If it does not answer in this further time either, one of its threads keeps the GIL."""
_DUMP_S = 1.5


class StackReader:
    """Knows which of a rank's processes answer questions about their stacks."""

    def __init__(self) -> None:
        self._answering: dict[int, AnsweringProcess] = {}

    @property
    def pids(self) -> list[int]:
        return list(self._answering)

    async def listen(self, speaker: dict[str, int], reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Take the answers of the process that has introduced itself as `speaker`, until that ends."""
        process = AnsweringProcess(writer, **speaker)
        self._answering[process.pid] = process
        with closing(writer), suppress(ConnectionError, ValueError):
            async for line in reader:
                process.hear(line)
        if self._answering.get(process.pid) is process:
            del self._answering[process.pid]

    async def threads_of(self, pid: int) -> list[SeenThread]:
        """Return the threads of a process, or raise `NoStack`."""
        if not pid:
            raise NoStack("the rank has not started.")
        process = self._answering.get(pid)
        if process is None or is_suspended(pid):
            return await read_with_py_spy(pid)
        answer = process.ask()
        if await _comes_within(answer, _ANSWER_S):
            return answer.result()
        try:
            return await read_with_py_spy(pid)
        except NoStack:
            if not await _comes_within(answer, _GIL_KEPT_S) and not is_suspended(pid):
                process.insist()
            if await _comes_within(answer, _DUMP_S):
                return answer.result()
            raise


async def _comes_within(answer: asyncio.Future[list[SeenThread]], seconds: float) -> bool:
    await asyncio.wait([answer], timeout=seconds)
    return answer.done()
