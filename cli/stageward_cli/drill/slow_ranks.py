"""Draws the trials in which a rank or a link is slow, and those in which only the machine is."""

import os
import random
import subprocess
import sys
from dataclasses import replace

from stageward_cli.client import ENDED
from stageward_cli.drill.testbed import wait_for
from stageward_cli.drill.trials import MICROBATCHES, NODES, PLAIN_SCRIPT, Blame, Event, Run, Shape, Trial

_MOMENTS = ("device", "bursts", "data", "garbage", "slow node", "follows the rank", "script", "loaded")
_STEPS = 70
_FORWARD_S = 0.02
"""Every layer takes this long, so that a step has a time of which a share can be lost."""
_FIRST_STEPS = (3, 12)
"""A rank is slow from the first step that is measured, or becomes so."""
_SCRIPT_STEPS = 150
_SCRIPT_FIRST_STEP = 30
"""The script sends point to point, so its first steps show what is usual. Glances then need many more to be sure."""
_SLOW_MBIT_PER_S = 200
_MESSAGE_MB = 1
_SPIN_UNTIL_ORPHANED = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"


def draw_slow_trial(kind: str, rng: random.Random) -> Trial:
    """Draw one trial. The kind `slow_link` needs a network, and `straggler` has all the other causes."""
    moment = "link" if kind == "slow_link" else rng.choice(_MOMENTS)
    return slow_trial(kind, moment, rng)


def slow_trial(kind: str, moment: str, rng: random.Random) -> Trial:
    ranks = 3 if moment in ("link", "script") else rng.randint(2, 3)
    schedule = PLAIN_SCRIPT if moment == "script" else rng.choice(("1f1b", "gpipe"))
    rank = 0 if moment == "data" else rng.randrange(ranks)
    step = _FIRST_STEPS[-1] if moment == "link" else rng.choice(_FIRST_STEPS)
    step = _SCRIPT_FIRST_STEP if moment == "script" else step
    slowness_s = rng.uniform(0.6, 1.2) * _FORWARD_S
    mark: Event = {"at": "data", "do": "mark", "rank": 0, "step": step}
    work: Event = {"at": "forward", "do": "sleep", "seconds": _FORWARD_S, "times": 0}
    slow = work | {"rank": rank, "step": step, "seconds": slowness_s}
    trial = Trial(kind, moment, Shape(ranks, schedule, _STEPS), [], [], can_take_a_pause=False, has_short_limits=False)
    if moment != "script":  # A move may use no recovery.
        trial = replace(trial, settings={"checkpoint": {"every_steps": _STEPS}, "max_recoveries": 0})

    def slowed(cause: str | None, event: Event) -> Trial:
        return replace(trial, blames=[Blame("straggler", rank, cause=cause)], events=[mark, work, event])

    def slow_link(run: Run) -> None:
        run.network.slow_down(NODES[rank], _SLOW_MBIT_PER_S)

    match moment:
        case "device":
            return slowed("gpu_fault", slow | {"do": rng.choice(("sleep", "spin"))})
        case "bursts":
            return slowed("gpu_fault", slow | {"seconds": 5 * slowness_s, "every": 5})
        case "data":
            return slowed("data", slow | {"at": "data"})
        case "garbage":
            return slowed("code", slow | {"do": "collect"})
        case "slow node":
            return replace(slowed("gpu_fault", slow | {"node": NODES[rank]}), needs_nodes=True)
        case "follows the rank":
            trial = slowed("gpu_fault", slow | {"seconds": 2 * _FORWARD_S})
            return replace(trial, blames=[*trial.blames, Blame("straggler", rank, cause="code")], needs_nodes=True)
        case "script":
            step_s = MICROBATCHES * _FORWARD_S
            events = [mark, work | {"seconds": step_s}, slow | {"seconds": 1.5 * step_s}]
            return replace(slowed(None, slow), events=events, shape=Shape(ranks, schedule, _SCRIPT_STEPS))
        case "link":
            trial = replace(slowed("network", slow), events=[mark | {"do": "pause"}, work], inject=slow_link)
            return replace(trial, message_mb=_MESSAGE_MB, needs_nodes=True)
    assert moment == "loaded"
    events = [mark | {"do": "pause"}, work | {"do": "spin", "seconds": _FORWARD_S / 4}]
    return replace(trial, events=events, inject=_overload)


def _overload(run: Run) -> None:
    """Give every core two other processes to run, until the job has ended."""
    command = [sys.executable, "-c", _SPIN_UNTIL_ORPHANED]
    others = [subprocess.Popen(command) for _ in range(2 * len(os.sched_getaffinity(0)))]
    try:
        run.release()
        wait_for(lambda: run.client.job(run.id)["state"] in ENDED)
    finally:
        for process in others:
            process.kill()
            process.wait()
