"""What the rehearsal has found out about a workload, and training has to allow for."""

from pydantic import BaseModel

from stageward_worker.rank.state.attributes import Outside
from stageward_worker.rank.state.objects import Path


class Findings(BaseModel):
    """Layers go by their index, and parameters by all of their names. The defaults describe an ordinary model.

    The coordinator stores these with the job, so a new field needs a default.
    """

    builds_in_order: bool = False
    """Whether what `layer(index)` builds depends on the earlier calls."""
    every_stage_asks: bool = False
    """Whether `microbatch` leaves something that a layer may read, so that every stage has to call it."""

    data_digest: str = ""
    """A hash of the first micro-batch, by which a resume notices other data."""

    changed_in_forward: list[str] = []
    changed_in_evaluation: list[str] = []
    """The parameters that an evaluation changes, or the switch to it and back."""
    sparse: dict[str, int] = {}
    """For each parameter with a sparse gradient, how many of its dimensions are sparse."""

    stateful: list[int] = []
    """The layers that change plain attributes, their own or those of their surroundings."""
    outside: dict[int, list[Outside]] = {}
    """What each layer changes in its surroundings. The loss counts as part of the last layer."""
    outside_of_optimizer: list[Outside] = []
    shared_by_optimizer: list[Outside] = []
    """Those, and what it changes in objects that both it and the surroundings refer to."""
    changed_by_data: list[Path] = []
    """The places that `microbatch` changes in its surroundings, such as its caches."""
    made_again: list[str] | None = None
    """The attributes that cannot be pickled, but that their owner makes again when they are missing. It is None in the
    findings of a release that did not look into this."""
    order_dependent: dict[int, str] = {}
    """The layers whose output depends on the micro-batches before, each with what carries that over."""
    one_at_a_time: dict[int, str] = {}
    """The layers that need each backward before the next forward, each with the state that makes it so."""

    random_in_backward: list[int] = []
    not_recomputed: list[int] = []
    not_split: list[int] = []
    """The layers that would get other gradients from a split backward."""
    plain_products: list[int] = []
    """The layers that would get other results from the functions of `products`."""
    loss_chunk_tokens: int = 0
    """On how many tokens at a time the last layer and the loss run. With 0 they run on whole micro-batches."""

    warnings: list[str] = []

    def warn(self, layer: int | None, text: str) -> None:
        """Add a warning, unless another layer has had the same. `text` follows the layer's name, if there is one."""
        if not any(warning.endswith(text) for warning in self.warnings):
            self.warnings.append(text if layer is None else f"Layer {layer} {text}")
