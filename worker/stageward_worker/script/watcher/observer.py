"""Makes the watcher's reports. Each look is cheap, until the rank has stood still for a while."""

import time
from typing import Any

from stageward_worker.script.watcher import endings
from stageward_worker.script.watcher.calls import Calls
from stageward_worker.script.watcher.flight import Entry, FlightRecorder, has_pending
from stageward_worker.script.watcher.frames import SAVING, Stack, format_stack, in_torch, phase_of, users_line
from stageward_worker.script.watcher.ops import Op, all_ops, group_name
from stageward_worker.script.watcher.steps import Steps
from stageward_worker.script.watcher.threads import Threads
from stageward_worker.script.watcher.time_outs import longest_time_out_s
from stageward_worker.script.watcher.waits import ThreadState, failed_in, find_waits, seems_to_wait
from stageward_worker.traffic import Traffic

Report = dict[str, Any]

_WAITING_S, _WORKING_S = 1.0, 2.5
"""After such a standstill the details are looked up. That takes the GIL, which only a rank that works would miss."""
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

    def __init__(self, calls: Calls, steps: Steps) -> None:
        self._calls, self._steps, self._threads = calls, steps, Threads(calls)
        self.flight: FlightRecorder | None = None
        self._traffic = Traffic()
        self._still, self._wait, self._phase, self._line, self._quiet = (_Lasting() for _ in range(5))
        self._entries: dict[str, list[Entry]] | None = None
        """The recorder's entries, once they have been read in this standstill."""
        self._changes = self._bytes_moved = self._samples = self._waiting_samples = 0
        self._told_step: tuple[int, float] | None = None
        self._began_at, self._result = time.monotonic(), dict[str, Any]()
        self._last_wait: tuple[float, Report] = -_UNWINDING_S, {}
        """When the rank was last seen to wait, with the length and the time-out of that wait."""

    def look(self, now: float) -> Report:
        status = self.flight.status() if self.flight else {}
        still_s = self._still.seconds((self._calls.count, self._steps.last, status), now)
        if not still_s:
            self._entries, self._changes = None, self._changes + 1
        threads = self._threads.look(at_all=still_s > _WAITING_S / 2)
        main = threads[0]
        seems_waiting = seems_to_wait(main, on_gloo=has_pending(status, "gloo"), on_nccl=has_pending(status, "nccl"))
        self._samples, self._waiting_samples = self._samples + 1, self._waiting_samples + seems_waiting
        stacks = [thread.stack for thread in threads]
        motionless_s = min(still_s, self._line.seconds([[frame[:3] for frame in stack] for stack in stacks], now))
        standing_s = min(still_s, self._wait.seconds(main.stack, now))

        report: Report = self._basics(main.stack) | {"phase_s": still_s}
        if seems_waiting:
            report["waiting_in"] = {"purpose": "other ranks", "age_s": standing_s}
        if still_s > (_WAITING_S if seems_waiting or self._entries is not None else _WORKING_S):
            self._add_details(report, threads, now, standing_s)
            report["script"]["motionless_s"] = motionless_s
        return report

    def last_look(self, *, is_aborting: bool) -> Report:
        """The report of a rank that is about to exit."""
        calls, error, main = self._calls, endings.uncaught(), self._threads.look(at_all=False)[0]
        stack = error.stack if error else main.stack if is_aborting else calls.left_at
        report = self._basics(stack)
        ops = all_ops(calls, self.flight.entries() if self.flight else {})
        failed_call, text, count = calls.failed or (None, "", 0)
        # A script may catch the error, and exit. Only its last few calls can be to blame for that.
        caught = endings.link_error(text) if calls.count - count <= 2 and not error else ""
        awaited: list[Op] = []
        if link_error := caught or (error.link_error if error else ""):
            awaited = failed_in(calls, ops, failed_call if calls.count - count <= 2 else None)
        elif is_aborting:
            is_in_transfer = main.call and main.call.form
            awaited = failed_in(calls, ops, main.call) if is_in_transfer else [op for op in ops if _is_pending(op)]
        report["script"] |= self._details(ops, awaited, [stack])
        report["script"] |= {"has_left": not (error or is_aborting or caught), "aborted": is_aborting}
        waited_at, wait = self._last_wait
        if (link_error or is_aborting) and time.monotonic() - waited_at < _UNWINDING_S:
            report["script"] |= wait
        return report | {"link_error": link_error} | ({"failure": error.failure} if error else {})

    def is_saving(self) -> bool:
        """Whether any thread saves, and waits neither for other ranks nor for something to save."""
        main, *others = self._threads.look(at_all=True)
        working = [main, *(thread for thread in others if not _is_idle(thread.stack))]
        return any(not thread.call and phase_of(thread.stack) == SAVING for thread in working)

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
            "has_left": self._calls.has_left,
            "timeout_s": self._calls.timeout_s,
        }
        report = {"phase": "training", "changes": self._changes, "script": script}
        if line := users_line(stack):
            report["script"] = script | {"place": {"file": line.file, "line": line.line}}
        if step:
            report |= {"step": step + 1, "result": self._result, "resumed_step": self._steps.resumed_after}
        return report

    def _add_details(self, report: Report, threads: list[ThreadState], now: float, standing_s: float) -> None:
        if self._entries is None:
            self._entries = self.flight.entries() if self.flight else {}
            self._traffic.watch_all_sockets()
            self._bytes_moved += 1
        self._bytes_moved += self._traffic.has_moved()
        ops = all_ops(self._calls, self._entries)
        awaited, may_act = find_waits(threads, self._calls, ops)
        stacks = [thread.stack for thread in threads]
        phase = _phase_of_all(stacks, by_names=True)
        working_s = self._phase.seconds((phase, self._changes), now)
        report.pop("waiting_in", None)
        report |= {"phase": phase, "quiet_s": self._quiet.seconds(self._bytes_moved, now)}
        report["resending"] = self._traffic.is_resending
        report["script"] |= self._details(ops, awaited, stacks) | {"may_act": may_act}
        report["script"]["sure_phase"] = _phase_of_all(stacks, by_names=False)
        report["script"]["waiting_s"] = standing_s if awaited else 0.0
        report["script"]["working_s"] = min(report["phase_s"], working_s + _WORKING_S)
        if awaited:
            report["waiting_in"] = {"purpose": awaited[0]["name"], "age_s": standing_s}
            is_joining = any(not op.get("number") for op in awaited)
            has_own = is_joining or any(thread.call and thread.call.has_time_out for thread in threads)
            timeout_s = 0.0 if has_own else longest_time_out_s(map(group_name, awaited))
            report["script"]["timeout_s"] = timeout_s
            self._last_wait = time.monotonic(), {"waiting_s": standing_s, "timeout_s": timeout_s}

    def _details(self, ops: list[Op], awaited: list[Op], stacks: list[Stack]) -> Report:
        def identity(op: Op) -> tuple[object, ...]:
            return op["group"], op.get("number"), op.get("kind"), op.get("kind") and op["peer"], op.get("tag")

        marked = {identity(op): op | {"waited": True} for op in awaited}
        ops = [*marked.values(), *(op for op in ops if identity(op) not in marked)]
        groups = {op["group"]: self._describe_group(op) for op in ops if op.get("waited") or _is_pending(op)}
        files = (in_torch(frame.file) for stack in stacks for frame in stack)
        return {
            "detailed": True,
            "ops": [{key: value for key, value in op.items() if key != "members"} for op in ops],
            "groups": groups,
            "stack": "\n  Another thread:\n".join(map(format_stack, stacks)),
            "in_schedule": any(file.startswith("distributed/pipelining/") for file in files),
        }

    def _describe_group(self, op: Op) -> Report:
        name = group_name(op)
        members, description = self._calls.groups.get(name, (op.get("members", []), ""))
        if name == "0":
            return {"title": "the default group"}
        if not members:
            return {"title": f"group {name[:8]}" if name else "a group without a name", "members_unknown": True}
        label = name[:8] if description in ("", "undefined") else description
        listed = ", ".join(map(str, members[:8])) + ", ..." * (len(members) > 8)
        return {"title": f"group {label} of ranks {listed}", "members": members}


def _phase_of_all(stacks: list[Stack], *, by_names: bool) -> str:
    """A thread that the main one waits for, or that saves beside it, says more than the main one itself."""
    phases = (phase_of(stack, by_names=by_names) for stack in stacks)
    return next((phase for phase in phases if phase != "training"), "training")


def _is_idle(stack: Stack) -> bool:
    return not stack or stack[0].file.endswith(("/threading.py", "/queue.py", "/selectors.py"))


def _is_pending(op: Op) -> bool:
    return op.get("state") == "PENDING"
