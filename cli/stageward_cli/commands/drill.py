"""`stageward drill`, which runs the trials of `stageward_cli.drill` and prints their scores."""

import os
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from stageward.errors import BadInput
from stageward.schema import suggest
from stageward_cli.drill.runner import Outcome, Runner
from stageward_cli.drill.trials import KINDS, SLOW_KINDS, draw_trials
from stageward_cli.local import local_cluster
from stageward_cli.terminal import AsJson, say, show_json, show_table

_DEVICES = ("auto", "cpu", "cuda")


def drill(
    faults: Annotated[int, typer.Option(min=1, help="How many to inject, each into a job of its own.")] = 16,
    seed: int = 0,
    kind: Annotated[list[str] | None, typer.Option(help="Only this kind of incident. May be repeated.")] = None,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    as_json: AsJson = False,
) -> None:
    """Inject faults into real jobs on this machine, and score the diagnosis and the recovery."""
    known = KINDS + SLOW_KINDS
    for name in kind or ():
        if name not in known:
            raise BadInput(f"--kind: there is no incident '{name}'. {suggest(name, known)}")
    if (device := device.lower()) not in _DEVICES:
        raise BadInput(f"--device: there is no device '{device}'. {suggest(device, _DEVICES)}")
    os.environ["OMP_NUM_THREADS"] = "1"  # Equal bits need equal thread counts, on every node of the drill.
    outcomes = []
    with tempfile.TemporaryDirectory(prefix="stageward-drill-") as folder, local_cluster(slots=4) as cluster:
        runner = Runner(cluster, Path(folder), cluster.choose_device(device))
        for number, trial in enumerate(draw_trials(faults, seed, tuple(kind or known)), start=1):
            outcomes.append(outcome := runner.run(trial))
            verdict = "ok" if outcome.passed else "MISSED"
            say(f"{number}/{faults} {trial.kind} ({trial.moment}, {outcome.ranks} ranks): {verdict}")
            if not outcome.passed:
                say(f"{trial}\n{outcome}", "red")
    by_kind = {name: _score(group) for name in known if (group := [o for o in outcomes if o.kind == name])}
    if as_json:
        show_json(_score(outcomes) | {"by_kind": by_kind, "trials": [asdict(outcome) for outcome in outcomes]})
    else:
        scores = by_kind | {"all": _score(outcomes)}
        header = ["kind", *scores["all"]]
        show_table(
            [key.replace("_", " ").upper() for key in header], [[name, *row.values()] for name, row in scores.items()]
        )
    raise typer.Exit(int(not all(outcome.passed for outcome in outcomes)))


def _score(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    score: dict[str, Any] = {
        "faults": len(outcomes),
        "culprits_right": sum(outcome.culprit_right for outcome in outcomes),
        "false_restarts": sum(outcome.false_restarts for outcome in outcomes),
        "false_alarms": sum(outcome.false_alarms for outcome in outcomes),
        "weights_equal": sum(outcome.weights_equal for outcome in outcomes),
    }
    for measure in ("detect_s", "resume_s"):
        times = [time for outcome in outcomes if (time := getattr(outcome, measure)) is not None]
        score[f"median_{measure}"] = round(statistics.median(times), 2) if times else None
        score[f"worst_{measure}"] = round(max(times), 2) if times else None
    return score
