"""Decides where training goes on from, given the state that each rank holds. It does no I/O."""

from collections.abc import Sequence

from stageward_proto import control_pb2 as pb


def resume_point(ranks: Sequence[pb.HeldState]) -> pb.Order | None:
    """The part of an order that names the newest step which all ranks can get to.

    That is the last commit, or else a snapshot. An empty order leaves it to the checkpoints. None means that some ranks
    have trained beyond all of these, and have to be started afresh.
    """
    if all(held.HasField("committed") for held in ranks):
        newest = max((held.committed for held in ranks), key=lambda commit: commit.step)
        # A step is finished once any rank has committed it. The others still hold its gradients.
        if all(held.committed.step + held.gradients >= newest.step for held in ranks):
            return pb.Order(commit=newest)
    if whole := set.intersection(*(set(held.snapshot_steps) for held in ranks)):
        return pb.Order(snapshot_step=max(whole))
    return None if any(held.built for held in ranks) else pb.Order()
