"""One attempt at training: connect, find the place to go on from, and step until the job ends or is aborted."""

from contextlib import suppress
from functools import partial

from stageward_proto import control_pb2 as pb
from stageward_proto.phases import Phase
from stageward_proto.programs import entries_of
from stageward_worker.rank.comm.backends.base import Backend
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.monitoring.progress import Progress
from stageward_worker.rank.monitoring.reporter import Reporter
from stageward_worker.rank.pipeline.connections import Connections
from stageward_worker.rank.pipeline.order import check_order
from stageward_worker.rank.speed.trusted_shapes import ShapesChanged, shape_policy_for
from stageward_worker.rank.training.context import AttemptContext
from stageward_worker.rank.training.loop import TrainingLoop
from stageward_worker.rank.training.rank_state import RankState
from stageward_worker.rank.training.resuming import Resumer


class Attempt:
    """Carries out one order to train. All that it opens ends with it, and `RankState` is what remains."""

    def __init__(
        self,
        rank_state: RankState,
        order: pb.Order,
        backend: Backend,
        hosts: HostGroup,
        progress: Progress,
        reporter: Reporter,
    ) -> None:
        model = rank_state.model
        assert model
        job = model.context.job
        connections = Connections(model, order.program, backend, hosts, progress, rank_state.snapshots.before_change)
        self._shapes = shape_policy_for(order, model, connections, backend, hosts)
        output = rank_state.open_output(job, order.attempt)
        check_order(model, entries_of(order.program.training))
        self._context = AttemptContext(
            order, job, rank_state, model, backend, hosts, connections, output, progress, reporter
        )

    def run(self) -> None:
        """Resume, and train to the last step or until the ranks agree to stop."""
        try:
            self._resume_and_train()
        except ShapesChanged:
            self._context.rank_state.restored = False
            raise
        except Exception as error:
            self._raise_underlying_cause(error)
            raise

    def _resume_and_train(self) -> None:
        context = self._context
        context.progress.phase = Phase.STARTING
        update = partial(context.rank_state.update_weights, backend=context.backend, progress=context.progress)
        resumption = Resumer(context.rank_state, context.order, context.output, context.hosts).resume(update)
        TrainingLoop(context, self._shapes, resumption).run()

    def _raise_underlying_cause(self, error: Exception) -> None:
        """Raise another error if the workload only failed on what a broken link left behind, or on a placeholder."""
        with suppress(RuntimeError):  # The GPU's own error, which `error` tells better.
            self._context.backend.check_links()
        self._shapes.check_error(error)
