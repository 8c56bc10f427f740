"""One rank of a plain script, as its agent sees it. The script takes no orders, so the agent carries them out."""

import asyncio
import json
import math
import os
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from google.protobuf.json_format import ParseDict

from stageward.addresses import Address
from stageward.spec.script_job import Script, ScriptJob
from stageward_proto import control_pb2 as pb
from stageward_proto.comm_ops import describe_op
from stageward_proto.phases import Phase
from stageward_worker.agent.processes.fork_client import ForkClient, ServerKind
from stageward_worker.agent.processes.launcher import Launcher
from stageward_worker.agent.processes.rank_process import Host, Lines, Process, is_suspended
from stageward_worker.agent.processes.stacks import NoStack, read_main_thread
from stageward_worker.agent.script.console import STDERR, STDOUT, Console, Outlet
from stageward_worker.agent.script.environment import launched_command, script_environment, shared_environment
from stageward_worker.agent.script.saves import EndingRank, SaveWatch
from stageward_worker.agent.script.time_outs import OverdueWait
from stageward_worker.agent.script.warm_starts import WarmStart
from stageward_worker.agent.script.watchers import WatcherSocket
from stageward_worker.interprocess.entry_points import SCRIPT_SERVER, WATCHER_ADDRESS
from stageward_worker.script.watcher.frames import Stack, format_stack, phase_of, users_line
from stageward_worker.snapshots.slots import memory_file

COLD_SERVER = ServerKind(SCRIPT_SERVER)

_RESTART_GRACE_S = 3.0
"""For a rank that handles SIGTERM, when the job restarts or fails. One that waits for others cannot even begin to."""
_LAST_WORDS_S = 0.5
_SILENT_S, _ASLEEP_SHARE = 0.9, 0.1
_UNWATCHED_S = 30.0
_CHANGES_TO_RESUME = 8
"""A script with no optimizer counts as running once it has been seen to communicate this often."""


@dataclass(frozen=True)
class OwnLaunch:
    """What `stageward launch` was given on this very node. As under torchrun, that may differ from node to node."""

    script: Script
    folder: str
    output: str | None
    console: Console
    exits: dict[int, int]
    """For the agent to keep: the exit code of each rank that has ended, until that is started again."""


@dataclass
class ScriptHost:
    """What all ranks of scripts on one node share."""

    node: pb.Node
    launcher: Launcher
    own: OwnLaunch | None
    warm_starts: dict[str, WarmStart]
    """By the job's id."""

    def warm_start(self, id: str, job: ScriptJob) -> WarmStart | None:
        if job.max_recoveries == 0 or job.script.is_program:
            return None
        server = ServerKind(SCRIPT_SERVER, tuple(shared_environment(job).items()), id)
        return self.warm_starts.setdefault(id, WarmStart(self.launcher, server))


