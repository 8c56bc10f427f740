"""On a GPU, lets a rank post a receive without waiting to be told the message's layout: its shapes and dtypes.

Once a step's layouts have all repeated those of the step before, the ranks agree at the commit to trust that the next
step's will too. Receivers then issue their work at once, and senders announce nothing.

A sender that finds another layout cannot call back what its receiver has issued. So it abandons the step: it computes
no more, and for each remaining message it sends a placeholder, which is a real message of the expected layout from an
earlier step. Nothing hangs and nothing is aborted. At the commit all ranks learn of it, discard the step and run it
again with announcements. Each abandoned step doubles the number of repeats that it takes to be trusted again, so a job
runs at most about log2(steps) steps twice.

Rarely an abandoned step cannot be undone: a layer has changed weights that it never changed before, or a kernel has
failed on a placeholder. The job then goes back to its last snapshot, and announces all shapes from then on.
"""

from collections.abc import Callable, Sequence
from typing import cast

import torch

from stageward.plans.ops import COMPUTE
from stageward.plans.plan import Entry
from stageward.spec.checks import Check
from stageward_proto import control_pb2 as pb
from stageward_worker.private_torch import has_gradient_hooks
from stageward_worker.rank.comm.backends.base import Backend, Wire
from stageward_worker.rank.comm.channels import AnnouncedChannel
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.comm.messages import EMPTY, Buffer, MessageLayout
from stageward_worker.rank.monitoring.progress import Progress
from stageward_worker.rank.pipeline.commit import Vote
from stageward_worker.rank.pipeline.connections import Connections
from stageward_worker.rank.pipeline.executor import Executor
from stageward_worker.rank.pipeline.model.model import Model


class ShapesChanged(Exception):
    """Trusted shapes have changed in a step that cannot be undone. That is no fault of the workload's."""


class ShapePolicy:
    """How an attempt's receivers learn the shapes of their messages. In this plain form, each one is announced."""

    is_abandoned = False
    """Whether this rank knows that the step under way has to be run again."""

    def executor(
        self, entries: Sequence[Entry], model: Model, connections: Connections, backend: Backend, progress: Progress
    ) -> Executor:
        """Return the executor of the training steps."""
        return Executor(entries, model.stages, connections.channels, backend, progress, connections.partial_sends)

    def begin_step(self, step: int) -> None:
        pass

    def can_be_trusted(self) -> bool:
        """Return this rank's vote for trusting the next step's shapes, once this step has been issued."""
        return False

    def count_votes(self, votes: Sequence[Vote]) -> None:
        """Decide whether to trust the next step's shapes. Every rank calls it at the commit, with the same votes."""

    def check_error(self, error: Exception) -> None:
        """Raise `ShapesChanged` in place of an error that ends the attempt, if a placeholder may have caused it."""


def shape_policy_for(
    order: pb.Order, model: Model, connections: Connections, backend: Backend, hosts: HostGroup
) -> ShapePolicy:
    """Trust shapes where that gains something, and where a step that is run again finds the same data and state."""
    would_gain = backend.device.type == "cuda" and bool(connections.channels)
    can_repeat_steps = {Check.DATA, Check.STATE}.isdisjoint(model.context.job.waive)
    if would_gain and can_repeat_steps and not order.announce_shapes:
        return TrustedShapes(model, backend, hosts)
    return ShapePolicy()


