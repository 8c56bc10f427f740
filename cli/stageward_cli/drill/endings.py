"""Draws the trials in which a job fails or is stopped, and is then submitted again."""

import os
import random
import signal
from dataclasses import replace
from typing import NamedTuple

from stageward_cli.client import ENDED
from stageward_cli.drill.testbed import wait_for
from stageward_cli.drill.trials import COMPUTE_LIMIT_S, Event, Run, Shape, Trial


class _Ending(NamedTuple):
    """What happens in the trial's step, and how the job then comes to its end."""

    events: list[Event]
    stop: str = ""
    """`request` or `signal`, once the first event has come. If it is empty, the job fails by itself."""
    max_recoveries: int | None = None
    keeps_state: bool = True
    """Whether all ranks still hold the step before. If not, only a snapshot can be saved."""


_IN_A_RECOVERY: Event = {"at": "recovery", "do": "hang", "step": 0}
_ENDINGS = {
    "keeps raising": _Ending([{"at": "forward", "do": "raise", "times": 2}]),
    "raises with no recovery left": _Ending([{"at": "backward", "do": "raise"}], max_recoveries=0),
    "hangs with no recovery left": _Ending([{"at": "forward", "do": "hang"}], max_recoveries=0),
    "dies with no recovery left": _Ending([{"at": "forward", "do": "kill"}], max_recoveries=0, keeps_state=False),
    "stopped in a hang": _Ending([{"at": "backward", "do": "hang"}], stop="request"),
    "SIGTERM in slow work": _Ending([{"at": "forward", "do": "sleep", "seconds": COMPUTE_LIMIT_S - 1}], stop="signal"),
    "stopped in a recovery": _Ending([_IN_A_RECOVERY, {"at": "forward", "do": "kill"}], "request", keeps_state=False),
}


def draw_ending(shape: Shape, rank: int, step: int, rng: random.Random) -> Trial:
    moment = rng.choice(list(_ENDINGS))
    ending = _ENDINGS[moment]

    def inject(run: Run) -> None:
        """End the job, and submit it again unless it has lost a step without cause. Then its weights are missing."""
        if ending.stop == "request":
            run.client.stop(run.id)
        elif ending.stop == "signal":
            os.kill(run.marker(0)["pid"], signal.SIGTERM)
        wait_for(lambda: run.client.job(run.id)["state"] in ENDED)
        record = run.client.job(run.id)
        saved = max(record["checkpoints"], default=0)
        accounts_for_all_steps = saved + record["steps_lost"] >= step - 1
        has_lost_needlessly = ending.keeps_state and record["steps_lost"]
        if accounts_for_all_steps and not has_lost_needlessly:
            run.id = run.client.submit(run.job)["id"]

    events = [{"rank": rank, "step": step} | event for event in ending.events]
    shape = replace(shape, max_recoveries=ending.max_recoveries)
    return Trial("ending", moment, shape, [], events, inject=inject, can_take_a_pause=False)
