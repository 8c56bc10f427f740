"""The short name of a script's collective, send or receive, as incidents and the dashboard show it."""

from stageward_proto import control_pb2 as pb

UNRECORDED = "collective"
"""What a watcher calls an op that it has only counted."""


def called_name(op: pb.CommOp) -> str:
    """Return what the script has called. gloo may run a reduce-scatter as an all-reduce."""
    return op.origin.name or op.name


def describe_op(op: pb.CommOp) -> str:
    """Return a name such as `all_reduce #12` or `send #3 to rank 1`."""
    name = f"{called_name(op)} #{op.number}" if op.number else op.name
    if op.kind == pb.CommOp.COLLECTIVE:
        return name
    peer = f"rank {op.peer}" if op.HasField("peer") else "any rank"
    direction = "to" if op.kind == pb.CommOp.SEND else "from"
    return f"{name} {direction} {peer}"
