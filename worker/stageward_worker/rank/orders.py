"""Receives a rank's orders from its agent, and has them carried out one at a time."""

import _thread
import os
import signal
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from queue import SimpleQueue

from stageward_proto import control_pb2 as pb
from stageward_proto.phases import Phase
from stageward_worker.rank.comm.cancellation import Cancellation
from stageward_worker.rank.monitoring.reporter import Reporter

_BLOCKED_S = 1.0
_HALT = signal.SIGRTMAX
"""Its handler halts the training thread for good, as soon as that runs any Python again."""


class Orders:
    """Carries out a rank's orders on the main thread, which is also called the training thread.

    A second thread receives them, so that it can cancel the running one even while the training thread is blocked. If
    the job is ending and the workload's code does not return, a third takes the training thread's place, to save.
    """

    def __init__(
        self,
        agent: Connection,
        reporter: Reporter,
        on_assignment: Callable[[pb.Assignment], None],
        carry_out: Callable[[pb.Order, Cancellation], None],
        prepare_thread: Callable[[], None],
    ) -> None:
        self._agent = agent
        self._reporter = reporter
        self._on_assignment = on_assignment
        self._carry_out = carry_out
        self._prepare_thread = prepare_thread
        self._queue: SimpleQueue[tuple[pb.Order, Cancellation]] = SimpleQueue()
        self._has_replaced_training_thread = False

    def serve(self, first: pb.Assignment) -> None:
        """Carry out orders for as long as the process lives. Call this on the main thread."""
        signal.signal(_HALT, lambda *_: threading.Event().wait())
        threading.Thread(target=self._receive, args=(first,), name="orders", daemon=True).start()
        self._carry_out_all()

    def _carry_out_all(self) -> None:
        queue = self._queue  # A thread that has been replaced must not take orders from its replacement's queue.
        while True:
            self._carry_out(*queue.get())
            self._reporter.hurry()

    def _receive(self, assignment: pb.Assignment) -> None:
        running = None
        cancellation = Cancellation()
        try:
            while True:
                self._on_assignment(assignment)
                if assignment.order != running:
                    cancellation.cancel()
                    running = assignment.order
                    cancellation = Cancellation()
                    self._queue.put((running, cancellation))
                if assignment.order.interrupt and self._is_blocked_before(assignment.order):
                    self._replace_training_thread(assignment.order, cancellation)
                assignment = pb.Assignment.FromString(self._agent.recv_bytes())
        except (EOFError, ConnectionError):
            os.killpg(0, signal.SIGKILL)  # The agent has gone.
        finally:
            traceback.print_exc()
            os._exit(os.EX_SOFTWARE)

    def _is_blocked_before(self, order: pb.Order) -> bool:
        """Whether the training thread fails to turn to the order in time, and no other assignment comes.

        An optimizer's update is waited for, however long it takes.
        """
        while not self._has_replaced_training_thread and self._reporter.progress.attempt < order.attempt:
            if self._agent.poll(_BLOCKED_S):
                return False
            progress = self._reporter.progress
            if progress.attempt < order.attempt and progress.phase is not Phase.UPDATING:
                return True
        return False

    def _replace_training_thread(self, order: pb.Order, cancellation: Cancellation) -> None:
        """Halt the training thread, and have a new one carry out this order and all later ones.

        No weight changes before the commit, so the state is as sound as after an exception in the workload.
        """

        def stand_in() -> None:
            self._prepare_thread()
            self._carry_out_all()

        _thread.interrupt_main(_HALT)
        self._has_replaced_training_thread = True
        self._queue = SimpleQueue()
        self._queue.put((order, cancellation))
        threading.Thread(target=stand_in, name="saving", daemon=True).start()
