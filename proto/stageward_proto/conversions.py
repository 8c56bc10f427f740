"""Between messages and the forms that the rest of Stageward uses."""

from collections.abc import Iterable, Mapping
from typing import Any

from stageward.plans.ops import Op, parse_op
from stageward.plans.plan import Entry, Plan
from stageward_proto import control_pb2 as pb


def program_of(rank: int, training: Plan, evaluation: Plan | None, collective_streams: Mapping[str, str]) -> pb.Program:
    """What one pipeline rank needs to know of a job's plans."""
    schedule = training.schedule
    return pb.Program(
        layers_per_stage=training.layers_per_stage,
        rank_of_stage=schedule.placement,
        collective_streams=collective_streams,
        microbatches=schedule.microbatches,
        training=map(_entry_message, training.ranks[rank]),
        evaluation=map(_entry_message, evaluation.ranks[rank] if evaluation else ()),
    )


def _entry_message(entry: Entry) -> pb.Entry:
    return pb.Entry(op=str(entry.op), stream=entry.stream, after=map(str, entry.after), buffer=entry.buffer)


def entries_of(messages: Iterable[pb.Entry]) -> list[Entry]:
    return [
        Entry(op_of(m.op), m.stream, tuple(map(op_of, m.after)), m.buffer if m.HasField("buffer") else None)
        for m in messages
    ]


def op_of(text: str) -> Op:
    op = parse_op(text)
    assert op, f"{text!r} was sent as an op"
    return op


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
    return line | {"eval_loss": result.eval_loss} if result.HasField("eval_loss") else line
