"""On a GPU, spares each receive its wait for the sender's announcement of the message's layout.

Once a step's layouts have all repeated those of the step before, the ranks agree at the commit to trust that the next
step's will too. Receivers then issue their work at once, and senders announce nothing.

A sender that finds another layout cannot call back what its receiver has issued. So it voids the step: it computes no
more, and for each remaining message it sends a stand-in, which is a real message of the expected layout from an earlier
step. Nothing hangs and nothing is aborted. At the commit all ranks learn of it, drop the step and run it again with
announcements. Each void step doubles the number of repeats that it takes to be trusted again.

Rarely a void step cannot be dropped: a layer has changed weights that it never changed before, or a kernel has failed
on a stand-in. The job then goes back to its last snapshot, and goes on without forecasts.
"""

import torch

from stageward.spec.checks import Check
from stageward_worker.private_torch import has_gradient_hooks
from stageward_worker.rank.comm.backends.base import Backend, Wire
from stageward_worker.rank.comm.channels import AnnouncedChannel
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.comm.messages import EMPTY, Buffer, MessageLayout
from stageward_worker.rank.pipeline.model import Model


class ForecastFailed(Exception):
    """A void step could not be dropped. That is no fault of the workload's."""


def may_repeat_steps(model: Model) -> bool:
    """Whether the job has made sure that a step which is run again reads the same data and finds the same state."""
    return {Check.DATA, Check.STATE}.isdisjoint(model.context.job.waive)


class Forecast:
    """Whether layouts are trusted in the step under way, and what has come of that."""

    def __init__(self, backend: Backend, hosts: HostGroup, model: Model) -> None:
        self._backend, self._hosts, self._replay = backend, hosts, model.replay
        self._parameters = model.sharding.trainable.values()
        self._untracked = model.untracked_state()
        self._key = ""
        """The key in the ranks' store that is set if the step under way is void."""
        self.trusted = False
        self.void = False
        """Whether this rank knows that the step will be dropped."""
        self.repeated = True
        """Whether every message that this rank has sent in this step had the same layout as in the step before."""
        self._repeats, self._repeats_needed = 0, 1

    def vote(self) -> bool:
        """Return this rank's vote for trusting the next step's layouts, once this step has been issued.

        It is in favour if the layouts have repeated, and running the step a second time would have done no harm.
        """
        return self.repeated and not self._replay.lost_in_step() and not self._may_hide_state()

    def begin_step(self, step: int) -> None:
        self._key = f"void step/{step}"
        self.void, self.repeated = False, True
        if self._untracked:
            self._untracked.begin_step()

    def declare_void(self) -> None:
        """Void the step. This comes before the first stand-in is sent, so any rank that gets one can find out."""
        self.void = True
        self._hosts.wait(lambda: self._hosts.store.set(self._key, ""))

    def excuses_error(self) -> bool:
        """Whether an exception may come from a stand-in that does not fit this step's data. If so, the step is void."""
        if self.trusted:
            # This host may be ahead of the sender's. Once the message has arrived, the sender has set the key if it was
            # a stand-in.
            self._backend.drain()
            self.void = self._is_void_anywhere()
        return self.void

    def check_error(self, error: Exception) -> None:
        """Raise `ForecastFailed` in place of an error that ends the attempt, if a stand-in may have caused it."""
        if self.trusted and self._is_void_anywhere():
            raise ForecastFailed("a kernel failed on the message that stood in for it") from error

    def settle(self, *, all_voted: bool, any_void: bool) -> None:
        """Decide whether to trust the next step's layouts. Every rank calls it at the commit, with equal arguments."""
        self._repeats = self._repeats + 1 if all_voted and not any_void else 0
        self._repeats_needed *= 2 if any_void else 1
        self.trusted = self._repeats >= self._repeats_needed
        if any_void and self._untracked:
            self._untracked.undo_step()
        if any_void and (changed := self._replay.lost_in_step()):
            raise ForecastFailed(f"a layer had changed {changed[0]} by then")

    def _may_hide_state(self) -> bool:
        """Whether the step may have changed what cannot be put back: an iterator, a hook's state or a large tensor."""
        if self._untracked and (self._untracked.has_iterator or self._untracked.has_lost()):
            return True
        has_hooks = any(map(has_gradient_hooks, self._parameters))
        return has_hooks or self._replay.reaches_iterator()

    def _is_void_anywhere(self) -> bool:
        return self._hosts.wait(lambda: self._hosts.store.check([self._key]))


class ForecastChannel:
    """The channel of training steps, which expects each message to have the layout that it had in the step before.

    While the forecast is trusted it uses the bare wire. Otherwise it announces its layouts as usual, and keeps a copy
    of one message for each layout that repeats, as the stand-in for a void step.
    """

    def __init__(self, announced: AnnouncedChannel, forecast: Forecast) -> None:
        self._announced, self._forecast = announced, forecast
        self._wire: Wire = announced.wire
        self._last_step: list[MessageLayout] = []
        self._this_step: list[MessageLayout] = []
        self._stand_ins: dict[bytes, torch.Tensor] = {}
        self.layout = EMPTY

    def send(self, buffer: Buffer) -> None:
        forecast, expected = self._forecast, self._expected()
        repeats = expected is not None and buffer.layout.text == expected.text
        if forecast.trusted:
            assert expected
            if not (repeats or forecast.void):
                forecast.declare_void()
            self._wire.send(self._stand_ins[expected.text] if forecast.void else buffer.frame)
            self._note(expected)
            return
        forecast.repeated &= repeats
        if repeats and buffer.layout.text not in self._stand_ins:
            self._stand_ins[buffer.layout.text] = buffer.frame.clone()
        self._announced.send(buffer)
        self._note(buffer.layout)

    def receive(self, buffer: Buffer) -> None:
        if self._forecast.trusted:
            buffer.fit(self._last_step[len(self._this_step)])
            self._wire.receive(buffer.frame)
        else:
            self._announced.receive(buffer)
        self._note(buffer.layout)

    def flush(self) -> None:
        self._announced.flush()
        self._last_step, self._this_step = self._this_step, []
        for text in self._stand_ins.keys() - {layout.text for layout in self._last_step}:
            del self._stand_ins[text]

    def _expected(self) -> MessageLayout | None:
        return self._last_step[len(self._this_step)] if self._last_step else None

    def _note(self, layout: MessageLayout) -> None:
        self.layout = layout
        self._this_step.append(layout)
