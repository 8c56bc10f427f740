"""A step's result, in the form in which users see it."""

from typing import Any

from stageward_proto import control_pb2 as pb


def metrics_line(result: pb.StepResult) -> dict[str, Any]:
    """A step as `metrics.jsonl` records it."""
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
    return line | {"eval_loss": result.eval_loss} if result.HasField("eval_loss") else line


def script_metrics_line(result: pb.StepResult) -> dict[str, Any]:
    """What can be known about a script's step. `seconds` is the mean since the last line."""
    return {"step": result.commit.step, "loss": None, "seconds": result.seconds, "tokens_per_s": None}
