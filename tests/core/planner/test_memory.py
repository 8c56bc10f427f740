import pytest

from stageward.planner.cuts import Choice
from stageward.planner.memory import MIB, Estimator, LayerSize, ModelSize, ParameterSize, predicted_peak
from stageward.plans.builtin_schedules import make_schedule
from stageward.plans.costs import Costs, LayerCost
from stageward.spec.job import Job


@pytest.mark.parametrize(
    ("process", "peak"),
    [({}, 1420), ({"base_memory": 300}, 300 + 1420 + 280 + 71), ({"probe_memory": 2000}, 2000)],
    ids=["tensors alone on a GPU", "the process and its heap's gaps on the CPU", "the probe's own peak"],
)
def test_the_peak_is_that_of_the_rank_with_two_microbatches_in_flight(process, peak):
    layer = LayerCost(forward=1, backward_input=1, backward_weight=1, memory=200, state=1000, transient=20)
    choice = Choice("1f1b", make_schedule("1f1b", 2, 4), (1, 1))
    assert predicted_peak(choice, Costs(layers=(layer, layer), **process)) == pytest.approx(peak)


def test_each_communicator_counts_on_a_gpu_and_against_its_size():
    size = ParameterSize(1000 * MIB, 1000 * MIB, 2000 * MIB)
    model = ModelSize([LayerSize(size, MIB, MIB, MIB, 1, 1)] * 4, [((0, 3), ParameterSize(MIB, MIB, MIB))], runtime=0)
    choice = Choice("1f1b", make_schedule("1f1b", 4, 4), (1, 1, 1, 1))

    def estimator(on_gpu=True, **pipeline):
        job = {"steps": 1, "workload": {"python": "a.py:A"}, "pipeline": {"ranks": 4, "microbatches": 4, **pipeline}}
        return Estimator(Job.parse(job), model, on_gpu=on_gpu)

    def nccl(**options):
        return [rank.nccl for rank in estimator(**options).ranks(choice)]

    first, second, *_ = nccl()
    assert (nccl(), nccl(on_gpu=False)) == ([first, second, second, first], [0] * 4)
    assert first > second / 2 > 0  # Half as many channels, and the group of the tied weights.
    assert nccl(max_ctas=32)[1] > second
    fitting = 1024 * MIB + 1.06 * max(rank.peak + rank.nccl for rank in estimator().ranks(choice))
    assert (bool(estimator().fewest_ranks(fitting)), estimator(max_ctas=32).fewest_ranks(fitting - 500 * MIB)) == (
        True,
        None,
    )
