"""A step's result, in the form in which users see it."""

import math
from collections.abc import Mapping
from typing import Any

from stageward_proto import control_pb2 as pb

STANDARD_KEYS = frozenset(
    {"step", "loss", "eval_loss", "grad_norm", "learning_rate", "skipped", "seconds", "tokens", "tokens_per_s"}
    | {"idle_share", "peak_memory_mb", "waited_s", "sent_bytes"}
)
"""Any other key of a line is a metric of the workload's own."""


def metrics_line(result: pb.StepResult) -> dict[str, Any]:
    """Return a step as `metrics.jsonl` records it."""
    commit = result.commit
    line = {
        "step": commit.step,
        "loss": commit.loss if commit.HasField("loss") else None,
        "grad_norm": commit.grad_norm,
        "seconds": result.seconds,
        "tokens": commit.count,
        "tokens_per_s": commit.count / result.seconds,
        "idle_share": commit.idle_share,
        "peak_memory_mb": commit.peak_memory_mb,
        "waited_s": dict(sorted(commit.waited_s.items())),
        "sent_bytes": commit.sent_bytes,
    }
    if commit.skips:
        line["skipped"] = True
    if commit.HasField("learning_rate"):
        line["learning_rate"] = commit.learning_rate
    if result.HasField("eval_loss"):
        line["eval_loss"] = result.eval_loss
    return line | _workload_metrics(commit.metrics, "") | _workload_metrics(result.eval_metrics, "eval_")


def _workload_metrics(metrics: Mapping[str, float], prefix: str) -> dict[str, float | None]:
    """Return them in order, with None for a value that is not finite, since JSON has no such numbers."""
    return {prefix + name: value if math.isfinite(value) else None for name, value in sorted(metrics.items())}


def script_metrics_line(result: pb.StepResult) -> dict[str, Any]:
    """Return what can be known about a script's step. `seconds` is the mean since the last line."""
    return {"step": result.commit.step, "loss": None, "seconds": result.seconds, "tokens_per_s": None}
