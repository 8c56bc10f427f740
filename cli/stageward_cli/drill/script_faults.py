"""Draws the trials in which a plain script goes wrong, or is healthy and only looks as if it had."""

import os
import random
import signal
import time
from collections.abc import Callable
from dataclasses import replace

from stageward_cli.drill.trials import COMPUTE_LIMIT_S, NODES, PLAIN_SCRIPT, STEPS, Blame, Event, Run, Shape, Trial

# For each fault of one rank: the incident that it should give, the event's action, and the moments for it.
_OF_A_RANK = {
    "killed": ("rank_died", "kill", ("forward", "optimizer")),
    "frozen": ("rank_frozen", "freeze", ("forward", "optimizer")),
    "raises": ("workload_error", "raise", ("data", "forward", "optimizer")),
    "never arrives": ("stuck_compute", "hang", ("data", "forward", "optimizer")),
    "leaves": ("rank_left", "err", ("leave",)),
    "another collective": ("collective_mismatch", "err", ("collective",)),
    "another size": ("collective_mismatch", "err", ("size",)),
}
_FALSE_HANGS = ("long pause", "GIL held", "all pause", "suspended", "late thread")
_FALSE_HANGS_ON_NODES = ("outage", "silent agent")
_ON_ONE_NODE = (*_OF_A_RANK, "deadlock", "slow save", *_FALSE_HANGS)
_ON_NODES = ("node lost", "bad node", "link down", *_FALSE_HANGS_ON_NODES)
_FALSE_HANG_S = 14
_SUSPENDED_S = 3
"""Each is long enough for an alert."""


def draw_script_trial(kind: str, rng: random.Random) -> Trial:
    """Draw one trial. The kind `script` has all ranks on one node, and `script_nodes` a node for each and a spare."""
    moment = rng.choice(_ON_ONE_NODE if kind == "script" else _ON_NODES)
    shape = Shape(3, PLAIN_SCRIPT, node_for_each_rank=kind != "script")  # With fewer ranks, there is no majority.
    rank = rng.randrange(shape.ranks)
    step = rng.randint(3, STEPS - 2)

    def event(at: str, do: str, on_rank: int = rank) -> Event:
        return {"at": at, "do": do, "rank": on_rank, "step": step}

    trial = Trial(kind, moment, shape, [], [], needs_nodes=shape.node_for_each_rank, can_take_a_pause=False)
    if moment in (*_FALSE_HANGS, *_FALSE_HANGS_ON_NODES):
        return _false_hang(trial, rank, event)
    if moment in _OF_A_RANK:
        incident, harm, places = _OF_A_RANK[moment]
        return replace(trial, blames=[Blame(incident, rank)], events=[event(rng.choice(places), harm)])
    if moment == "deadlock":
        return replace(trial, blames=[Blame("deadlock", None)], events=[event("order", "err", 0)])
    if moment == "slow save":
        return replace(trial, events=[event("save", "sleep", 0) | {"seconds": 2 * COMPUTE_LIMIT_S}])

    node = NODES[rank]
    other = rank - 1 if rank else 1
    paused = [event("data", "pause", 0)]
    if moment == "node lost":
        return replace(
            trial, blames=[Blame("node_lost", rank)], events=paused, inject=lambda run: run.testbed.kill(node)
        )
    trial = replace(trial, alerts=("node_quarantined",))
    if moment == "bad node":
        dying = event("forward", "kill") | {"times": 3}
        return replace(trial, blames=[Blame("rank_died", rank)] * 3, events=[dying], bad_nodes=frozenset([node]))

    def cut(run: Run) -> None:
        run.network.cut(node, [NODES[other]])

    blames = [Blame("stuck_transfer", rank, other)]
    return replace(trial, blames=blames, events=paused, inject=cut, bad_nodes=frozenset([node, NODES[other]]))


def _false_hang(trial: Trial, rank: int, event: Callable[..., Event]) -> Trial:
    """Make a healthy script look as if it hung. Under the default limits, it has to get an alert and no incident."""
    trial = replace(trial, has_short_limits=False, alerts=("slow_compute",))
    lasting = {"seconds": _FALSE_HANG_S}

    def suspend_rank(run: Run) -> None:
        _suspend(run.marker(0)["pid"], _SUSPENDED_S)

    def suspend_agent(run: Run) -> None:
        _suspend(run.testbed.daemons[NODES[rank]].pid, _FALSE_HANG_S)

    def cut_for_a_while(run: Run) -> None:
        run.network.cut(NODES[rank], set(NODES) - {NODES[rank]})
        run.release()
        time.sleep(_FALSE_HANG_S)
        run.network.heal()

    match trial.moment:
        case "long pause":
            return replace(trial, events=[event("data", "sleep") | lasting])
        case "GIL held":
            return replace(trial, events=[event("data", "hold_gil") | lasting])
        case "all pause":
            ranks = range(trial.shape.ranks)
            return replace(trial, events=[event("data", "sleep", sleeper) | lasting for sleeper in ranks])
        case "late thread":
            return replace(trial, events=[event("thread", "err", 0), event("ring", "sleep", 0) | lasting])
        case "suspended":
            return replace(trial, events=[event("data", "pause")], inject=suspend_rank)
        case "silent agent":
            return replace(trial, events=[event("data", "pause")], inject=suspend_agent)
    assert trial.moment == "outage"
    return replace(trial, events=[event("data", "pause")], inject=cut_for_a_while)


def _suspend(pid: int, seconds: float) -> None:
    os.kill(pid, signal.SIGSTOP)
    try:
        time.sleep(seconds)
    finally:
        os.kill(pid, signal.SIGCONT)
