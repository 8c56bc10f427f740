"""The processes that a job needs."""

from collections.abc import Hashable
from typing import NamedTuple

from stageward_proto import control_pb2 as pb


class Launch(NamedTuple):
    """How many ranks a job runs with, and what they run."""

    ranks: int
    group_size: int
    """Each run of this many consecutive ranks has to be on one node."""
    launcher: pb.Launcher
    size: Hashable = None
    """The kind's own name for it, if the job can run at several sizes."""
    node_for_each_group: bool = False
    """Whether no two groups may share a node."""
