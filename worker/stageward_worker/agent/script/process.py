"""One rank of a plain script, as its agent sees it. The script takes no orders, so the agent carries them out."""

import asyncio
import json
import math
import os
import signal
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from stageward.spec.script_job import Script, ScriptJob
from stageward_proto import control_pb2 as pb
from stageward_proto.phases import Phase
from stageward_worker.agent.processes.fork_client import ForkClient, ServerKind
from stageward_worker.agent.processes.launcher import Launcher
from stageward_worker.agent.processes.rank_process import Host, Process, is_suspended
from stageward_worker.agent.script.console import STDERR, STDOUT, Console, Outlet, RankOutput
from stageward_worker.agent.script.ending import RankEnding
from stageward_worker.agent.script.inner_ranks import InnerProcess, InnerRanks
from stageward_worker.agent.script.kept.node_state import KeptNodeState
from stageward_worker.agent.script.kept.rank_end import RankKeeping
from stageward_worker.agent.script.last_report import LastReport
from stageward_worker.agent.script.outside import SILENT_S, OutsideReader
from stageward_worker.agent.script.report import ProcessFacts, is_ordered_to_run, script_state
from stageward_worker.agent.script.saves import EndingRank
from stageward_worker.agent.script.setup import RankSetup, shared_environment
from stageward_worker.agent.script.standstill import Standstill
from stageward_worker.agent.script.warm_starts import WarmStart
from stageward_worker.agent.script.watchers import WatcherMessage, WatcherSocket
from stageward_worker.agent.stacks.reader import StackReader
from stageward_worker.agent.stacks.threads import NoStack
from stageward_worker.interprocess.entry_points import KEEPER_ADDRESS, SCRIPT_SERVER, WATCHER_ADDRESS
from stageward_worker.snapshots.slots import memory_file

COLD_SERVER = ServerKind(SCRIPT_SERVER)

_LAST_WORDS_S = 0.5
"""How long the agent waits for the last report and output of a rank that has ended."""


@dataclass(frozen=True)
class OwnLaunch:
    """What `stageward launch` was given on this very node. As under torchrun, that may differ from node to node."""

    script: Script
    folder: str
    output: str | None
    console: Console
    exits: dict[int, int]
    """The agent keeps the exit code of each rank that has ended in this, until that rank is started again."""


class ScriptHost:
    """What all ranks of scripts on one node share."""

    def __init__(self, node: pb.Node, launcher: Launcher, own_launch: OwnLaunch | None, kept: KeptNodeState) -> None:
        self.launcher = launcher
        self.kept = kept
        self._node = node
        self._own_launch = own_launch
        self._warm_starts: dict[str, WarmStart] = {}

    def setup_for(self, assignment: pb.Assignment) -> RankSetup:
        job = ScriptJob.model_validate_json(assignment.job_json)
        launch = self._own_launch
        if launch:
            return RankSetup(job, launch.script, self._node, launch.folder, launch.output, launch.console)
        return RankSetup(job, job.script, self._node, assignment.folder, job.output)

    def warm_start_for(self, job_id: str, job: ScriptJob) -> WarmStart | None:
        if job.max_recoveries == 0 or job.script.is_program:
            return None
        server = ServerKind(SCRIPT_SERVER, tuple(shared_environment(job).items()), job_id)
        return self._warm_starts.setdefault(job_id, WarmStart(self.launcher, server))

    def keep_only(self, job_ids: Collection[str]) -> None:
        self._warm_starts = {job_id: warm for job_id, warm in self._warm_starts.items() if job_id in job_ids}

    def note_start(self, rank: int) -> None:
        if self._own_launch:
            self._own_launch.exits.pop(rank, None)

    def note_exit(self, rank: int, exit_code: int) -> None:
        if self._own_launch:
            self._own_launch.exits[rank] = exit_code


