"""Prints a job's plan, logs, steps, incidents and alerts on standard error as they come, with a live progress line."""

import math
import time
from collections.abc import Callable, Iterable

from rich.live import Live
from rich.text import Text

from stageward.wording import names_by_stage
from stageward_cli.client import ENDED, Away, Client, Record
from stageward_cli.terminal import duration, err, plain, say, show, show_json
from stageward_proto.metrics import STANDARD_KEYS

_POLL_S = 0.5
_LONGEST_OUTAGE_S = 60
_BARS = {"downloaded": "downloading", "tokenised": "tokenising"}
"""The record's keys that give the progress of some preparation, each with the label of its bar."""
_BAR_WIDTH = 30
_FIRST_STEPS = 20
_LINE_EVERY_S = 5
"""Each of the `_FIRST_STEPS` is printed as a line of its own, and after those one step this often."""


class News:
    """Prints each of a job's warnings, incidents and alerts once, however often it is shown them."""

    def __init__(self, say: Callable[[str, str | None], None] = say) -> None:
        self._say = say
        self._told: set[object] = set()

    def once(self, key: object, text: str, style: str | None = None) -> None:
        if key not in self._told:
            self._told.add(key)
            self._say(text, style)

    def tell_warnings(self, record: Record) -> None:
        for warning in record["warnings"]:
            self.once(warning, warning, "yellow")

    def tell_incidents(self, record: Record, up_to_step: float = math.inf) -> None:
        """Print the incidents in their order, and stop at the first one that is past `up_to_step`.

        Their steps need not rise, since a recovery may go back to an earlier step.
        """
        for index, incident in enumerate(record["incidents"]):
            if incident["step"] > up_to_step:
                return
            if incident["action"] != "fail":
                self.once(("incident", index), incident["finding"], "bold yellow")
                if incident["resumed_at"] or incident["action"] == "none" or record["state"] in ENDED:
                    self.once(("resumed", index), incident["outcome"], "green")

    def tell_alerts(self, alerts: Iterable[Record]) -> None:
        for alert in alerts:
            if alert["incident"] is None and alert["severity"] != "critical":  # The job's reason tells those.
                self.once(alert["id"], f"{alert['summary']}\n{alert['stack']}".strip(), "yellow")


class Follower:
    """Polls the coordinator about one job, and prints each piece of news once.

    With `quiet_queue`, it does not say what a queued job is waiting for.
    """

    def __init__(self, client: Client, id: str, *, quiet_queue: bool = False) -> None:
        self._client = client
        self._id = id
        self._quiet_queue = quiet_queue
        self._news = News()
        self._last_log_line = 0
        self._last_step = 0
        self._steps_told = 0
        self._step_told_at = 0.0

    def until_ended(self, between_polls: Callable[[], None] = lambda: None) -> Record:
        """Follow the job and return its final record. Wait `_LONGEST_OUTAGE_S` for a coordinator that is away."""
        heard_at = time.monotonic()
        with Live(Text("starting"), console=err, transient=True, auto_refresh=False) as live:
            while True:
                between_polls()
                try:
                    record = self._catch_up()
                except Away as error:
                    if time.monotonic() - heard_at > _LONGEST_OUTAGE_S:
                        raise
                    self._news.once(("away", heard_at), f"{error} The job goes on; waiting for it.", "yellow")
                else:
                    if record["state"] in ENDED:
                        return record
                    heard_at = time.monotonic()
                    live.update(Text(progress_line(record)), refresh=True)
                time.sleep(_POLL_S)

    def _catch_up(self) -> Record:
        record = self._client.job(self._id)
        if record["waiting_for"] and not self._quiet_queue:
            self._news.once(record["reason"], record["reason"])
        plan = record["plan"]
        if plan:
            self._news.once("plan", describe_plan(plan))
            if plan["misprediction"]:
                self._news.once("misprediction", plan["misprediction"])
        self._news.tell_warnings(record)
        for key in _BARS:
            if record[key] is not None and not err.is_terminal:  # A log gets a line for each tenth.
                self._news.once((key, int(record[key] * 10)), progress_line(record))
        for line in self._client.logs(self._id, after=self._last_log_line):
            self._last_log_line = line["number"]
            say(f"[rank {line['rank']}] {line['text']}", "dim")
        if record["step"] > self._last_step and record["steps"]:  # A script prints its own.
            for metrics in self._client.metrics(self._id, after=self._last_step):
                self._news.tell_incidents(record, up_to_step=metrics["step"])
                self._tell_step(record, metrics)
        self._news.tell_incidents(record)
        if record["alerts"]:
            self._news.tell_alerts(self._client.alerts(job=self._id))
        return record

    def _tell_step(self, record: Record, metrics: Record) -> None:
        self._last_step = metrics["step"]
        is_due = self._steps_told < _FIRST_STEPS or time.monotonic() - self._step_told_at > _LINE_EVERY_S
        if is_due or "eval_loss" in metrics or self._last_step == record["steps"]:
            self._steps_told += 1
            self._step_told_at = time.monotonic()
            say(_step_line(record, metrics))


