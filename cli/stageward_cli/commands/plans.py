"""`stageward plan` and `stageward verify`, which make and check plans without a coordinator or a model."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, cast, get_args

import typer

from stageward.errors import BadInput
from stageward.gc_pause import gc_paused
from stageward.planner.auto import choose
from stageward.planner.cuts import Choice, cut_for
from stageward.plans.builtin_schedules import SCHEDULES, make_schedule
from stageward.plans.costs import MAX_LAYERS, Costs, unit_costs
from stageward.plans.lowering import Irreparable, Routing, StreamPolicy, lower, repaired
from stageward.plans.plan import MalformedOp, Plan, dump_plan
from stageward.plans.schedule import Schedule
from stageward.plans.simulator import Simulation, simulate
from stageward.plans.trace import perfetto_trace
from stageward.plans.verifier import Finding
from stageward.plans.verifier import verify as verdict_of
from stageward.schema import suggest
from stageward.spec.files import read_costs, read_plan, read_schedule
from stageward.spec.job import is_csv, schedule_name
from stageward_cli.grid import MAX_ROWS, draw_grid
from stageward_cli.terminal import AsJson, out, say, show, show_either, show_json, show_table


@gc_paused()
def plan(
    ranks: Annotated[int | None, typer.Option(min=1, max=MAX_LAYERS, help="Pipeline ranks.")] = None,
    microbatches: Annotated[int | None, typer.Option(min=1)] = None,
    schedule: Annotated[str, typer.Option(help=f"auto, {', '.join(SCHEDULES)}, or a CSV file.")] = "auto",
    chunks: Annotated[int, typer.Option(min=1, help="Stages for each rank, for interleaved.")] = 2,
    streams: Annotated[str, typer.Option(help="overlap, recv_on_default or default.")] = "overlap",
    costs: Annotated[Path | None, typer.Option(help="A costs file. Left out: equal stages and a free link.")] = None,
    compare: Annotated[bool, typer.Option("--compare", help="Compare all schedules in one table.")] = False,
    trace: Annotated[Path | None, typer.Option(help="Write the step of --schedule here, for Perfetto.")] = None,
    as_json: AsJson = False,
) -> None:
    """Make a plan, and show its step time, idle share and memory."""
    name, layer_costs = schedule_name(schedule), read_costs(costs) if costs else None
    if (policy := streams.lower()) not in get_args(StreamPolicy):
        raise BadInput(f"--streams: there is no policy '{streams}'. {suggest(policy, get_args(StreamPolicy))}")
    table = read_schedule(Path(name)) if is_csv(name) else None
    if table:
        for flag, given, held in (
            ("ranks", ranks, len(table.ranks)),
            ("microbatches", microbatches, table.microbatches),
        ):
            if given not in (None, held):
                raise BadInput(f"--{flag}: it is {given}, but {name} has {held}. Leave it out.")
        ranks, microbatches = len(table.ranks), table.microbatches
    if ranks is None or microbatches is None:
        raise BadInput("Give --ranks and --microbatches, or a CSV file as --schedule.")
    planner = _Planner(ranks, microbatches, chunks, Routing.of_policy(cast(StreamPolicy, policy), ranks), layer_costs)
    tables = {name: table} if table else {}
    if compare and not trace:
        _compare(planner, tables, as_json)
        return
    choice, made = planner.make(name, table)
    if trace:
        _write(trace, json.dumps(perfetto_trace(planner.simulate(choice, made).spans, 1000)))
    if compare:
        say(f"{trace} has the step of --schedule {name}.")
        _compare(planner, tables, as_json)
    elif as_json:
        sys.stdout.write(dump_plan(made))
    else:
        _describe(choice, planner.simulate(choice, made), layer_costs)


class _Planner:
    """Makes and times plans for any schedule, with the sizes, streams and costs that the command was given.

    Without a costs file there are no layers to cut, so each rank gets the same work, shared among its stages.
    """

    def __init__(self, ranks: int, microbatches: int, chunks: int, routing: Routing, costs: Costs | None) -> None:
        self._ranks, self._microbatches, self._chunks = ranks, microbatches, chunks
        self._routing, self.costs = routing, costs

    def make(self, name: str, table: Schedule | None = None) -> tuple[Choice, Plan]:
        if name == "auto":
            stages = self._ranks
            choice = choose(
                self._costs_for(stages), self._ranks, self._microbatches, None if self.costs else [1] * stages
            )
        else:
            schedule = table or make_schedule(name, self._ranks, self._microbatches, self._chunks)
            given = None if self.costs else [1] * schedule.stages
            choice = cut_for(name, schedule, self._costs_for(schedule.stages), given)
        made = lower(choice.schedule, self._routing, choice.layers_per_stage if self.costs else None, self.costs)
        finding = verdict_of(made)
        assert finding.verdict == "safe", finding
        return choice, made

    def simulate(self, choice: Choice, made: Plan) -> Simulation:
        return simulate(made, self._costs_for(choice.schedule.stages).of_stages(choice.layers_per_stage))

    def _costs_for(self, stages: int) -> Costs:
        if stages > MAX_LAYERS:
            raise BadInput(f"There would be {stages:,} stages, and the limit is {MAX_LAYERS:,}.")
        return self.costs or unit_costs(stages, self._ranks / stages)


def _describe(choice: Choice, simulation: Simulation, costs: Costs | None) -> None:
    cut = f", layers {list(choice.layers_per_stage)}" if costs else ""
    show(f"{choice.name}: {choice.schedule.stages} stages{cut}. {choice.reason}".strip())
    for row in draw_grid(simulation, max(60, out.width - 1) if out.is_terminal else 160):
        out.print(row)
    show(
        f"\nStep time {simulation.step_time:.6g}, idle share {simulation.idle_share:.4f}, "
        f"bubble rate {simulation.bubble_rate:.4f}, peak memory {simulation.peak_memory:.4g}. The plan is safe."
    )
    if costs and costs.memory_limit and simulation.peak_memory > costs.memory_limit * (1 + 1e-9):
        show(f"That is over the memory limit of {costs.memory_limit:g}. `--schedule auto` keeps within it.")
    stages: dict[int, list[int]] = {}
    for stage, rank in sorted(choice.schedule.rank_of.items()):
        stages.setdefault(rank, []).append(stage)
    rows = [
        (
            rank,
            " ".join(map(str, stages[rank])),
            f"{load.busy:.6g}",
            f"{load.idle_share:.4f}",
            f"{load.peak_memory:.4g}",
        )
        for rank, load in enumerate(simulation.ranks[:MAX_ROWS])
    ]
    show_table(("RANK", "STAGES", "BUSY", "IDLE SHARE", "PEAK MEMORY"), rows)


def _compare(planner: _Planner, tables: dict[str, Schedule], as_json: bool) -> None:
    limit = planner.costs and planner.costs.memory_limit
    results: list[dict[str, object]] = []
    for name in ("auto", *SCHEDULES, *tables):
        try:
            choice, made = planner.make(name, tables.get(name))
        except BadInput as refusal:
            results.append({"schedule": name, "note": str(refusal)})
            continue
        simulation = planner.simulate(choice, made)
        results.append(
            {
                "schedule": name,
                "step_time": round(simulation.step_time, 6),
                "idle_share": round(simulation.idle_share, 4),
                "peak_memory": round(simulation.peak_memory, 4),
                "layers_per_stage": made.layers_per_stage and list(made.layers_per_stage),
                "note": "over the memory limit" if limit and simulation.peak_memory > limit * (1 + 1e-9) else "",
            }
        )
    if as_json:
        show_json(results)
        return
    columns = ("schedule", "step_time", "idle_share", "peak_memory", "layers_per_stage", "note")
    show_table([column.replace("_", " ").upper() for column in columns], [[*map(r.get, columns)] for r in results])


def verify(
    plans: Annotated[list[Path], typer.Argument(metavar="PLAN...")],
    repair: Annotated[
        bool,
        typer.Option("--repair", help="For each plan that is not safe, write a safe one as NAME.repaired.json."),
    ] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write one repaired plan here instead.")] = None,
    as_json: AsJson = False,
) -> None:
    """Give each plan its verdict, and explain it."""
    if output and (not repair or len(plans) > 1):
        raise BadInput("--output goes with --repair and a single plan.")
    raise typer.Exit(max([_verify_file(path, repair, output, as_json) for path in plans]))


@gc_paused()
def _verify_file(path: Path, repair: bool, output: Path | None, as_json: bool) -> int:
    """Print one plan's verdict, repair the plan if asked to, and return the exit code for it."""
    read = None
    try:
        finding = verdict_of(read := read_plan(path))
    except MalformedOp as error:
        finding = Finding("invalid", (error.text,), str(error))
    except BadInput as error:
        say(str(error), "red")
        if as_json:
            show_json({"file": str(path), "verdict": None, "ops": [], "message": str(error)})
        return 2
    line, text = {"file": str(path), **asdict(finding)}, f"{path}: {finding.verdict}. {finding.message}"
    if repair and read and (finding.verdict != "safe" or output):
        target = output or path.with_suffix(".repaired.json")
        try:
            _write(target, dump_plan(read if finding.verdict == "safe" else repaired(read)))
        except Irreparable as obstacle:
            text += f"\nIt cannot be repaired. {obstacle}"
        else:
            text += f"\nWrote a safe plan with the same compute order to {target}."
            line["repaired"] = str(target)
    show_either(line, text, as_json=as_json)
    return int(finding.verdict != "safe" and "repaired" not in line)


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text)
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}.") from None