class TrustedShapes(ShapePolicy):
    """Announces shapes only until they have repeated."""

    def __init__(self, model: Model, backend: Backend, hosts: HostGroup) -> None:
        self._backend = backend
        self._hosts = hosts
        self._replay = model.replay
        self._parameters = model.sharding.trainable.values()
        self._untracked = model.untracked
        self._abandoned_key = ""
        """The key in the ranks' store that is set if any rank has abandoned the step under way."""
        self.is_trusting = False
        self.have_repeated = True
        """Whether every message that this rank has sent in this step had the same layout as in the step before."""
        self._repeats = 0
        self._repeats_needed = 1

    def executor(
        self, entries: Sequence[Entry], model: Model, connections: Connections, backend: Backend, progress: Progress
    ) -> Executor:
        channels = {
            direction: _TrustingChannel(cast(AnnouncedChannel, channel), self)
            for direction, channel in connections.channels.items()
        }
        executor = _TrustingExecutor(entries, model.stages, channels, backend, progress, connections.partial_sends)
        executor.shapes = self
        return executor

    def begin_step(self, step: int) -> None:
        self._abandoned_key = f"abandoned step/{step}"
        self.is_abandoned = False
        self.have_repeated = True

    def can_be_trusted(self) -> bool:
        """Vote in favour if the layouts have repeated, and running the step a second time would have done no harm."""
        return self.have_repeated and not self._replay.irreversible_in_step() and not self._may_hide_state()

    def count_votes(self, votes: Sequence[Vote]) -> None:
        was_abandoned = any(vote.abandons_step for vote in votes)
        if was_abandoned:
            self._repeats = 0
            self._repeats_needed *= 2
        elif all(vote.trusts_shapes for vote in votes):
            self._repeats += 1
        else:
            self._repeats = 0
        self.is_trusting = self._repeats >= self._repeats_needed
        if was_abandoned:
            self._undo_untracked_changes()

    def check_error(self, error: Exception) -> None:
        if self.is_trusting and self._is_abandoned_anywhere():
            raise ShapesChanged("a kernel failed on the placeholder that was sent in that message's place") from error

    def abandon_step(self) -> None:
        """Tell all ranks. This comes before the first placeholder is sent, so any rank that gets one can find out."""
        self.is_abandoned = True
        self._hosts.wait(lambda: self._hosts.store.set(self._abandoned_key, ""))

    def abandon_if_sender_has(self) -> bool:
        """After an op has raised: wait for the device, and abandon the step if any rank has. Return whether so.

        The op may then have failed only because a placeholder does not fit this step's data.
        """
        if self.is_trusting:
            # This host may be ahead of the sender's. Once the message has arrived, the sender has set the key if it was
            # a placeholder.
            self._backend.drain()
            self.is_abandoned = self._is_abandoned_anywhere()
        return self.is_abandoned

    def _undo_untracked_changes(self) -> None:
        """Undo the changes that the rehearsal did not foresee, and raise if the step has made any that cannot be."""
        if self._untracked:
            self._untracked.undo_step()
        lost = self._replay.irreversible_in_step()
        if lost:
            raise ShapesChanged(f"a layer had changed {lost[0]} by then")

    def _may_hide_state(self) -> bool:
        """Whether the step may have changed an iterator, a hook's state, or a tensor that was too large to copy."""
        if self._untracked and (self._untracked.has_iterator or self._untracked.has_lost()):
            return True
        has_hooks = any(map(has_gradient_hooks, self._parameters))
        return has_hooks or self._replay.reaches_iterator()

    def _is_abandoned_anywhere(self) -> bool:
        return self._hosts.wait(lambda: self._hosts.store.check([self._abandoned_key]))


class _TrustingExecutor(Executor):
    """Skips the compute ops of an abandoned step. Transfers and collectives go on, as other ranks wait for them."""

    shapes: TrustedShapes

    def _work(self, entry: Entry) -> Callable[[], None]:
        work = super()._work(entry)
        if entry.op.action not in COMPUTE:
            return work
        layers = self._stages[entry.op.stage].layers

        def unless_abandoned() -> None:
            try:
                if not self.shapes.is_abandoned:
                    work()
            except Exception:
                if not self.shapes.abandon_if_sender_has():
                    raise
            if self.shapes.is_abandoned:
                for index in layers:  # The forward would have waited here for the replicas' parameters.
                    self._batch.before_layer(index)

        return unless_abandoned


class _TrustingChannel:
    """A channel that expects each message to have the layout that it had in the step before.

    While shapes are trusted it uses the bare wire. Otherwise it announces its layouts as usual, and keeps a copy of one
    message for each layout that repeats, as the placeholder for an abandoned step.
    """

    def __init__(self, announced: AnnouncedChannel, shapes: TrustedShapes) -> None:
        self._announced = announced
        self._shapes = shapes
        self._wire: Wire = announced.wire
        self._last_step: list[MessageLayout] = []
        self._this_step: list[MessageLayout] = []
        self._placeholders: dict[bytes, torch.Tensor] = {}
        self.layout = EMPTY

    def send(self, buffer: Buffer) -> None:
        if self._shapes.is_trusting:
            self._send_unannounced(buffer)
        else:
            self._send_announced(buffer)

    def receive(self, buffer: Buffer) -> None:
        if self._shapes.is_trusting:
            buffer.fit(self._expected_layout())
            self._wire.receive(buffer.frame)
        else:
            self._announced.receive(buffer)
        self._note(buffer.layout)

    def flush(self) -> None:
        """End one step's messages, and begin the next step's."""
        self._announced.flush()
        self._last_step = self._this_step
        self._this_step = []
        for text in self._placeholders.keys() - {layout.text for layout in self._last_step}:
            del self._placeholders[text]

    def _send_unannounced(self, buffer: Buffer) -> None:
        expected = self._expected_layout()
        if buffer.layout.text != expected.text and not self._shapes.is_abandoned:
            self._shapes.abandon_step()
        self._wire.send(self._placeholders[expected.text] if self._shapes.is_abandoned else buffer.frame)
        self._note(expected)

    def _send_announced(self, buffer: Buffer) -> None:
        text = buffer.layout.text
        if not self._last_step or text != self._expected_layout().text:
            self._shapes.have_repeated = False
        elif text not in self._placeholders:
            self._placeholders[text] = buffer.frame.clone()
        self._announced.send(buffer)
        self._note(buffer.layout)

    def _expected_layout(self) -> MessageLayout:
        return self._last_step[len(self._this_step)]

    def _note(self, layout: MessageLayout) -> None:
        self.layout = layout
        self._this_step.append(layout)
