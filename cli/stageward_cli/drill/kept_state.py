"""Draws the trials in which a script that never saves has to go on from its kept state."""

import random
from dataclasses import replace
from importlib.util import find_spec

from stageward_cli.client import ENDED
from stageward_cli.drill.testbed import wait_for
from stageward_cli.drill.trials import NODES, PLAIN_SCRIPT, Blame, Run, Shape, Trial

_STEPS = 24
_RANKS = 2
"""With more, DDP sums a process's first gradients in another order than its later ones."""
_MOMENTS = ("rank killed", "node killed", "node preempted", "all preempted")


def draw_kept_trial(kind: str, rng: random.Random) -> Trial:
    """Draw one trial. Each rank has a node, and there are spares."""
    has_trainer = find_spec("transformers") and find_spec("accelerate")
    framework = rng.choice(["loop", "trainer" if has_trainer else "loop"])
    moment = rng.choice(_MOMENTS)
    rank = rng.randrange(_RANKS)
    event = {"at": "data", "do": "pause", "rank": rank, "step": rng.randint(_STEPS // 2, _STEPS - 2)}
    shape = Shape(_RANKS, PLAIN_SCRIPT, _STEPS, keeps_state_of=framework, node_for_each_rank=True)
    trial = Trial(kind, f"{moment}, {framework}", shape, [], [event], needs_nodes=True)
    trial = replace(trial, has_short_limits=False, can_take_a_pause=False)
    node = NODES[rank]
    match moment:
        case "rank killed":
            return replace(trial, blames=[Blame("rank_died", rank)], events=[event | {"do": "kill"}])
        case "node killed":
            return replace(trial, blames=[Blame("node_lost", rank)], inject=lambda run: run.testbed.kill(node))
        case "node preempted":
            return replace(trial, inject=lambda run: run.testbed.terminate(node))
    return replace(trial, inject=_preempt_all_and_submit_again)


def _preempt_all_and_submit_again(run: Run) -> None:
    run.testbed.terminate(*reversed(NODES))
    wait_for(lambda: run.client.job(run.id)["state"] in ENDED)
    run.testbed.restore()
    run.id = run.client.submit(run.job)["id"]
