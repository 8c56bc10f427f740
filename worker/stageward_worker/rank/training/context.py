"""What the parts of one attempt share."""

from dataclasses import dataclass

from stageward.spec.job import Job
from stageward_proto import control_pb2 as pb
from stageward_worker.rank.comm.backends.base import Backend
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.monitoring.progress import Progress
from stageward_worker.rank.monitoring.reporter import Reporter
from stageward_worker.rank.pipeline.connections import Connections
from stageward_worker.rank.pipeline.model.model import Model
from stageward_worker.rank.storage.output import Output
from stageward_worker.rank.training.rank_state import RankState


@dataclass(frozen=True)
class AttemptContext:
    """The order that an attempt carries out, the model that it trains, and what it has opened to do so."""

    order: pb.Order
    job: Job
    rank_state: RankState
    model: Model
    backend: Backend
    hosts: HostGroup
    connections: Connections
    output: Output
    progress: Progress
    reporter: Reporter
