"""Makes the watcher's reports. Each look is cheap, until the rank has stood still for a while."""

import time

from stageward_worker.interprocess.traffic import Traffic
from stageward_worker.script.watcher import endings
from stageward_worker.script.watcher.blind_spots import blind_spots
from stageward_worker.script.watcher.calls import Call, Calls
from stageward_worker.script.watcher.details import RankOps, Report, details, rank_ops
from stageward_worker.script.watcher.frames import SAVING, TRAINING, Stack, phase_of, users_line
from stageward_worker.script.watcher.graphs import Graphs
from stageward_worker.script.watcher.loaders.awaited import is_in_loader
from stageward_worker.script.watcher.marks import Gap
from stageward_worker.script.watcher.ops import CommOp, OpState
from stageward_worker.script.watcher.pace import Activity, Glances
from stageward_worker.script.watcher.recorders.backends import Recorders
from stageward_worker.script.watcher.recorders.flight import GLOO, RecordedOp, Status
from stageward_worker.script.watcher.steps import StepResults, Steps
from stageward_worker.script.watcher.threads import Threads
from stageward_worker.script.watcher.waits import (
    ThreadState,
    failed_in,
    find_waits,
    is_at_a_wait,
    seems_to_wait_on_host,
)

_WAITING_S = 1.0
"""The details of a rank that seems to wait are looked up after such a standstill."""
_WORKING_S = 2.5
"""Those of any other are looked up later, since that takes the GIL, which a rank that works would miss."""
_SETTLING_S = 0.5
"""A group that has only just been made may not have its reader yet."""
_UNWINDING_S = 3.0
"""A rank that fails this soon after a wait is taken to have failed in it."""


class _Unchanged:
    """Tells for how long something has had the same value."""

    def __init__(self) -> None:
        self._value: object = None
        self._since = 0.0

    def seconds(self, value: object, now: float) -> float:
        if value != self._value:
            self._value = value
            self._since = now
        return now - self._since