def _step_line(record: Record, metrics: Record) -> str:
    """Return the progress line as it was at that step, with the evaluation's loss and the workload's own metrics."""
    record_then = record | metrics | {"state": "running"} | dict.fromkeys(_BARS)
    parts = [progress_line(record_then)]
    for key, value in metrics.items():
        if value is not None and (key == "eval_loss" or key not in STANDARD_KEYS):
            parts.append(f"{key.replace('eval_', 'eval ', 1)} {value:.4f}")
    return "  ".join(parts)


def progress_line(record: Record) -> str:
    for key, label in _BARS.items():
        share = record[key]
        if share is not None:
            bar = ("#" * int(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, ".")
            return f"{label} [{bar}] {int(share * 100)}%"
    parts = [f"step {record['step']}/{record['steps']}" if record["steps"] else f"step {record['step']}"]
    if record["loss"] is not None:
        parts.append(f"loss {record['loss']:.4f}")
    if record["learning_rate"] is not None and record["state"] not in ENDED:
        parts.append(f"lr {record['learning_rate']:.3g}")
    if record["steps"] and record["step_s"] and record["state"] not in ENDED:
        parts.append(f"{record['tokens_per_s']:,.0f} tokens/s")
    if record["time_left_s"] is not None:
        at_least = "at least " if record["time_left_is_least"] else ""
        parts.append(f"{at_least}{duration(record['time_left_s'])} left")
    if record["state"] in ("queued", "recovering"):
        parts.append(record["state"])
    return plain("  ".join(parts))


def describe_plan(plan: Record) -> str:
    layout = f"layers {plan['layers_per_stage']} on ranks {plan['rank_of_stage']}"
    text = f"Plan: {plan['schedule']}, {layout}. {plan['reason']}".strip()
    if plan["predicted_step_s"]:
        text += f" Predicted step: {plan['predicted_step_s']:.3g} s."
    if plan["predicted_peak_memory_mb"]:
        text += f" Predicted peak: {plan['predicted_peak_memory_mb']:,.0f} MiB."
    if plan["collective_streams"]:
        streams = ", ".join(f"{kind} on {stream}" for kind, stream in plan["collective_streams"].items())
        text += f"\nStreams of collectives: {streams}."
    if plan["layer_names"]:
        for stage, names in enumerate(names_by_stage(plan["layer_names"], plan["layers_per_stage"])):
            text += "\n" + plain(f"  stage {stage}: {' | '.join(names)}")
    return text


def conclude(record: Record, *, as_json: bool) -> int:
    """Print how a job ended, and return the exit code."""
    if record["state"] == "failed":
        say(record["reason"], "red")
    if as_json:
        show_json(record)
    elif record["state"] == "succeeded":
        model = f" The model is in {record['output']}." if record["kind"] == "pipeline" else ""
        show(f"Job {record['id']} succeeded: {progress_line(record)}.{model}")
    elif record["state"] == "stopped":
        show(f"Job {record['id']} stopped. {record['reason']}")
    if record["state"] != "succeeded" and record["checkpoints"] and not record["refused"]:
        say(f"To go on, run it again with 'resume: true' and 'output: {record['output']}'.")
    if record["refused"]:
        return 2
    return 1 if record["state"] == "failed" or record["save_failed"] else 0