class ScriptProcess(Process):
    """Starts the script when the order is to train, ends it on any later order, and reports in its name."""

    def __init__(self, assignment: pb.Assignment, scripts: ScriptHost, host: Host) -> None:
        super().__init__(assignment, COLD_SERVER, host)
        self._node, self._launcher, self._own = scripts.node, scripts.launcher, scripts.own
        self._job = ScriptJob.model_validate_json(assignment.job_json)
        self._script = self._own.script if self._own else self._job.script
        self._warm_start = scripts.warm_start(assignment.job, self._job)
        self._watchers: WatcherSocket | None = None
        self._port = self._script.master_port or 0
        self._attempt = 0
        """The attempt in which the script has been started."""
        self._is_stopping = self._has_said_all = False
        self._speaker_pid = self._open_outlets = 0
        self._read_report: pb.Report | None = None
        """The last report after which the rank fell silent."""
        self._awake = 0.0, 0.0
        """Its processor time when it was last seen to use some, and when that was."""
        self._ended_at: float | None = None
        self._overdue = OverdueWait()
        self._save: SaveWatch | None = None
        """Set once the rank has to end, because its job restarts or has failed."""
        self._is_saving: bool | None = None
        """What its watcher has said to that."""

    def update(self, assignment: pb.Assignment) -> None:
        self.assignment, order = assignment, assignment.order
        if self._attempt not in (0, order.attempt):
            self._end_after_saving()
        elif order.kind != pb.Order.TRAIN or self._is_stopping or self.exit_code is not None:
            pass
        elif assignment.stop:
            self.stop(signal.SIGTERM)
        elif not self._attempt:
            self._attempt = order.attempt
            if (warm := self._warm_start) and warm.server:
                warm.prepare()
                self.server, self.standby = warm.server if warm.is_safe else COLD_SERVER, warm.server
            self._launcher.start(self)
        self._on_news()

    def stop(self, number: int) -> None:
        """Pass a signal on, and kill the script if it has not ended in time."""
        self._is_stopping = True
        self._end(number, self._script.shutdown_s)

    def kill(self) -> None:
        self.is_wanted = False
        if self.pid:
            self._end_after_saving()

    @property
    def is_finishing(self) -> bool:
        return bool(self._save and self._save.is_saving)

    def is_working(self, *, is_attached: bool) -> bool:
        """While attached, it stays until the coordinator has heard of its end, and has taken it off the node."""
        return (is_attached and self.is_wanted) or bool(self._open_outlets)

    async def read_stack(self) -> str:
        return await asyncio.to_thread(format_stack, await read_main_thread(self._speaker_pid or self.pid))

    def start(self, fork_server: ForkClient, tasks: asyncio.TaskGroup) -> None:
        self.wait_for(pb.ProcessState.FORK_SERVER)
        self.asked_at, assignment, script, own = self._clock.now(), self.assignment, self._script, self._own
        self._tasks = tasks
        if own:
            own.exits.pop(assignment.rank, None)
        self._watchers = WatcherSocket(fork_server.scratch, self)
        logs = self._log_folder()
        environment = script_environment(assignment, self._job, script, 0 if own else self._node.gpus)
        environment["TORCHELASTIC_ERROR_FILE"] = str((logs or self._watchers.folder) / "error.json")
        with suppress(OSError):  # The temporary folder's path is too long for a socket. The script runs unwatched.
            self._watchers.listen(tasks)
            environment[WATCHER_ADDRESS] = self._watchers.address
        description = {
            "command": launched_command(script, environment["LOCAL_RANK"]) if own else script.command,
            "file": script.file,
            "is_program": script.is_program,
            "folder": own.folder if own else assignment.folder,
            "code_folder": assignment.code_folder,
            "node": self._node.name,
            "environment": environment,
            "paths": self._warm_start.paths if self._warm_start else [],
        }
        with ExitStack() as theirs:
            json.dump(description, file := theirs.enter_context(open(memory_file(), "w+")))
            file.seek(0)
            descriptors = [file.fileno(), 0 if own else theirs.enter_context(open(os.devnull)).fileno()]
            for stream in (STDOUT, STDERR):
                outlet = Outlet(stream, own.console if own else None, logs, environment)
                descriptors.append(outlet.ranks_end)
                theirs.callback(os.close, outlet.ranks_end)
                self._open_outlets += 1
                outlet.start(partial(_on_loop, asyncio.get_running_loop(), partial(self._print, Lines(self.log))))
            fork_server.spawn(assignment.process, descriptors)

    def has_ended(self, exit_code: int) -> None:
        super().has_ended(exit_code)
        self._ended_at = self._ended_at or self._clock.now()
        if last_words := self._overdue.last_words(exit_code, self._clock.now()):
            self.report.CopyFrom(last_words)
            self._has_said_all = True
        elif not self._has_said_all:
            _forget_waits(self.report)
        if self._own:
            self._own.exits[self.assignment.rank] = exit_code
        if self._watchers:
            asyncio.get_running_loop().call_later(_LAST_WORDS_S, self._watchers.close)

    def observe(self) -> pb.ProcessState:
        state, order = super().observe(), self.assignment.order
        report = state.report
        if self._watchers and self._watchers.speaker and not self._has_said_all:
            if state.silent_s > _SILENT_S and self.exit_code is None:
                report.script.blocked_s = min(state.silent_s, self._asleep_s())
                if self._read_report is not self.report:
                    self._read_report = self.report
                    self._tasks.create_task(self._read_from_outside(self.report))
        elif not self._obstacle:
            report.phase_s, state.silent_s = report.phase_s + state.silent_s, 0  # Nobody is there to speak.
        if order.kind == pb.Order.TRAIN and self._attempt in (0, order.attempt):
            self._complete(state)
        else:
            report.Clear()
            report.done, report.held.built = not self._attempt or self.exit_code is not None, bool(self._attempt)
            report.rendezvous = self._rendezvous() if self.assignment.rank == 0 else ""
            state.stopped_s = 0
        if report.done:
            state.ClearField("exit_code")
        report.attempt, report.kind = order.attempt, order.kind
        return state

    def _complete(self, state: pb.ProcessState) -> None:
        """Add what the watcher cannot know: whether the process has ended, and how."""
        report, now = state.report, self._clock.now()
        is_still_heard = self._open_outlets or (self._watchers and self._watchers.connections)
        if self._ended_at and (now - self._ended_at > _LAST_WORDS_S or not is_still_heard):
            report.script.ended_s = now - self._ended_at
            report.done = self.exit_code == 0
        else:
            state.ClearField("exit_code")
        if self._watchers and self._watchers.finished_step:
            report.step = self._watchers.finished_step + 1
        report.script.stopping = self._is_stopping
        report.done |= self._is_stopping and (state.HasField("exit_code") or not self._attempt)
        is_overdue = bool(self.pid) and now - self.asked_at > _UNWATCHED_S
        if report.done or report.HasField("result") or report.changes > _CHANGES_TO_RESUME or is_overdue:
            report.resumed_step = report.resumed_step  # This marks it as set.
        if self._watchers and self._watchers.nesting_warning:
            report.warnings.append(self._watchers.nesting_warning)
        if is_overdue and not (report.script.watched or report.warnings):
            report.warnings.append("The script is not watched for hangs, as no Python of its has loaded the watcher.")

    def hear_path(self, path: list[str]) -> None:
        if self._warm_start:
            self._warm_start.note_path(path)

    def hear_hang_up(self, *, has_lost_speaker: bool) -> None:
        """The rank may live on, if it is a shell. Its last waits are then no longer true."""
        if has_lost_speaker and not self._has_said_all:
            _forget_waits(self.report)
        self._on_news()

    def hear_report(self, message: dict[str, Any]) -> None:
        report, before = ParseDict(message["report"], pb.Report()), self.report
        if not report.script.HasField("place"):
            report.script.place.CopyFrom(before.script.place)
        if report.HasField("waiting_in"):
            report.waiting_in.purpose = next((describe_op(op) for op in report.script.ops if op.waited), "a collective")
        self._overdue.hear(report, self._clock.now())
        is_new_step = self.assignment.rank == 0 and report.result != before.result
        self._take(report, [report.result] if is_new_step else [])
        self._has_said_all, self._speaker_pid = message["is_last"], message["pid"]
        if report.HasField("failure") and self._speaker_pid == self.pid:  # Other threads may keep it from exiting.
            self._ended_at = self._ended_at or self._clock.now()
        if self._warm_start:
            self._warm_start.note(message)
            self.standby = self._warm_start.server
        if report.HasField("result") != before.HasField("result"):
            self._on_news()
        self._is_saving = message.get("is_saving")
        if self._save:
            self._save.news.set()

    def _asleep_s(self) -> float:
        """Threads that wait for the GIL wake now and then, so a little processor time does not count."""
        now, (used_s, since) = self._clock.now(), self._awake
        with suppress(psutil.Error):
            using_s = sum(psutil.Process(self._speaker_pid).cpu_times()[:2])
            if abs(using_s - used_s) > _ASLEEP_SHARE * max(1.0, now - since):
                self._awake = using_s, now
        return now - self._awake[1]

    async def _read_from_outside(self, last: pb.Report) -> None:
        """A rank that is frozen or holds the GIL may have moved on since its last report."""
        with suppress(NoStack):
            stack = await read_main_thread(self._speaker_pid)
            text, phase, sure_phase = await asyncio.to_thread(_describe, stack)  # That reads files.
            if (line := users_line(stack)) and self.report is last:
                if (place := pb.Place(file=line.file, line=line.line)) != last.script.place:
                    _forget_waits(last)
                    last.script.working_s = last.script.motionless_s = 0
                last.script.place.CopyFrom(place)
                last.script.stack, last.phase, last.script.sure_phase = text, phase, sure_phase

    def _print(self, lines: Lines, block: bytes) -> None:
        lines.add(block)
        if not block:
            self._open_outlets -= 1
            self._on_news()

    def _log_folder(self) -> Path | None:
        """It is laid out as torchrun's is. Where nodes may share it, ranks go by their global numbers."""
        variables = self.assignment.environment
        if not (output := self._own.output if self._own else self._job.output):
            return None
        node = variables["GROUP_RANK"] if self._own else ""
        run = "_".join(filter(None, [self._script.run_id, self.assignment.job, node]))
        attempt = f"attempt_{variables['TORCHELASTIC_RESTART_COUNT']}"
        return Path(output, run.replace("/", "_"), attempt, variables["LOCAL_RANK" if self._own else "RANK"])

    def _rendezvous(self) -> str:
        address = Address(self._node.address, 0)
        if not self._port:
            with socket.create_server(address, family=address.family) as probe:
                self._port = probe.getsockname()[1]
        return str(address._replace(port=self._port))

    def _end_after_saving(self) -> None:
        if not self.pid:
            self._end(signal.SIGKILL, 0)
        elif not self._save and self.exit_code is None:
            self._save = SaveWatch(self._look_at_end, self._script.shutdown_s, self.log)
            self._tasks.create_task(self._end_in_turn(self._save))

    async def _end_in_turn(self, save: SaveWatch) -> None:
        """A rank may be saving already, or may begin to on SIGTERM."""
        if self._watchers:
            self._watchers.ask_about_saving()
        await save.until_saved()
        self._signal(signal.SIGKILL if is_suspended(self.pid) else signal.SIGTERM)
        await asyncio.sleep(_RESTART_GRACE_S)
        await save.until_saved()
        self._signal(signal.SIGKILL)

    def _look_at_end(self) -> EndingRank | None:
        pid, report, watchers = self._speaker_pid or self.pid, self.report, self._watchers
        is_in_save, motionless_s = report.phase == Phase.SAVING, report.script.motionless_s + self.silent_s
        is_overdue = is_in_save and motionless_s > (self._job.timeouts.checkpoint_s or math.inf)
        if self.exit_code is not None or is_suspended(pid) or is_overdue or not watchers:
            return None
        is_saving = self._is_saving
        if not watchers.speaker or self._has_said_all:
            is_saving = False
        elif self.silent_s > _SILENT_S:  # It holds the GIL, so its phase has been read from outside.
            is_saving = is_in_save
        return EndingRank(pid, is_saving, watchers.finished_step, report.phase_s + self.silent_s)

    def _end(self, number: int, grace_s: float) -> None:
        if self.pid:
            self._signal_and_kill(number, grace_s)
        elif self._attempt:
            self._launcher.kill(self)

    def _signal_and_kill(self, number: int, grace_s: float) -> None:
        self._signal(signal.SIGKILL if self.pid and is_suspended(self.pid) else number)
        asyncio.get_running_loop().call_later(grace_s, self._signal, signal.SIGKILL)

    def _signal(self, number: int) -> None:
        """As under torchrun, it goes to the rank's whole process group."""
        if self.exit_code is None and self._system and self._system.is_running():
            try:
                os.killpg(self.pid, number)
            except ProcessLookupError:  # It has only just been forked.
                with suppress(ProcessLookupError):
                    os.kill(self.pid, signal.SIGKILL)


def _describe(stack: Stack) -> tuple[str, str, str]:
    return format_stack(stack), phase_of(stack), phase_of(stack, by_names=False)


def _forget_waits(report: pb.Report) -> None:
    report.ClearField("waiting_in")
    report.script.waiting_s = 0
    for op in report.script.ops:
        op.waited = False


def _on_loop(loop: asyncio.AbstractEventLoop, call: Callable[[bytes], None], block: bytes) -> None:
    with suppress(RuntimeError):  # The loop has ended.
        loop.call_soon_threadsafe(call, block)