class RankObserver:
    """Compares each look at the rank with the last. `now` leaves out any time in which the rank was stopped."""

    def __init__(self, calls: Calls, steps: Steps, graphs: Graphs) -> None:
        self._calls = calls
        self._groups = calls.groups
        self._steps = steps
        self._graphs = graphs
        calls.frameworks.journal.steps = steps
        self._results = StepResults(steps)
        self._threads = Threads(calls)
        self._traffic = Traffic()
        self.recorders = Recorders(calls.groups)
        self.glances = Glances(steps, self._glance)

        self._same_progress = _Unchanged()
        self._same_main_stack = _Unchanged()
        self._same_lines = _Unchanged()
        self._same_phase = _Unchanged()
        self._same_traffic = _Unchanged()
        self._same_warnings = _Unchanged()

        self._changes = 0
        self._traffic_changes = 0
        self._entries: dict[str, list[RecordedOp]] | None = None
        """The recorders' entries, once they have been read in this standstill."""
        self._finished: object = None
        """What the recorders had seen to finish at the last look."""
        self._late_ends = 0
        """How often an op has been seen to finish after the entries were read."""
        self._last_wait: Report = {}
        """The length and the time-out of the last wait that was seen."""
        self._last_wait_at = -_UNWINDING_S

    def look(self, now: float) -> Report:
        statuses = self.recorders.statuses()
        still_s = self._same_progress.seconds(self._progress(statuses), now)
        if not still_s:
            self._entries = None
            self._changes += 1

        threads = self._threads.look(at_all=still_s > _WAITING_S / 2)
        main = threads[0]
        is_gloo_busy = statuses.get(GLOO, Status()).is_busy
        seems_waiting = seems_to_wait_on_host(main, is_gloo_busy=is_gloo_busy) or self._seems_to_wait_on_gpu(statuses)
        lines = [_lines_of(thread.stack) for thread in threads]
        motionless_s = min(still_s, self._same_lines.seconds(lines, now))
        standing_s = min(still_s, self._same_main_stack.seconds(main.stack, now))

        report = self._basics(main.stack)
        report["phase_s"] = still_s
        report["pace"] = self.glances.totals() | {"has_transfers": bool(self._calls.last)}
        warnings = list(dict.fromkeys(blind_spots(self._calls, statuses)))
        if self._same_warnings.seconds(warnings, now) > _SETTLING_S:
            report["warnings"] = warnings

        is_gpu_behind = any(stream.is_behind() for stream in self._calls.marks.streams())
        may_be_waiting = seems_waiting or is_gpu_behind or self._entries is not None
        if still_s > (_WAITING_S if may_be_waiting else _WORKING_S):
            self._add_details(report, threads, now, standing_s)
            report["script"]["motionless_s"] = motionless_s
        elif seems_waiting:
            report["waiting_in"] = {"purpose": "other ranks", "age_s": standing_s}
        return report

    def last_look(self, *, is_aborting: bool) -> Report:
        """Return the report of a rank that is about to exit."""
        error = endings.uncaught()
        main = self._threads.look(at_all=False)[0]
        if error:
            stack = error.stack
        elif is_aborting:
            stack = main.stack
        else:
            stack = self._groups.left_at

        # A script may also catch the error of a call, and then exit.
        failed_call, failed_calls_error = self._calls.recent_failure()
        link_error = error.link_error if error else endings.link_error(failed_calls_error)
        has_failed = error or is_aborting or link_error or self._groups.exits_with_error

        report = self._basics(stack)
        ops = rank_ops(self._calls, self.recorders, self.recorders.entries())
        awaited: list[CommOp] = []
        if link_error:
            awaited = ops.on_gpu.needed or failed_in(self._calls, ops.all, failed_call)
        elif is_aborting:
            awaited = self._aborted_in(ops, main.call)
        report["script"] |= details(self._calls, ops, awaited, [stack])
        report["script"] |= {"has_left": not has_failed, "aborted": is_aborting}
        if (link_error or is_aborting) and time.monotonic() - self._last_wait_at < _UNWINDING_S:
            report["script"] |= self._last_wait
        report["link_error"] = link_error
        if error:
            report["failure"] = error.failure
        return report

    def is_saving(self) -> bool:
        """Whether any thread saves, and waits neither for other ranks nor for something to save."""
        main, *others = self._threads.look(at_all=True)
        working = [main, *(thread for thread in others if not _is_idle(thread.stack))]
        return any(not thread.call and phase_of(thread.stack) == SAVING for thread in working)

    def _glance(self) -> Activity | None:
        """Say what the main thread or its GPU is doing now. Unlike a look, this is compared with nothing earlier."""
        main = self._threads.glance()
        gloo = self.recorders.readers.get(GLOO)
        is_gloo_busy = gloo is not None and is_at_a_wait(main.stack) and gloo.status().is_busy
        if seems_to_wait_on_host(main, is_gloo_busy=is_gloo_busy):
            return Activity.WAITING
        has_gpu = bool(self._calls.newest_on_gpu)
        if has_gpu and self._seems_to_wait_on_gpu(self.recorders.statuses()):
            return Activity.WAITING
        if phase_of(main.stack) != TRAINING:
            return Activity.WAITING  # A rank that saves or evaluates for the others is no straggler.
        if any(stream.is_behind() for stream in self._calls.marks.streams()):
            return Activity.ON_GPU
        return Activity.LOADING if is_in_loader(main.stack) else None

    def _aborted_in(self, ops: RankOps, main_call: Call | None) -> list[CommOp]:
        """Return the ops that may have made C++ code abort the process."""
        if ops.on_gpu.needed:
            return ops.on_gpu.needed
        if main_call and main_call.is_transfer:
            return failed_in(self._calls, ops.all, main_call)
        return [op for op in ops.all if op.state is OpState.PENDING]

    def _progress(self, statuses: dict[str, Status]) -> object:
        """Return something that changes whenever the rank moves.

        NCCL's recorder learns up to a second late that an op has finished, so that counts only once entries are read.
        """
        finished = [status.finished for status in statuses.values()]
        if self._entries is not None and finished != self._finished:
            self._late_ends += 1
        self._finished = finished
        issued = [status.issued for status in statuses.values()]
        passed = [stream.passed() for stream in self._calls.marks.streams()]
        counts = self._calls.count, self._groups.changes, self._graphs.replays, self._late_ends
        return counts, self._steps.last, statuses.get(GLOO), issued, passed

    def _seems_to_wait_on_gpu(self, statuses: dict[str, Status]) -> bool:
        """Guess cheaply. The marks tell, unless the streams have passed them all and the last op has no end marked."""
        streams = self._calls.marks.streams()
        newest = self._calls.newest_on_gpu
        if any(stream.is_behind() for stream in streams):
            return any(stream.next_gap() is not Gap.WORK for stream in streams)
        if any(call.on_gpu for call in list(self._calls.inside.values())):
            return True
        is_busy = any(status.is_busy for backend, status in statuses.items() if backend != GLOO)
        has_newest_ended = newest and newest.end and self._calls.sees_all
        return is_busy and not has_newest_ended and self._threads.is_main_standing()

    def _basics(self, stack: Stack) -> Report:
        """Return the fields that every report has."""
        script: Report = {
            "watched": True,
            "has_left": self._groups.has_left,
            "timeout_s": self._groups.timeout_s,
        }
        line = users_line(stack)
        if line:
            script["place"] = {"file": line.file, "line": line.line}
        return {"phase": TRAINING, "changes": self._changes, "script": script} | self._results.report_fields()

    def _add_details(self, report: Report, threads: list[ThreadState], now: float, standing_s: float) -> None:
        """Add the fields that a report has only at a standstill."""
        if self._entries is None:
            self._entries = self.recorders.entries()
            self._traffic.watch_all_sockets()
            self._traffic_changes += 1
        if self._traffic.has_moved():
            self._traffic_changes += 1
        report["quiet_s"] = self._same_traffic.seconds(self._traffic_changes, now)
        report["resending"] = self._traffic.is_resending

        ops = rank_ops(self._calls, self.recorders, self._entries)
        waiting = find_waits(threads, self._calls, ops.on_gloo, ops.on_gpu)
        stacks = [thread.stack for thread in threads]
        report["phase"] = _phase_of_all(stacks, by_names=True)
        report["is_phase_of_other_thread"] = report["phase"] != phase_of(stacks[0]) and not threads[0].is_parked
        in_phase_s = self._same_phase.seconds((report["phase"], self._changes), now)
        report["script"] |= details(self._calls, ops, waiting.ops, stacks)
        report["script"] |= {
            "may_act": waiting.may_act,
            "may_be_computing": waiting.may_be_computing,
            "keeps_to_one_stream": bool(self._steps.first) and len(self._calls.marks.streams()) == 1,
            "sure_phase": _phase_of_all(stacks, by_names=False),
            "working_s": min(report["phase_s"], in_phase_s + _WORKING_S),
        }
        if waiting.ops:
            self._last_wait = {"waiting_s": standing_s, "timeout_s": self._time_out_s(waiting.ops, threads)}
            self._last_wait_at = time.monotonic()
            report["script"] |= self._last_wait
            report["waiting_in"] = {"purpose": waiting.ops[0].name, "age_s": standing_s}

    def _time_out_s(self, awaited: list[CommOp], threads: list[ThreadState]) -> float:
        """Return the groups' time-out that limits this wait, or 0 if none is known to."""
        # No group's time-out limits NCCL's connecting, or the making of a group.
        is_connecting = any(op.connecting and op.lane != GLOO for op in awaited)
        has_own_time_out = any(thread.call and thread.call.has_time_out for thread in threads)
        if is_connecting or has_own_time_out:
            return 0.0
        return self._groups.longest_time_out_s(op.group for op in awaited)


def _lines_of(stack: Stack) -> list[tuple[str, str, int]]:
    return [(frame.file, frame.function, frame.line) for frame in stack]


def _phase_of_all(stacks: list[Stack], *, by_names: bool) -> str:
    """Return the first phase that is not training, since the main thread may only wait for one that saves."""
    for stack in stacks:
        phase = phase_of(stack, by_names=by_names)
        if phase != TRAINING:
            return phase
    return TRAINING


def _is_idle(stack: Stack) -> bool:
    return not stack or stack[0].file.endswith(("/threading.py", "/queue.py", "/selectors.py"))
