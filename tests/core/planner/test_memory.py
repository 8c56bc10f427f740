import pytest

from stageward.planner.cuts import Choice
from stageward.planner.memory import predicted_peak
from stageward.plans.builtin_schedules import make_schedule
from stageward.plans.costs import Costs, LayerCost


@pytest.mark.parametrize(
    ("process", "peak"),
    [({}, 1420), ({"base_memory": 300}, 300 + 1420 + 280 + 71), ({"probe_memory": 2000}, 2000)],
    ids=["tensors alone on a GPU", "the process and its heap's gaps on the CPU", "the probe's own peak"],
)
def test_the_peak_is_that_of_the_rank_with_two_microbatches_in_flight(process, peak):
    layer = LayerCost(forward=1, backward_input=1, backward_weight=1, memory=200, state=1000, transient=20)
    choice = Choice("1f1b", make_schedule("1f1b", 2, 4), (1, 1))
    assert predicted_peak(choice, Costs(layers=(layer, layer), **process)) == pytest.approx(peak)
