"""Draws the trials in which a plain script goes wrong."""

import random
from dataclasses import replace

from stageward_cli.drill.trials import COMPUTE_LIMIT_S, NODES, PLAIN_SCRIPT, STEPS, Blame, Event, Run, Shape, Trial

_OF_A_RANK = {
    "killed": ("rank_died", "kill", ("forward", "optimizer")),
    "frozen": ("rank_frozen", "freeze", ("forward", "optimizer")),
    "raises": ("workload_error", "raise", ("data", "forward", "optimizer")),
    "never arrives": ("stuck_compute", "hang", ("data", "forward", "optimizer")),
    "leaves": ("rank_left", "err", ("leave",)),
    "another collective": ("collective_mismatch", "err", ("collective",)),
    "another size": ("collective_mismatch", "err", ("size",)),
}
_ON_ONE_NODE = (*_OF_A_RANK, "deadlock", "slow save")
_ON_NODES = ("node lost", "bad node", "link down")


def draw_script_trial(kind: str, pick: random.Random) -> Trial:
    """`script` has all ranks on one node, and `script_nodes` has a node for each and a spare."""
    moment = pick.choice(_ON_ONE_NODE if kind == "script" else _ON_NODES)
    shape = Shape(3, PLAIN_SCRIPT, node_for_each_rank=kind != "script")  # With fewer ranks, there is no majority.
    rank, step = pick.randrange(shape.ranks), pick.randint(3, STEPS - 2)

    def event(at: str, do: str, on_rank: int = rank) -> Event:
        return {"at": at, "do": do, "rank": on_rank, "step": step}

    trial = Trial(kind, moment, shape, [], [], needs_nodes=shape.node_for_each_rank, can_take_a_pause=False)
    if moment in _OF_A_RANK:
        incident, harm, places = _OF_A_RANK[moment]
        return replace(trial, blames=[Blame(incident, rank)], events=[event(pick.choice(places), harm)])
    if moment == "deadlock":
        return replace(trial, blames=[Blame("deadlock", None)], events=[event("order", "err", 0)])
    if moment == "slow save":
        return replace(trial, events=[event("save", "sleep", 0) | {"seconds": 2 * COMPUTE_LIMIT_S}])

    node, other, paused = NODES[rank], rank - 1 if rank else 1, [event("data", "pause", 0)]
    if moment == "node lost":
        return replace(
            trial, blames=[Blame("node_lost", rank)], events=paused, strike=lambda run: run.testbed.kill(node)
        )
    trial = replace(trial, alerts=("node_quarantined",))
    if moment == "bad node":
        dying = event("forward", "kill") | {"times": 3}
        return replace(trial, blames=[Blame("rank_died", rank)] * 3, events=[dying], bad_nodes=frozenset([node]))

    def cut(run: Run) -> None:
        run.network.cut(node, [NODES[other]])

    blames = [Blame("stuck_transfer", rank, other)]
    return replace(trial, blames=blames, events=paused, strike=cut, bad_nodes=frozenset([node, NODES[other]]))
