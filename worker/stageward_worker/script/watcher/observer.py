"""Makes the watcher's reports. Each look is cheap, until the rank has stood still for a while."""

import time
from typing import Any

from stageward_worker.interprocess.traffic import Traffic
from stageward_worker.script.watcher import endings
from stageward_worker.script.watcher.blind_spots import blind_spots
from stageward_worker.script.watcher.calls import Calls
from stageward_worker.script.watcher.details import Report, details, rank_ops
from stageward_worker.script.watcher.frames import SAVING, Stack, phase_of, users_line
from stageward_worker.script.watcher.graphs import Graphs
from stageward_worker.script.watcher.marks import Gap
from stageward_worker.script.watcher.ops import CommOp, OpState
from stageward_worker.script.watcher.recorders.backends import Recorders
from stageward_worker.script.watcher.recorders.flight import GLOO, RecordedOp, Status
from stageward_worker.script.watcher.steps import Steps
from stageward_worker.script.watcher.threads import Threads
from stageward_worker.script.watcher.waits import ThreadState, failed_in, find_waits, seems_to_wait_on_host

_WAITING_S, _WORKING_S = 1.0, 2.5
"""After such a standstill the details are looked up. That takes the GIL, which only a rank that works would miss."""
_SETTLING_S = 0.5
"""A group that has only just been made may not have its reader yet."""
_UNWINDING_S = 3.0
"""A rank that fails this soon after a wait is taken to have failed in it."""


class _Lasting:
    """Tells for how long something has had the same value."""

    def __init__(self) -> None:
        self._value: object = None
        self._since = 0.0

    def seconds(self, value: object, now: float) -> float:
        if value != self._value:
            self._value, self._since = value, now
        return now - self._since


