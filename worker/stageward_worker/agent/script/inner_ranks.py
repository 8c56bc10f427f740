"""The ranks that a script's rank has started itself, as `mp.spawn`, torchrun and `accelerate launch` do."""

import asyncio
import os
import signal
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from stageward_proto import control_pb2 as pb
from stageward_proto.inner_ranks import UNKNOWN_EXIT
from stageward_proto.phases import Phase
from stageward_proto.timing import GAP_S, AwakeClock
from stageward_worker.agent.processes.rank_process import is_suspended
from stageward_worker.agent.script.last_report import LastReport
from stageward_worker.agent.script.outside import SILENT_S, OutsideReader
from stageward_worker.agent.script.report import ProcessFacts, script_state
from stageward_worker.agent.script.saves import EndingRank
from stageward_worker.agent.script.standstill import Standstill
from stageward_worker.agent.script.watchers import Membership, WatcherMessage
from stageward_worker.agent.stacks.reader import StackReader


class InnerProcess:
    """One inner rank. The agent is not its parent, so it knows of its end only from its watcher's connection."""

    def __init__(
        self, message: WatcherMessage, launcher_pid: int, stack_reader: StackReader, clock: AwakeClock
    ) -> None:
        self.pid = message.pid
        self._clock = clock
        self._last_report = LastReport()
        self.outside = OutsideReader(self._last_report, stack_reader)
        self._standstill = Standstill(stack_reader, clock, launcher_pid)
        self._began_at = clock.now()
        self.is_gone = False
        self.exit_code: int | None = None
        """This stays None for one that its launcher has ended because another has failed."""
        self._ended_at: float | None = None
        self._last_step = 0
        self.hear(message)

    @property
    def silent_s(self) -> float:
        return self._clock.now() - self._heard_at

    @property
    def has_failed(self) -> bool:
        return bool(self.exit_code) or self.message.report.HasField("failure")

    def hear(self, message: WatcherMessage) -> None:
        assert message.membership
        self.message = message
        self.membership: Membership = message.membership
        self._heard_at = self._clock.now()
        self._running_at = self._heard_at
        self._last_report.hear(message.report, self._heard_at, is_last=message.is_last)
        if message.report.HasField("failure"):  # Other threads may keep it from exiting.
            self._ended_at = self._heard_at

    def hang_up(self, finished_step: int, *, has_another_failed: bool) -> None:
        self.is_gone = True
        if has_another_failed and not self.message.is_last:
            return
        now = self._clock.now()
        self.exit_code = self._likely_exit_code()
        self._ended_at = self._ended_at or now
        self._last_step = 0 if self.message.is_last else finished_step
        self._last_report.note_exit(self.exit_code, now)

    def observe(self, order: pb.Order, turn: int, tasks: asyncio.TaskGroup) -> pb.InnerRank:
        now = self._clock.now()
        is_reporting = not self.message.is_last and self.exit_code is None
        if self.is_gone or self.silent_s < GAP_S / 2 or not is_suspended(self.pid):
            self._running_at = now
        blocked_s = 0.0
        if is_reporting and not self.is_gone and self.silent_s > SILENT_S:
            blocked_s = min(self.silent_s, self.outside.asleep_s(self.pid, now))
            self.outside.look_once(self.pid, tasks)
        self._standstill.follow(None if self.is_gone else self.message, tasks)

        observed = pb.ProcessState(
            pid=self.pid, exit_code=self.exit_code, stopped_s=now - self._running_at, silent_s=self.silent_s
        )
        facts = ProcessFacts(
            started_attempt=order.attempt,
            ended_s=None if self._ended_at is None else now - self._ended_at,
            has_reporting_watcher=is_reporting,
            blocked_s=blocked_s,
            idle_s=self._standstill.idle_s,
            children=self._standstill.children,
            finished_step=self._last_step,
        )
        return pb.InnerRank(
            rank=self.membership.rank,
            size=self.membership.size,
            world=f"{self.membership.store} {turn}",
            age_s=now - self._began_at,
            state=script_state(order, observed, self._last_report.facts, facts),
        )

    async def read_stack(self) -> pb.RankStack:
        stack = await self.outside.read_stack(self.pid, self.message, is_silent=self.silent_s > SILENT_S)
        stack.inner_rank = self.membership.rank
        return stack

    def look_for_save(self, finished_step: int) -> EndingRank:
        facts = self._last_report.facts
        is_saving = facts.phase == Phase.SAVING if self.silent_s > SILENT_S else self.message.is_saving
        return EndingRank(self.pid, is_saving, finished_step, facts.report.phase_s + self.silent_s)

    def _likely_exit_code(self) -> int:
        script = self.message.report.script
        if script.aborted:
            return -signal.SIGABRT
        exit_code = _code_of_exiting(self.pid)
        if exit_code:
            return exit_code
        return 0 if script.has_left else UNKNOWN_EXIT


class InnerRanks:
    """The inner ranks below one rank. Those that have ended are kept until their launcher starts others."""

    def __init__(self, stack_reader: StackReader, clock: AwakeClock) -> None:
        self.environment: Mapping[str, str] = {}
        self._stack_reader = stack_reader
        self._clock = clock
        self._by_pid: dict[int, InnerProcess] = {}
        self._turn = 0
        """How often the launcher has begun anew. Two groups in turn may well meet at the same port."""

    def __contains__(self, pid: int) -> bool:
        return pid in self._by_pid

    @property
    def living(self) -> list[InnerProcess]:
        return [process for process in self._by_pid.values() if not process.is_gone]

    @property
    def result(self) -> pb.StepResult | None:
        """The newest step of the inner rank with the lowest number."""
        first = min(self._by_pid.values(), key=lambda process: process.membership.rank, default=None)
        return first.message.report.result if first and first.message.report.HasField("result") else None

    def hear(self, message: WatcherMessage, launcher_pid: int) -> None:
        known = self._by_pid.get(message.pid)
        if known and not known.is_gone:
            known.hear(message)
            return
        worlds = {process.membership.world for process in self.living}
        self._by_pid = {pid: each for pid, each in self._by_pid.items() if each.membership.world in worlds}
        if not self._by_pid:
            self._turn += 1
        process = InnerProcess(message, launcher_pid, self._stack_reader, self._clock)
        process.outside.environment = self.environment
        self._by_pid[message.pid] = process

    def hang_up(self, pid: int, finished_step: int) -> None:
        process = self._by_pid.get(pid)
        if process:
            has_another_failed = any(other.has_failed for other in self._by_pid.values() if other is not process)
            process.hang_up(finished_step, has_another_failed=has_another_failed)

    def observe(self, order: pb.Order, tasks: asyncio.TaskGroup) -> list[pb.InnerRank]:
        return [process.observe(order, self._turn, tasks) for process in self._by_pid.values()]

    def look_for_save(self, finished_step: int) -> EndingRank | None:
        """Return one that saves, or else one that has yet to say, or else the first, which most scripts save on."""
        running = [process for process in self.living if not (process.message.is_last or is_suspended(process.pid))]
        running.sort(key=lambda process: process.membership.rank)
        looks = [process.look_for_save(finished_step) for process in running]
        return max(looks, key=lambda look: (bool(look.is_saving), look.is_saving is None), default=None)


def _code_of_exiting(pid: int) -> int:
    """Return the code with which a process is exiting, or 0 if its parent has reaped it already."""
    with suppress(OSError, ValueError, IndexError):
        return os.waitstatus_to_exitcode(int(Path(f"/proc/{pid}/stat").read_bytes().split()[-1]))
    return 0
