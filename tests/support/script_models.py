"""The mistakes of `tests/scripts/models.py`, and what their incidents have to say on any back end."""

from typing import NamedTuple

from tests.support.harness import ROOT
from tests.support.scripts import marked

MODELS = ROOT / "tests/scripts/models.py"


class Mistake(NamedTuple):
    cause: str
    """Words of the incident's first line."""
    cure: str
    module: str | None = None
    mark: str = ""
    """The mark of a line that the first line names."""
    step: int = 6


TOWER = Mistake("the parameters of `vision`", "find_unused_parameters=True", "vision")
EXPERT = Mistake("skipped the sharded module `experts.1`", "dummy input", "experts.1")
BACKWARD = Mistake("skipped its backward", "skip a batch together")
MISTAKES = {
    "skipped_tower": TOWER,
    "skipped_tower_without_logging": TOWER,
    "skipped_tower_in_many_buckets": TOWER,
    "skipped_tower_in_the_last_step": TOWER,
    "skipped_tower_compiled": TOWER,
    "skipped_tower_with_accumulation": TOWER,
    "skipped_backward": BACKWARD._replace(mark="forward"),
    "skipped_backward_and_stepped": BACKWARD,
    "skipped_batch": Mistake("skipped a batch", "skip a batch together", mark="loader"),
    "fewer_batches": Mistake("had fewer batches", "model.join()"),
    "skipped_expert": EXPERT,
    "skipped_sharded_backward": Mistake("another forward in place of the backward", "skip a batch together"),
    "skipped_last_expert": Mistake("skipped the sharded module `experts.2`", "dummy input", "experts.2"),
    "skipped_expert_under_fsdp1": EXPERT,
    "skipped_expert_within_a_shard": Mistake("`experts.1.bias` got no gradient", "0 times", "experts.1"),
    "evaluates_alone": Mistake("DDP's broadcast of the buffers", "model.module", mark="evaluation"),
    "gathers_the_state_alone": Mistake("a full state dict", "only the writing", mark="state"),
    "saves_alone": Mistake("a distributed checkpoint", "if rank == 0", mark="save"),
    "one_more_all_reduce": Mistake("called all_reduce", "equally often", mark="extra"),
    "one_fewer_all_reduce": Mistake("did not", "equally often", mark="log"),
    "skipped_new_group": Mistake("skipped the new_group", "for every group", mark="new_group", step=0),
}


def assert_explained(result, mistake, culprit=1):
    (incident,) = result.incidents
    first_line, _, rest = incident["finding"].partition("\n")
    facts = incident["rank"], incident["step"], incident["parted_step"], incident["module"]
    assert facts == (culprit, mistake.step, mistake.step or None, mistake.module), incident["finding"]
    assert mistake.cause in first_line
    assert mistake.cure in rest
    if mistake.mark:
        assert f"{MODELS.name}:{marked(mistake.mark, MODELS)[1]}" in first_line
    assert result.warnings == []
