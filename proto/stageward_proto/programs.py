"""Turns a rank's part of a plan into a message, and back."""

from collections.abc import Iterable, Mapping

from stageward.plans.ops import Op, parse_op
from stageward.plans.plan import Entry, Plan
from stageward_proto import control_pb2 as pb


def program_of(rank: int, training: Plan, evaluation: Plan | None, collective_streams: Mapping[str, str]) -> pb.Program:
    """Return what one pipeline rank needs to know of a job's plans."""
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
    return [_entry_of(message) for message in messages]


def _entry_of(message: pb.Entry) -> Entry:
    buffer = message.buffer if message.HasField("buffer") else None
    return Entry(op_of(message.op), message.stream, tuple(map(op_of, message.after)), buffer)


def op_of(text: str) -> Op:
    op = parse_op(text)
    assert op, f"{text!r} was sent as an op"
    return op
