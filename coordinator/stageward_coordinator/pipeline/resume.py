"""Finds the newest commit that all ranks can go on from. It does no I/O."""

from collections.abc import Sequence

from stageward_proto import control_pb2 as pb


def last_commit(ranks: Sequence[pb.HeldState]) -> pb.Commit | None:
    """Return the newest commit, if every rank has it or can catch up with it."""
    if not all(held.HasField("committed") for held in ranks):
        return None
    newest = max((held.committed for held in ranks), key=lambda commit: commit.step)
    # A step is finished once any rank has committed it. The others can catch up if they still hold its gradients.
    for held in ranks:
        reachable_step = held.committed.step + 1 if held.gradients else held.committed.step
        if reachable_step < newest.step:
            return None
    return newest
