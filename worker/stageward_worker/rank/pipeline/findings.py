"""What the rehearsal has found out about a workload, and training has to allow for.

Layers go by their index, and parameters by all of their names. The defaults describe an ordinary model. The coordinator
stores the findings with the job, as one flat object, so a field keeps its name and a new one needs a default.
"""

from pydantic import BaseModel

from stageward_worker.rank.state.objects import Location, Outside, Written
from stageward_worker.workloads.whole.outline import Outline


class _WorkloadFindings(BaseModel):
    """How the workload's `layer` and `microbatch` have to be called."""

    outline: Outline | None = None
    """The layers of a model that is given whole."""
    builds_in_order: bool = False
    """Whether what `layer(index)` builds depends on the earlier calls."""
    every_stage_asks: bool = False
    """Whether `microbatch` leaves something that a layer may read, so that every stage has to call it."""
    data_digest: str = ""
    """A hash of the first micro-batch, by which a resume notices other data."""


class _StateFindings(BaseModel):
    """What changes in a step besides the optimizer's update, and so has to be saved and restored.

    Outside state is what lies in no layer: the workload object's attributes, and the globals of the user's modules.
    """

    changed_in_forward: list[str] = []
    """The parameters that a forward changes."""
    changed_in_evaluation: list[str] = []
    """The parameters that an evaluation changes, or the switch to it and back."""
    stateful: list[int] = []
    """The layers that change plain attributes, their own or outside ones."""
    outside: dict[int, list[Outside]] = {}
    """The outside state that each layer changes. The loss counts as part of the last layer."""
    written: list[Written] = []
    """The outside state that layers change, and that is stale on the stages without them. Training may add to it."""
    untrained: list[int] = []
    """The layers that have no parameter to update. A rank with only those has no optimizer and no scheduler."""
    outside_of_optimizer: list[Outside] = []
    """The outside state that the optimizer or its scheduler changes."""
    shared_by_optimizer: list[Outside] = []
    """The same, and what they change in objects that they share with the outside state."""
    changed_by_data: list[Location] = []
    """The outside state that `microbatch` changes, such as its caches."""
    made_again: list[str] | None = None
    """The attributes that cannot be pickled, but that their owner makes again when they are missing. It is None in the
    stored findings of a release that did not look into this."""


class _BackwardFindings(BaseModel):
    """What the layers' backwards need, and which orders of ops they allow."""

    sparse: dict[str, int] = {}
    """For each parameter with a sparse gradient, how many of its dimensions are sparse."""
    random_in_backward: list[int] = []
    """The layers that draw random numbers in their backward."""
    not_recomputed: list[int] = []
    """The layers that would get other gradients if their forward were run again."""
    not_split: list[int] = []
    """The layers that would get other gradients from a split backward."""
    order_dependent: dict[int, str] = {}
    """The layers whose output depends on the micro-batches before, each with the state that makes it so."""
    one_at_a_time: dict[int, str] = {}
    """The layers that need each backward before the next forward, each with the state that makes it so."""


class _SpeedFindings(BaseModel):
    """Which speed-ups give this model's own results. Of the code that trains, only `speed` reads these."""

    plain_products: list[int] = []
    """The layers that would get other results if their gradients were added in place."""
    loss_chunk_tokens: int = 0
    """On how many tokens at a time the last layer and the loss run. With 0 they run on whole micro-batches."""


class _RepeatFindings(BaseModel):
    """Which layers give other bits each time. Both are None in the findings of a release that did not look."""

    inexact_forwards: list[int] | None = None
    inexact_backwards: list[int] | None = None


class Findings(_WorkloadFindings, _StateFindings, _BackwardFindings, _RepeatFindings, _SpeedFindings):
    """All that the rehearsal has found, with the warnings that it has for the user."""

    warnings: list[str] = []

    def warn(self, layer: int | None, text: str) -> None:
        """Add a warning, unless another layer has had the same. `text` follows the layer's name, if there is one."""
        if not any(warning.endswith(text) for warning in self.warnings):
            self.warnings.append(text if layer is None else f"{self._title_of(layer)} {text}")

    def _title_of(self, layer: int) -> str:
        return f"Layer {layer} ({self.outline.layers[layer].name})" if self.outline else f"Layer {layer}"
