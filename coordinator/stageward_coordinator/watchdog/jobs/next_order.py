"""Chooses what ranks that are at rest do next. It is part of the state machine."""

from stageward_coordinator.watchdog.jobs.events import Surveyed
from stageward_proto import control_pb2 as pb


def next_order(survey: Surveyed) -> pb.Order | None:
    """Go on from the last commit, or else from a snapshot, or else from the checkpoints or the very start.

    None means that the job has to start over, and that `survey.used_ranks` need new processes for that.
    """
    if survey.needs_probe:
        return pb.Order(kind=pb.Order.PROBE, rendezvous=survey.rendezvous)

    order = pb.Order(kind=pb.Order.TRAIN, rendezvous=survey.rendezvous)
    order.MergeFrom(survey.training_settings)
    if survey.commit is not None:
        order.commit.CopyFrom(survey.commit)
        return order
    if survey.snapshot is not None:
        if survey.snapshot.needs_conversion:
            order = pb.Order(kind=pb.Order.CONVERT, rendezvous=survey.rendezvous)
        order.snapshot.CopyFrom(survey.snapshot.id)
        order.snapshot_sources.update(survey.snapshot.sources)
        return order
    if survey.used_ranks:
        return None
    return order
