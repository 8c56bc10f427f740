import pytest

from benchmarks.planner import PUBLISHED
from stageward.errors import BadInput
from stageward.plans.builtin_schedules import SCHEDULES, make_schedule
from stageward.plans.costs import Costs, LayerCost, TiedCost, unit_costs
from stageward.plans.lowering import Routing, lower
from stageward.plans.simulator import ideal_step_time, simulate
from stageward.plans.trace import perfetto_trace

BUBBLE_RATES = {"1f1b": [0.2431, 0.2347, 0.2552, 0.2646], "zero_bubble": [0.1585, 0.1323, 0.1397, 0.1421]}


@pytest.mark.parametrize("name", BUBBLE_RATES)
def test_it_reproduces_the_published_bubble_rates(name):
    rates = []
    for ranks, microbatches, forward, inputs, weights, transfer in PUBLISHED:
        layer = LayerCost(forward=forward, backward_input=inputs, backward_weight=weights, memory=1)
        costs, cut = Costs(layers=[layer] * ranks, transfer=transfer), [1] * ranks
        plan = lower(make_schedule(name, ranks, microbatches), Routing(), cut, costs)
        rates.append(round(simulate(plan, costs.of_stages(cut)).bubble_rate, 4))
    assert rates == BUBBLE_RATES[name]


@pytest.mark.parametrize(("name", "peaks"), [("gpipe", [8] * 4), ("1f1b", [4, 3, 2, 1]), ("zero_bubble", [4] * 4)])
def test_memory_is_held_from_the_forward_to_the_last_backward(name, peaks):
    simulation = simulate(lower(make_schedule(name, 4, 8), Routing()), unit_costs(4).of_stages([1] * 4))
    assert [rank.peak_memory for rank in simulation.ranks] == peaks


@pytest.mark.parametrize(("name", "tail", "peaks"), [("interleaved", 100 + 2 + 10, [25, 23]), ("zbv", 2 + 10, [24, 6])])
def test_each_rank_pays_once_for_a_tied_parameter_and_two_ranks_for_its_sum(name, tail, peaks):
    layer = LayerCost(forward=0, backward_input=0, backward_weight=0, memory=1, update=1, state=1)
    costs = Costs(layers=[layer] * 4, tied=[TiedCost(layers=(0, 3), update=10, state=18, sum=100)])
    simulation = simulate(lower(make_schedule(name, 2, 4), Routing()), costs.of_stages([1] * 4))
    assert (simulation.step_time, [rank.peak_memory for rank in simulation.ranks]) == (tail, peaks)
    with pytest.raises(BadInput, match="there is no layer 4"):
        Costs.parse(costs.model_dump() | {"tied": [{"layers": [0, 4]}]})


@pytest.mark.parametrize("name", SCHEDULES)
def test_overlapped_transfers_cost_only_their_latency_and_others_more(name):
    schedule = make_schedule(name, 3, 7)
    layers = [
        LayerCost(forward=1 + n % 3, backward_input=2, backward_weight=n / 3, memory=1) for n in range(schedule.stages)
    ]
    costs, cut = Costs(layers=layers, transfer=0.4), [1] * schedule.stages
    times = [
        simulate(lower(schedule, Routing.of_policy(policy, 3), cut, costs), costs.of_stages(cut)).step_time
        for policy in ("overlap", "default")
    ]
    assert times[0] == pytest.approx(ideal_step_time(schedule, costs.of_stages(cut)))
    assert times[1] > times[0]


def test_a_trace_has_a_track_for_each_stream_and_an_arrow_for_each_transfer():
    costs = unit_costs(2).model_copy(update={"transfer": 0.5}).of_stages([1, 1])
    events = perfetto_trace(simulate(lower(make_schedule("1f1b", 2, 3), Routing()), costs).spans, 1000)["traceEvents"]
    assert [e["args"]["name"] for e in events if e["name"] == "thread_name"] == ["default", "recv", "send"] * 2
    starts, ends = ({e["id"]: e for e in events if e["ph"] == phase} for phase in "sf")
    assert len(starts) == len(ends) == 6
    assert all(starts[id]["ts"] < ends[id]["ts"] and starts[id]["pid"] != ends[id]["pid"] for id in starts)


def test_the_replicas_sums_follow_each_ranks_last_op():
    """The second rank ends two units before the first, which hides that much of its sum."""
    layers = [LayerCost(forward=1, backward_input=1, backward_weight=1, memory=1, sum=time) for time in (1, 5)]
    assert (
        simulate(lower(make_schedule("1f1b", 2, 1), Routing()), Costs(layers=layers).of_stages([1, 1])).step_time == 9
    )
