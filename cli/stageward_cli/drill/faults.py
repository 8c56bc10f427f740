"""Draws the trials: which faults, on which ranks and nodes, and at which moments."""

import os
import random
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import Any

from stageward.plans.builtin_schedules import make_schedule
from stageward.plans.plan import Entry, Plan
from stageward_cli.drill.endings import draw_ending
from stageward_cli.drill.script_faults import draw_script_trial
from stageward_cli.drill.testbed import COORDINATOR
from stageward_cli.drill.trials import COMPUTE_LIMIT_S, MICROBATCHES, NODES, STEPS, Blame, Event, Run, Shape, Trial

KINDS = (
    "stuck_transfer",
    "rank_died",
    "rank_frozen",
    "stuck_compute",
    "workload_error",
    "deadlock",
    "overlapping",
    "power_cut",
    "ending",
    "full_disk",
    "script",
)
SLOW_KINDS = ("node_lost", "straggler", "bad_node", "bad_link", "script_nodes")
"""These take ten seconds each, so they come less often."""
_MOMENTS = {
    "rank_died": ("transfer", "optimizer", "save", "recovery", "forward", "backward"),
    "rank_frozen": ("transfer", "optimizer", "save", "recovery", "forward", "backward"),
    "stuck_compute": ("forward", "backward", "optimizer", "save", "eval", "data"),
    "workload_error": ("forward", "backward", "optimizer", "eval", "data"),
}
_HARM = {"rank_died": "kill", "rank_frozen": "freeze", "stuck_compute": "hang", "workload_error": "raise"}
_OUTAGE_S, _SLOW_S, _FULL_S = 2, 6, 1.5
_FIRST_STEP = 3
"""The rehearsal asks for the data of earlier ones too."""


def draw_trials(count: int, seed: int, kinds: Sequence[str]) -> Iterator[Trial]:
    """Yield `count` trials that take the kinds in turn. The same seed gives the same trials.

    Some also get a harmless pause, shorter than the compute timeout, which must not cause an incident.
    """
    pick = random.Random(seed)
    usual = [kind for kind in kinds if kind in KINDS]
    for _, kind in zip(range(count), cycle([*kinds, *usual * 2]), strict=False):
        if kind.startswith("script"):
            yield draw_script_trial(kind, pick)
            continue
        most_ranks = len(NODES) - (kind in SLOW_KINDS)  # One node is the spare.
        shape = Shape(pick.randint(2, most_ranks), pick.choice(("1f1b", "gpipe", "interleaved", "zbv")))
        draw = _Draw(kind, shape, pick.randrange(shape.ranks), pick.randint(_FIRST_STEP, STEPS - 2), pick)
        trial = draw.rank_fault() if kind in _HARM else getattr(draw, kind)()
        if trial.can_take_a_pause and pick.random() < 0.3:
            harmless = {"do": pick.choice(("sleep", "hold_gil")), "seconds": pick.uniform(0.5, COMPUTE_LIMIT_S - 1)}
            where = {"at": pick.choice(("forward", "backward", "optimizer")), "rank": pick.randrange(trial.shape.ranks)}
            trial.events.append(harmless | where | {"step": pick.randint(2, STEPS)})
        yield trial