class ScriptProcess(Process):
    """Starts the script when the order is to train, ends it on any later order, and reports in its name."""

    def __init__(self, assignment: pb.Assignment, scripts: ScriptHost, host: Host) -> None:
        super().__init__(assignment, COLD_SERVER, host)
        self._scripts = scripts
        self._setup = scripts.setup_for(assignment)
        self._warm_start = scripts.warm_start_for(assignment.job, self._setup.job)
        self._output = RankOutput(self.log, host.on_news)
        self._stack_reader = StackReader()
        self._watchers = WatcherSocket(self, self._stack_reader)
        self._last_report = LastReport()
        self._outside = OutsideReader(self._last_report, self._stack_reader)
        self._standstill = Standstill(self._stack_reader, host.clock)
        self._inner_ranks = InnerRanks(self._stack_reader, host.clock)
        self._ending = RankEnding(self, self._setup.script.shutdown_s)
        self._keeping = RankKeeping(scripts.kept.of_job(assignment.job, self._setup), assignment, host)
        self._started_attempt = 0
        self._is_stopping = False
        self._ended_at: float | None = None

    # Orders.

    def begin(self) -> None:
        self.update(self.assignment)

    def update(self, assignment: pb.Assignment) -> None:
        self.assignment = assignment
        self._keeping.update(assignment)
        order = assignment.order
        if self._started_attempt not in (0, order.attempt):
            self._end_after_saving()
        elif order.kind == pb.Order.TRAIN and not self._is_stopping and self.exit_code is None:
            if assignment.stop:
                self.pass_on(signal.SIGTERM)
            elif not self._started_attempt:
                self._launch(order.attempt)
        self._host.on_news()

    def pass_on(self, signal_number: int) -> None:
        self._is_stopping = True
        if self.pid:
            self._ending.stop(signal_number)
        else:
            self._cancel_launch()

    def kill(self) -> None:
        self.is_wanted = False
        self._keeping.dismiss()
        self._setup.release_port()
        if self.pid:
            self._end_after_saving()

    # Starting.

    def _launch(self, attempt: int) -> None:
        self._started_attempt = attempt
        warm = self._warm_start
        if warm and warm.server:
            warm.prepare()
            self.server = warm.server if warm.is_safe else COLD_SERVER
            self.standby = warm.server
        self._host.launch(self)

    def start(self, fork_server: ForkClient, tasks: asyncio.TaskGroup) -> None:
        self.wait_for(pb.ProcessState.FORK_SERVER)
        self.asked_at = self._host.clock.now()
        self._tasks = tasks
        self._scripts.note_start(self.assignment.rank)

        self._watchers = WatcherSocket(self, self._stack_reader)  # This may be a second try, on another fork server.
        private_folder = self._watchers.make_folder(fork_server.scratch)
        log_folder = self._setup.log_folder(self.assignment)
        environment = self._setup.environment(self.assignment)
        environment["TORCHELASTIC_ERROR_FILE"] = str((log_folder or private_folder) / "error.json")
        with suppress(OSError):  # The temporary folder's path is too long for a socket. The script runs unwatched.
            environment[WATCHER_ADDRESS] = self._watchers.listen(private_folder, tasks)
            environment[KEEPER_ADDRESS] = self._keeping.listen(private_folder, tasks)
        self._outside.environment = os.environ | environment
        self._inner_ranks.environment = self._outside.environment

        earlier_paths = self._warm_start.paths if self._warm_start else []
        with ExitStack() as ranks_ends:
            description = ranks_ends.enter_context(open(memory_file(), "w+"))
            json.dump(self._setup.description(self.assignment, environment, earlier_paths), description)
            description.seek(0)
            stdin = 0 if self._setup.is_launched_here else ranks_ends.enter_context(open(os.devnull)).fileno()
            descriptors = [description.fileno(), stdin]
            for stream in (STDOUT, STDERR):
                outlet = Outlet(stream, self._setup.console, log_folder, environment)
                ranks_ends.callback(os.close, outlet.ranks_end)
                descriptors.append(outlet.ranks_end)
                self._output.follow(outlet)
            fork_server.spawn(self.assignment.process, descriptors)

    # What its watchers say.

    def hear_report(self, message: WatcherMessage) -> None:
        report = message.report
        before = self.report
        tells_steps = self.assignment.rank == 0 and message.pid not in self._inner_ranks
        is_new_step = tells_steps and report.result != before.result
        self._take(report, [report.result] if is_new_step else [])
        self._last_report.hear(report, self._host.clock.now(), is_last=message.is_last)
        if report.HasField("failure") and message.pid == self.pid:  # Other threads may keep it from exiting.
            self._note_end()
        if self._warm_start:
            self._warm_start.note(message)
            self.standby = self._warm_start.server
        if report.HasField("result") != before.HasField("result"):
            self._host.on_news()
        self._ending.look_again()

    def hear_inner_report(self, message: WatcherMessage) -> None:
        before = self._inner_ranks.result
        self._inner_ranks.hear(message, self.pid)
        result = self._inner_ranks.result
        if self.assignment.rank == 0 and result and result != before and self._is_launcher:
            self._add_results([result])
        self._ending.look_again()

    def hear_inner_hang_up(self, pid: int) -> None:
        self.look_at_memory()
        self._inner_ranks.hang_up(pid, self._watchers.finished_step)

    def hear_path(self, path: list[str]) -> None:
        if self._warm_start:
            self._warm_start.note_path(path)

    def hear_hang_up(self, *, has_lost_speaker: bool) -> None:
        if has_lost_speaker:  # The rank may live on, if it is a shell.
            self._last_report.note_hang_up()
        self._host.on_news()

    # Reporting.

    def observe(self) -> pb.ProcessState:
        observed = super().observe()
        order = self.assignment.order
        now = self._host.clock.now()

        blocked_s = 0.0
        if self._has_reporting_watcher and observed.silent_s > SILENT_S and self.exit_code is None:
            blocked_s = min(observed.silent_s, self._outside.asleep_s(self._python_pid, now))
            self._outside.look_once(self._python_pid, self._tasks)
        if self.pid:
            is_judged = self.exit_code is None and not self._working_inner_ranks
            self._standstill.follow(self._watchers.last_message if is_judged else None, self._tasks)

        offers_rendezvous = self.assignment.rank == 0 and not is_ordered_to_run(order, self._started_attempt)
        facts = ProcessFacts(
            started_attempt=self._started_attempt,
            running_s=now - self.asked_at if self.pid else 0.0,
            is_stopping=self._is_stopping,
            ended_s=self._ended_s(now),
            has_reporting_watcher=self._has_reporting_watcher,
            blocked_s=blocked_s,
            idle_s=self._standstill.idle_s,
            children=self._standstill.children,
            finished_step=self._watchers.finished_step,
            inner_ranks=self._inner_ranks.observe(order, self._tasks) if self.pid else (),
            is_launcher=self._is_launcher,
            rendezvous=self._setup.rendezvous() if offers_rendezvous else "",
        )
        state = script_state(order, observed, self._last_report.facts, facts)
        self._keeping.add_to(state.report)
        for each in (state, *(inner.state for inner in state.inner_ranks)):
            self._shortages.explain(each)
        return state

    def refuse(self, reason: str) -> None:
        super().refuse(reason)
        self._last_report.hear(self.report, self._host.clock.now(), is_last=True)

    async def read_stacks(self) -> list[pb.RankStack]:
        if self.exit_code is not None:
            raise NoStack("the rank has ended.")
        if self._working_inner_ranks:
            return await asyncio.gather(*(inner.read_stack() for inner in self._working_inner_ranks))
        message = self._watchers.last_message
        return [await self._outside.read_stack(self._python_pid, message, is_silent=self.silent_s > SILENT_S)]

    @property
    def _is_launcher(self) -> bool:
        """Whether any inner ranks speak for it, as it neither trains nor is in the job's process group itself."""
        trains = self.report.HasField("result") and self._python_pid not in self._inner_ranks
        return not (trains or self._watchers.has_speaker_a_group)

    @property
    def _working_inner_ranks(self) -> list[InnerProcess]:
        return self._inner_ranks.living if self._is_launcher else []

    @property
    def _python_pid(self) -> int:
        """The process whose watcher has last reported. If the rank is a shell, that is one below it."""
        message = self._watchers.last_message
        return message.pid if message else self.pid

    @property
    def _has_reporting_watcher(self) -> bool:
        return self._watchers.has_speaker and not self._last_report.facts.is_last

    def _ended_s(self, now: float) -> float | None:
        if self._ended_at is None:
            return None
        ended_s = now - self._ended_at
        may_say_more = self._output.is_open or self._watchers.connections > 0
        return None if may_say_more and ended_s <= _LAST_WORDS_S else ended_s

    # Ending.

    @property
    def has_succeeded(self) -> bool:
        return self.exit_code == 0 and not (self._is_stopping or self._ending.has_begun)

    @property
    def is_finishing(self) -> bool:
        return self._ending.is_saving

    def is_working(self, *, is_attached: bool) -> bool:
        """While attached, it stays until the coordinator has heard of its end, and has taken it off the node."""
        return (is_attached and self.is_wanted) or self._output.is_open or self._keeping.is_saving

    def has_ended(self, exit_code: int) -> None:
        super().has_ended(exit_code)
        self._setup.release_port()
        self._note_end()
        self._last_report.note_exit(exit_code, self._host.clock.now())
        self._scripts.note_exit(self.assignment.rank, exit_code)
        asyncio.get_running_loop().call_later(_LAST_WORDS_S, self._watchers.close)
        asyncio.get_running_loop().call_later(_LAST_WORDS_S, self._keeping.close)

    def _note_end(self) -> None:
        if self._ended_at is None:
            self._ended_at = self._host.clock.now()

    def _cancel_launch(self) -> None:
        if self._started_attempt:
            self._scripts.launcher.kill(self)

    def _end_after_saving(self) -> None:
        if not self.pid:
            self._cancel_launch()
        elif not self._ending.has_begun and self.exit_code is None:
            self._watchers.ask_about_saving()
            self._ending.end_after_saving(self._look_for_save, self._tasks)

    def _look_for_save(self) -> EndingRank | None:
        """Return None if the rank is in no state to finish a save."""
        if self._working_inner_ranks:
            return self._inner_ranks.look_for_save(self._watchers.finished_step)
        watcher = self._last_report.facts
        is_in_save = watcher.phase == Phase.SAVING
        limit_s = self._setup.job.timeouts.checkpoint_s or math.inf
        is_stuck_in_save = is_in_save and watcher.motionless_s + self.silent_s > limit_s
        if self.exit_code is not None or is_suspended(self._python_pid) or is_stuck_in_save:
            return None

        message = self._watchers.last_message
        is_saving: bool | None
        if not (message and self._has_reporting_watcher):
            is_saving = False
        elif self.silent_s > SILENT_S:  # It holds the GIL, or is starved. Its phase may have been read from outside.
            is_saving = is_in_save or message.is_saving
        else:
            is_saving = message.is_saving
        still_s = watcher.report.phase_s + self.silent_s
        return EndingRank(self._python_pid, is_saving, self._watchers.finished_step, still_s)
