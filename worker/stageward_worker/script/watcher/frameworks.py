"""Fills the journal: with the script's collectives, and with what DDP, FSDP, ZeRO and data loaders do between them.

This runs on the script's own threads. An error here only leaves a hang less well explained, so none is let out.
"""

import sys
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from stageward_worker.script.watcher import private_torch
from stageward_worker.script.watcher.gradients import DdpModels
from stageward_worker.script.watcher.journal import IssuingCall, Journal
from stageward_worker.script.watcher.origins import OpOrigin, Origins
from stageward_worker.script.watcher.purposes import OpPurpose

_Method = Callable[..., Any]

_OF_DDP = (OpPurpose.SETUP, OpPurpose.DDP_BUFFERS, OpPurpose.DDP_BUCKETS, OpPurpose.DDP_GRADIENTS, OpPurpose.JOIN)


class Frameworks:
    """The journal, with all that writes to it."""

    def __init__(self) -> None:
        self.journal = Journal()
        self.origins = Origins()
        self.ddp_models = DdpModels()
        self._forwards: WeakKeyDictionary[Any, OpOrigin | None] = WeakKeyDictionary()

    def install(self) -> None:
        private_torch.observe_frameworks(
            ddp_made=self.ddp_models.add,
            ddp_forward=self._note_ddp_forward,
            sharded_forward=self._note_sharded_forward,
            batch=self._note_batch,
            optimizer_step=self._note_optimizer_step,
        )
        private_torch.patch_coalesced_broadcast(self._broadcasting)

    def forget(self) -> None:
        self.journal.forget()
        self.ddp_models.by_reducer = {}
        self._forwards.clear()

    def note_collective(self, group: str, name: str, *, is_of_cpp: bool = False) -> IssuingCall | None:
        """Note a collective that this thread is about to issue. Those of DDP's C++ code are noted otherwise."""
        try:
            frame = sys._getframe(2)  # Past the wrapper.
            origin = self.origins.find(group, name, frame)
            if is_of_cpp and (origin.purpose is OpPurpose.OWN or origin.purpose in _OF_DDP):
                return None
            self.note_backwards()
            return self.journal.note_issue(origin, frame)
        except Exception:
            return None

    def note_backwards(self, *, is_after_step: bool = False) -> None:
        """Note each backward of DDP that has begun since the last event."""
        for model in self.ddp_models.by_reducer.values():
            if model.is_awaiting_backward or (is_after_step and not model.is_settled):
                model.look()
                model.is_settled = is_after_step
                if model.is_awaiting_backward and model.times_after != model.times_before:
                    model.is_awaiting_backward = False
                    self.journal.note_in_open_step(model.reduction)

    def _note_ddp_forward(self, reducer: Any) -> None:
        self.note_backwards()
        forward = self.origins.local_event(OpPurpose.DDP_FORWARD, sys._getframe(private_torch.OBSERVING_FRAMES))
        step = self.journal.note(forward, None)
        self.ddp_models.by_reducer[id(reducer)].expect_backward(step)

    def _note_sharded_forward(self, module: Any, find_group: Callable[[], Any]) -> None:
        try:
            origin = self._forwards[module]
        except KeyError:
            origin = self._forwards[module] = self._sharded_forward(module, find_group)
        if origin:
            self.journal.note(origin, sys._getframe(private_torch.OBSERVING_FRAMES))

    def _sharded_forward(self, module: Any, find_group: Callable[[], Any]) -> OpOrigin | None:
        """A module without parameters may be skipped freely."""
        if next(module.parameters(), None) is None:
            return None
        name = self.origins.module_names.of(module)
        return OpOrigin(find_group().group_name, "", OpPurpose.SHARDED_FORWARD, module=name)

    def _note_batch(self) -> None:
        frame = sys._getframe(private_torch.OBSERVING_FRAMES)
        self.note_backwards()
        self.journal.note(self.origins.local_event(OpPurpose.BATCH, frame), frame)

    def _note_optimizer_step(self) -> None:
        self.note_backwards(is_after_step=True)
        self.journal.note_optimizer_step(sys._getframe(private_torch.OBSERVING_FRAMES))

    def _broadcasting(self, broadcast: _Method) -> _Method:
        def broadcast_coalesced(*args: Any, **kwargs: Any) -> Any:
            group = getattr(args[0], "group_name", "") if args else ""
            issue = self.note_collective(group, "broadcast")
            try:
                return broadcast(*args, **kwargs)
            finally:
                note_return(issue)

        return broadcast_coalesced


def note_return(issue: IssuingCall | None) -> None:
    if issue:
        issue.returned_ns = time.time_ns()