class RankObserver:
    """Compares each look at the rank with the last. `now` leaves out any time in which the rank was stopped."""

    def __init__(self, calls: Calls, steps: Steps, graphs: Graphs) -> None:
        self._calls, self._groups, self._steps, self._graphs = calls, calls.groups, steps, graphs
        self._threads = Threads(calls)
        self.recorders = Recorders(calls.groups)
        self._finished: object = None
        """What the recorders had seen to finish when their entries were read."""
        self._late_ends = 0
        self._unwatched = _Lasting()
        self._traffic = Traffic()
        self._still, self._wait, self._phase, self._line, self._quiet = (_Lasting() for _ in range(5))
        self._entries: dict[str, list[RecordedOp]] | None = None
        """The recorder's entries, once they have been read in this standstill."""
        self._changes = self._bytes_moved = self._samples = self._waiting_samples = 0
        self._told_step: tuple[int, float] | None = None
        self._began_at, self._result = time.monotonic(), dict[str, Any]()
        self._last_wait: tuple[float, Report] = -_UNWINDING_S, {}
        """When the rank was last seen to wait, with the length and the time-out of that wait."""

    def look(self, now: float) -> Report:
        statuses = self.recorders.statuses()
        still_s = self._still.seconds(self._progress(statuses), now)
        if not still_s:
            self._entries, self._changes = None, self._changes + 1
        threads = self._threads.look(at_all=still_s > _WAITING_S / 2)
        main = threads[0]
        is_gloo_busy = statuses.get(GLOO, Status()).is_busy
        seems_waiting = seems_to_wait_on_host(main, is_gloo_busy=is_gloo_busy) or self._seems_to_wait_on_gpu(statuses)
        self._samples, self._waiting_samples = self._samples + 1, self._waiting_samples + seems_waiting
        stacks = [thread.stack for thread in threads]
        motionless_s = min(still_s, self._line.seconds([[frame[:3] for frame in stack] for stack in stacks], now))
        standing_s = min(still_s, self._wait.seconds(main.stack, now))

        report: Report = self._basics(main.stack) | {"phase_s": still_s}
        unwatched = list(dict.fromkeys(blind_spots(self._calls, statuses)))
        if self._unwatched.seconds(unwatched, now) > _SETTLING_S:
            report["warnings"] = unwatched
        if seems_waiting:
            report["waiting_in"] = {"purpose": "other ranks", "age_s": standing_s}
        is_gpu_behind = any(stream.is_behind() for stream in self._calls.marks.streams())
        if still_s > (_WAITING_S if seems_waiting or is_gpu_behind or self._entries is not None else _WORKING_S):
            self._add_details(report, threads, now, standing_s)
            report["script"]["motionless_s"] = motionless_s
        return report

    def last_look(self, *, is_aborting: bool) -> Report:
        """The report of a rank that is about to exit."""
        calls, error, main = self._calls, endings.uncaught(), self._threads.look(at_all=False)[0]
        stack = error.stack if error else main.stack if is_aborting else self._groups.left_at
        report = self._basics(stack)
        ops = rank_ops(calls, self.recorders, self.recorders.entries())
        failed_call, text, count = calls.failed or (None, "", 0)
        # A script may catch the error, and exit. Only its last few calls can be to blame for that.
        caught = endings.link_error(text) if calls.count - count <= 2 and not error else ""
        link_error = caught or (error.link_error if error else "")
        awaited: list[CommOp] = []
        if (link_error or is_aborting) and ops.on_gpu.needed:
            awaited = ops.on_gpu.needed
        elif link_error:
            awaited = failed_in(calls, ops.all, failed_call if calls.count - count <= 2 else None)
        elif is_aborting and main.call and main.call.form:
            awaited = failed_in(calls, ops.all, main.call)
        elif is_aborting:
            awaited = [op for op in ops.all if op.state is OpState.PENDING]
        report["script"] |= details(self._groups, ops, awaited, [stack])
        has_failed = error or is_aborting or caught or self._groups.exits_with_error
        report["script"] |= {"has_left": not has_failed, "aborted": is_aborting}
        waited_at, wait = self._last_wait
        if (link_error or is_aborting) and time.monotonic() - waited_at < _UNWINDING_S:
            report["script"] |= wait
        return report | {"link_error": link_error} | ({"failure": error.failure} if error else {})

    def is_saving(self) -> bool:
        """Whether any thread saves, and waits neither for other ranks nor for something to save."""
        main, *others = self._threads.look(at_all=True)
        working = [main, *(thread for thread in others if not _is_idle(thread.stack))]
        return any(not thread.call and phase_of(thread.stack) == SAVING for thread in working)

    def _progress(self, statuses: dict[str, Status]) -> object:
        """Return something that changes whenever the rank moves.

        NCCL's recorder learns up to a second late that an op has finished, so that counts only once entries are read.
        """
        finished = [status.finished for status in statuses.values()]
        self._late_ends += self._entries is not None and finished != self._finished
        self._finished = finished
        issued = [status.issued for status in statuses.values()]
        passed = [stream.passed() for stream in self._calls.marks.streams()]
        counts = self._calls.count, self._groups.changes, self._graphs.replays, self._late_ends
        return counts, self._steps.last, statuses.get(GLOO), issued, passed

    def _seems_to_wait_on_gpu(self, statuses: dict[str, Status]) -> bool:
        """A cheap guess. The marks tell, unless the streams have passed them all and the last op has no end marked."""
        streams, newest = self._calls.marks.streams(), self._calls.newest_on_gpu
        if any(stream.is_behind() for stream in streams):
            return any(stream.next_gap() is not Gap.WORK for stream in streams)
        if any(call.on_gpu for call in list(self._calls.inside.values())):
            return True
        is_busy = any(status.is_busy for backend, status in statuses.items() if backend != GLOO)
        is_over = newest and newest.end and self._calls.sees_all
        return is_busy and not is_over and self._threads.is_main_standing()

    def _basics(self, stack: Stack) -> Report:
        step, stepped_at = last = self._steps.last
        if step and last != self._told_step:
            # The first step is timed from the start of the process, and is left out of the mean if it can be.
            earlier = (self._told_step, self._steps.first, (step - 1, self._began_at))
            before, then = next(each for each in earlier if each and each[0] < step)
            self._told_step = last
            self._result = {"commit": {"step": step}, "seconds": (stepped_at - then) / (step - before)}
        script = {
            "watched": True,
            "samples": self._samples,
            "waiting_samples": self._waiting_samples,
            "has_left": self._groups.has_left,
            "timeout_s": self._groups.timeout_s,
        }
        report = {"phase": "training", "changes": self._changes, "script": script}
        if line := users_line(stack):
            report["script"] = script | {"place": {"file": line.file, "line": line.line}}
        if step:
            report |= {"step": step + 1, "result": self._result, "resumed_step": self._steps.resumed_after}
        return report

    def _add_details(self, report: Report, threads: list[ThreadState], now: float, standing_s: float) -> None:
        if self._entries is None:
            self._entries = self.recorders.entries()
            self._traffic.watch_all_sockets()
            self._bytes_moved += 1
        self._bytes_moved += self._traffic.has_moved()
        ops = rank_ops(self._calls, self.recorders, self._entries)
        awaited, may_act, may_be_computing = find_waits(threads, self._calls, ops.on_gloo, ops.on_gpu)
        stacks = [thread.stack for thread in threads]
        phase = _phase_of_all(stacks, by_names=True)
        working_s = self._phase.seconds((phase, self._changes), now)
        report.pop("waiting_in", None)
        report |= {"phase": phase, "quiet_s": self._quiet.seconds(self._bytes_moved, now)}
        report["resending"] = self._traffic.is_resending
        report["script"] |= details(self._groups, ops, awaited, stacks) | {"may_act": may_act}
        report["script"]["may_be_computing"] = may_be_computing
        report["script"]["keeps_to_one_stream"] = bool(self._steps.first) and len(self._calls.marks.streams()) == 1
        report["script"]["sure_phase"] = _phase_of_all(stacks, by_names=False)
        report["script"]["waiting_s"] = standing_s if awaited else 0.0
        report["script"]["working_s"] = min(report["phase_s"], working_s + _WORKING_S)
        if awaited:
            report["waiting_in"] = {"purpose": awaited[0].name, "age_s": standing_s}
            # No group's time-out limits NCCL's connecting, or the making of a group.
            has_own = any(op.connecting and op.lane != GLOO for op in awaited)
            has_own |= any(bool(thread.call and thread.call.has_time_out) for thread in threads)
            timeout_s = 0.0 if has_own else self._groups.longest_time_out_s(op.group for op in awaited)
            report["script"]["timeout_s"] = timeout_s
            self._last_wait = time.monotonic(), {"waiting_s": standing_s, "timeout_s": timeout_s}


def _phase_of_all(stacks: list[Stack], *, by_names: bool) -> str:
    """A thread that the main one waits for, or that saves beside it, says more than the main one itself."""
    phases = (phase_of(stack, by_names=by_names) for stack in stacks)
    return next((phase for phase in phases if phase != "training"), "training")


def _is_idle(stack: Stack) -> bool:
    return not stack or stack[0].file.endswith(("/threading.py", "/queue.py", "/selectors.py"))
