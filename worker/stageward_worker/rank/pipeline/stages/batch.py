"""What one run of an op list works on: a training step's micro-batches, or an evaluation's."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Batch:
    """Which data the stages read in one run, and the hooks that they call as they go."""

    step: int
    training: bool
    upload: Callable[[Any], Any]
    """Copies the workload's data to the device."""
    first_index: int = 0
    """The workload's index for this replica's micro-batch 0."""
    padding: int = 0
    """How many of the first micro-batches only fill up the op list. They get a forward, and count for nothing."""
    audited: bool = False
    """Whether the stages keep a fingerprint of their first micro-batch, for the audit."""

    before_data: Callable[[int, int], None] = lambda layer, position: None
    """Called as a stage begins a forward, with its first layer and the micro-batch's position after the padding."""
    around_forward: Callable[[int], AbstractContextManager[object]] = nullcontext
    """Given that position, returns what is entered around the rest of the forward, once the data has been read."""
    watch: AbstractContextManager[object] = field(default_factory=nullcontext)
    """Entered around the workload's layers and its loss."""
    before_layer: Callable[[int], None] = lambda index: None
    """Called before a layer's forward, to wait for the snapshot's copy of that layer and for its parameter sync."""
    after_layer: Callable[[int, int, Any, Any], None] = lambda microbatch, index, inputs, output: None
    """Called after a layer's forward. The loss counts as the layer after the last."""
    last_backward: Callable[[int], AbstractContextManager[object]] = nullcontext
    """Given a stage's index, returns what is entered around the op that completes that stage's gradients."""
    around_padding: Callable[[], AbstractContextManager[object]] = nullcontext
    """Returns what is entered around the forward of a padding micro-batch, to undo what that changes."""

    read: Callable[[int], tuple[Any, Any]] | None = None
    """Gives the micro-batches by their index, in place of the workload. The probe uses it."""
    loss_scale: float = 1.0
    """What the loss's gradient is multiplied by. The rehearsal uses it."""