@dataclass
class _Draw:
    """Makes a trial of one kind, in the method of that name. `rank` and `step` are where its first fault goes."""

    kind: str
    shape: Shape
    rank: int
    step: int
    pick: random.Random

    def rank_fault(self) -> Trial:
        moment = self.pick.choice(_MOMENTS[self.kind])
        rank = 0 if moment == "data" else self.rank
        event = self._event(moment, _HARM[self.kind], rank) | {"delay_s": self.pick.uniform(0, 0.02)}
        blames = [Blame(self.kind, rank)]
        if moment == "recovery":
            events = [event | {"step": 0}, self._event("forward", "kill", rank)]
            return self._trial(moment, [Blame("rank_died", rank), *blames], events)
        if self.kind == "workload_error" and moment in ("forward", "backward") and self.pick.random() < 0.5:
            return self._trial(f"NaN in {moment}", blames, [event | {"do": "nan"}])
        return self._trial(moment, blames, [event], message_mb=16 * (moment == "transfer"))

    def stuck_transfer(self) -> Trial:
        blames, faults = [Blame(self.kind, self.rank)], [self._stuck_receive()]
        if self.pick.random() < 0.15:
            hog = self._event("optimizer", "hog_gil", self.rank) | {"step": self.step - 1, "seconds": 10}
            # An op lets go of the GIL many times, and each time has to wait for it.
            return self._trial("GIL held", blames, [self._mark(), hog], faults=faults, has_short_limits=False)
        return self._trial("step", blames, [self._mark()], faults=faults, message_mb=self.pick.choice((0, 16)))

    def deadlock(self) -> Trial:
        faults, plan = [{"kind": "one_queue", "step": self.step}], _both_send_first(self.shape.ranks)
        self.shape = replace(self.shape, schedule="1f1b")
        return self._trial("step", [Blame(self.kind, None)], [self._mark()], faults=faults, plan=plan)

    def straggler(self) -> Trial:
        self.shape, self.step = Shape(self.shape.ranks, "1f1b", steps=16), _FIRST_STEP
        slowness = self._event("forward", "sleep", self.rank) | {"seconds": 0.12, "times": 0}
        return self._trial("slow rank", [Blame(self.kind, self.rank)], [self._mark(), slowness], can_take_a_pause=False)

    def overlapping(self) -> Trial:
        pick, rank = self.pick, self.rank
        other = pick.choice([each for each in range(self.shape.ranks) if each != rank])
        match moment := pick.choice(("killed at once", "kill in a hang", "kill in a stuck receive", "two", "again")):
            case "killed at once":
                victims = pick.sample(range(self.shape.ranks), pick.randint(2, self.shape.ranks))
                events, strike = self._killing(victims)
                blames = [Blame("rank_died", victim) for victim in victims]
                return self._trial(moment, blames, events, strike=strike, most_recoveries=1)
            case "kill in a hang":
                events, strike = self._killing([other], after_s=1)
                blames = [Blame("rank_died", other), Blame("stuck_compute", rank)]
                events.append(self._event("forward", "hang", rank))
                return self._trial(moment, blames, events, strike=strike, message_mb=2)
            case "kill in a stuck receive":
                events, strike = self._killing([other], after_s=pick.uniform(0, 1))
                blames = [Blame("rank_died", other), Blame("stuck_transfer", rank)]
                return self._trial(moment, blames, events, strike=strike, faults=[self._stuck_receive()])
            case "two":
                kinds = {rank: pick.choice(list(_HARM)), other: pick.choice(list(_HARM))}
                events = [self._event("optimizer", _HARM[kind], victim) for victim, kind in kinds.items()]
                blames = [Blame(kind, victim, may_be_hidden=kind == "workload_error") for victim, kind in kinds.items()]
                return self._trial(moment, blames, events)
        events = [self._event("forward", "kill", rank), self._event("backward", "hang", rank) | {"step": 0, "life": 1}]
        return self._trial(moment, [Blame("rank_died", rank), Blame("stuck_compute", rank)], events)

    def power_cut(self) -> Trial:
        """The job is lost without saving, and is submitted again as it was."""
        damages, seed = self.pick.random() < 0.5, self.pick.random()

        def strike(run: Run) -> None:
            run.client.delete(run.id, force=True)
            if damages and (saved := sorted(Path(run.job["output"]).glob("checkpoints/*"))):
                _flip_a_bit(saved[-1], random.Random(seed))
                run.alerts.add("checkpoint_damaged")
            run.release()
            run.id = run.client.submit(run.job)["id"]

        self.step += 2
        return self._trial("damaged" if damages else "sound", [], [self._mark("hang")], strike=strike)

    def ending(self) -> Trial:
        return draw_ending(self.shape, self.rank, self.step, self.pick)

    def full_disk(self) -> Trial:
        full = self._event("optimizer", "fill_disk", self.rank) | {"step": 3, "seconds": _FULL_S}
        # The workload could not write a pause's marker.
        return self._trial("save", [], [full], alerts=("checkpoint_failed",), can_take_a_pause=False)

    def node_lost(self) -> Trial:
        node, moment = NODES[self.rank], self.pick.choice(("killed", "killed", "with a rank", "with the coordinator"))
        victims = [(self.rank + 1) % self.shape.ranks] if moment == "with a rank" else []
        events, kill_ranks = self._killing(victims)

        def strike(run: Run) -> None:
            if moment == "with the coordinator":
                run.testbed.kill(COORDINATOR)
                run.testbed.start(COORDINATOR)
            run.testbed.kill(node)
            kill_ranks(run)

        blames = [Blame(self.kind, self.rank), *(Blame("rank_died", victim) for victim in victims)]
        return self._trial(moment, blames, events, strike=strike, needs_nodes=True)

    def bad_node(self) -> Trial:
        dying = self._event(self.pick.choice(("forward", "optimizer")), "kill", self.rank) | {"times": 3}
        expected: dict[str, Any] = {"alerts": ("node_quarantined",), "bad_nodes": frozenset([NODES[self.rank]])}
        return self._trial("dying ranks", [Blame("rank_died", self.rank)] * 3, [dying], needs_nodes=True, **expected)

    def bad_link(self) -> Trial:
        moment, rank = self.pick.choice(("down", "cut off", "slow", "outage")), self.rank
        other = rank - 1 if rank else 1
        node, peers = NODES[rank], {NODES[other]} if moment != "cut off" else set(NODES) - {NODES[rank]}

        def strike(run: Run) -> None:
            if moment == "slow":
                run.network.slow_down(node, mbit_per_s=10)
            else:
                run.network.cut(node, peers)
            if moment in ("slow", "outage"):
                run.release()
                time.sleep(_SLOW_S if moment == "slow" else _OUTAGE_S)
                run.network.heal()

        trial = self._trial(moment, [], [self._mark("pause")], strike=strike, needs_nodes=True)
        if moment in ("slow", "outage"):
            return replace(trial, message_mb=2 * (moment == "slow"))
        blame = Blame("stuck_transfer", rank, other) if moment == "down" else Blame("node_lost", rank)
        return replace(trial, blames=[blame], alerts=("node_quarantined",), bad_nodes=frozenset({node, *peers}))

    def _trial(self, moment: str, blames: list[Blame], events: list[Event], **more: Any) -> Trial:
        return Trial(self.kind, moment, self.shape, blames, events, **more)

    def _event(self, at: str, do: str, rank: int) -> Event:
        return {"at": at, "do": do, "rank": rank, "step": self.step}

    def _mark(self, do: str = "mark") -> Event:
        """Return an event at the very start of the step."""
        return self._event("data", do, 0)

    def _stuck_receive(self) -> dict[str, Any]:
        return {"kind": "side_stream_recv", "rank": self.rank, "step": self.step}

    def _killing(self, victims: Sequence[int], after_s: float = 0) -> tuple[list[Event], Callable[[Run], None]]:
        """Return the events that tell the victims' process ids, and a strike that kills them all at one moment."""

        def strike(run: Run) -> None:
            pids = [run.marker(number)["pid"] for number, _ in enumerate(victims, start=1)]
            if after_s:
                run.release()
                time.sleep(after_s)
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for pid in pids:
                    os.kill(pid, number)

        marks = [self._event("forward", "mark", victim) | {"step": self.step - 1} for victim in victims]
        return [self._mark("pause"), *marks], strike


def _flip_a_bit(checkpoint: Path, pick: random.Random) -> None:
    path = pick.choice(sorted(checkpoint.glob("rank-*/*.distcp")))
    content = bytearray(path.read_bytes())
    content[pick.randrange(len(content))] ^= 1
    path.write_bytes(content)


def _both_send_first(ranks: int) -> Plan:
    """Return a 1F1B plan with each transfer beside its compute op, which hangs as soon as streams share a queue."""
    lists = []
    for rank, ops in enumerate(make_schedule("1f1b", ranks, MICROBATCHES).ranks):
        entries = []
        for op in ops:
            before, after = (rank > 0, rank < ranks - 1) if op.action == "F" else (rank < ranks - 1, rank > 0)
            receive, send = (
                (op.doing("RECV_F"), op.doing("SEND_F"))
                if op.action == "F"
                else (op.doing("RECV_B"), op.doing("SEND_B"))
            )
            entries += [Entry(receive, receive.action.lower())] * before
            entries += [Entry(op, after=(receive,) * before)]
            entries += [Entry(send, send.action.lower(), (op,))] * after
        lists.append(tuple(entries))
    return Plan(tuple(lists))
