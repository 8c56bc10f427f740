"""Draws the trials. Each is a small job, one fault, and the incidents that it should give."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import Any

from stageward.plans.builtin_schedules import make_schedule, stage_count
from stageward.plans.plan import Entry, Plan
from stageward_worker.entry_points import DRILL_WORKLOAD

STEPS, MICROBATCHES = 8, 4
COMPUTE_LIMIT_S, NODE_LIMIT_S = 3, 2

KINDS = ("stuck_transfer", "rank_died", "rank_frozen", "stuck_compute", "workload_error", "deadlock")
SLOW_KINDS = ("node_lost", "straggler")
"""These take ten seconds each, so they come less often."""
_MOMENTS = {
    "rank_died": ("transfer", "optimizer", "save", "recovery", "forward", "backward"),
    "rank_frozen": ("transfer", "optimizer", "save", "recovery", "forward", "backward"),
    "stuck_compute": ("forward", "backward", "optimizer", "save", "eval", "data"),
    "workload_error": ("forward", "backward", "optimizer", "eval", "data"),
}
_HARM = {"rank_died": "kill", "rank_frozen": "freeze", "stuck_compute": "hang", "workload_error": "raise"}


@dataclass(frozen=True)
class Shape:
    """The settings of a trial's job that its final weights depend on. Jobs of one shape must end with equal weights."""

    ranks: int
    schedule: str
    steps: int = STEPS

    def job(self, folder: Path, device: str, events: list[dict[str, Any]], message_mb: int = 0) -> dict[str, Any]:
        stages = stage_count(self.schedule, self.ranks, 2)
        workload = find_spec(DRILL_WORKLOAD)
        assert workload
        arguments = {"folder": str(folder), "events": events, "layers": stages, "message_mb": message_mb}
        return {
            "name": "drill",
            "steps": self.steps,
            "device": device,
            "output": str(folder / "output"),
            "workload": {"python": f"{workload.origin}:Drill", "args": arguments},
            "pipeline": {"ranks": self.ranks, "microbatches": MICROBATCHES, "schedule": self.schedule},
            "clip_grad_norm": 1.0,
            "eval": {"every_steps": 3, "microbatches": 2},
            "checkpoint": {"every_steps": 3},
            "timeouts": dict.fromkeys(("compute_s", "eval_s", "checkpoint_s"), COMPUTE_LIMIT_S)
            | {"node_s": NODE_LIMIT_S},
        }


@dataclass
class Trial:
    """One fault to inject into a small job, with the `kind` of incident that it should give and the `rank` to blame.

    The drill's workload acts out `events`, and `faults` goes into the job file. `rank` is None for a deadlock, which is
    no single rank's fault.
    """

    kind: str
    shape: Shape
    rank: int | None
    moment: str = "step"
    events: list[dict[str, Any]] = field(default_factory=list)
    """What the workload is to do, and when. The first event marks the moment at which the fault begins."""
    faults: list[dict[str, Any]] = field(default_factory=list)
    plan: Plan | None = None
    message_mb: int = 0
    preceded_by: str | None = None
    """For a fault in the middle of a recovery, the kind of the incident that has to come first, on the same rank."""


def draw_trials(count: int, seed: int, kinds: tuple[str, ...]) -> Iterator[Trial]:
    """Yield `count` trials that take the kinds in turn. The same seed gives the same trials.

    Some also get a harmless pause, shorter than the compute timeout, which must not cause an incident.
    """
    pick = random.Random(seed)
    usual = [kind for kind in kinds if kind in KINDS]
    for _, kind in zip(range(count), cycle([*kinds, *usual * 3]), strict=False):
        shape = Shape(pick.randint(2, 4), pick.choice(("1f1b", "gpipe", "interleaved", "zbv")))
        trial = _draw(kind, shape, pick.randrange(shape.ranks), pick.randint(2, STEPS - 2), pick)
        if kind != "straggler" and pick.random() < 0.3:
            harmless = {"do": pick.choice(("sleep", "hold_gil")), "seconds": pick.uniform(0.5, COMPUTE_LIMIT_S - 1)}
            where = {"at": pick.choice(("forward", "backward", "optimizer")), "rank": pick.randrange(trial.shape.ranks)}
            trial.events.append(harmless | where | {"step": pick.randint(2, STEPS)})
        yield trial


def _draw(kind: str, shape: Shape, rank: int, step: int, pick: random.Random) -> Trial:
    mark = {"at": "data", "do": "mark", "rank": 0, "step": step}
    match kind:
        case "stuck_transfer":
            fault = {"kind": "side_stream_recv", "rank": rank, "step": step}
            return Trial(kind, shape, rank, events=[mark], faults=[fault], message_mb=pick.choice((0, 16)))
        case "deadlock":
            plan = _both_send_first(shape.ranks)
            return Trial(
                kind,
                Shape(shape.ranks, "1f1b"),
                None,
                events=[mark],
                faults=[{"kind": "one_queue", "step": step}],
                plan=plan,
            )
        case "node_lost":
            return Trial(kind, shape, rank, events=[mark | {"do": "sleep", "seconds": 0.5}])
        case "straggler":
            slowness = {"at": "forward", "do": "sleep", "seconds": 0.05, "rank": rank, "step": 2, "times": 0}
            return Trial(kind, Shape(shape.ranks, "1f1b", steps=20), rank, events=[mark | {"step": 2}, slowness])
    moment = pick.choice(_MOMENTS[kind])
    rank = 0 if moment == "data" else rank
    event = {"at": moment, "do": _HARM[kind], "rank": rank, "step": step, "delay_s": pick.uniform(0, 0.02)}
    if moment == "recovery":
        events = [event | {"step": 0}, event | {"at": "forward", "do": "kill"}]
        return Trial(kind, shape, rank, moment, events, preceded_by="rank_died")
    return Trial(kind, shape, rank, moment, [event], message_mb=16 * (moment == "transfer"))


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
