import random
from itertools import product

import pytest

from benchmarks.planner import best_of_torch, random_profiles
from stageward.errors import BadInput
from stageward.planner import bounds, search
from stageward.planner.auto import choose
from stageward.planner.bounds import lower_bound
from stageward.planner.choice import choice_for
from stageward.planner.cuts import balanced_cut
from stageward.planner.polish import Polisher
from stageward.plans.builtin_schedules import make_schedule
from stageward.plans.costs import Costs, LayerCost, TiedCost
from stageward.plans.lowering import Routing, lower
from stageward.plans.simulator import ideal_step_time, peak_memory, simulate
from stageward.plans.verifier import verify
from stageward.spec.job import Pipeline


@pytest.fixture(autouse=True)
def _short_search(monkeypatch):
    monkeypatch.setattr(search, "_OPS_BUDGET", 60_000)


def costs_of(sizes, **more):
    return Costs(
        layers=[LayerCost(forward=s, backward_input=s, backward_weight=0.8 * s, memory=s) for s in sizes], **more
    )


def simulated(choice, costs):
    plan = lower(choice.schedule, Routing(), choice.layers_per_stage, costs)
    assert verify(plan).verdict == "safe"
    assert sum(plan.layers_per_stage) == len(costs.layers)
    return simulate(plan, costs.of_stages(choice.layers_per_stage))


@pytest.mark.parametrize("seed", range(12))
def test_any_costs_give_a_safe_plan_within_the_memory_limit_and_above_the_bound(seed):
    pick = random.Random(seed)
    ranks, microbatches = pick.randint(1, 4), pick.randint(1, 9)
    sizes = [pick.choice((0, 0.1, 1, 1, 5)) for _ in range(pick.randint(ranks, 12))]
    costs = costs_of(sizes, transfer=pick.choice((0, 1)), memory_limit=sum(sizes) * pick.uniform(1, 2) + 0.1)
    simulation = simulated(choose(costs, ranks, microbatches), costs)
    assert len(simulation.ranks) == ranks
    assert simulation.peak_memory <= costs.memory_limit + 1e-6
    assert simulation.step_time >= lower_bound(costs, ranks, microbatches) - 1e-9


def test_a_heavy_head_is_planned_around():
    costs = costs_of([0.05, *[1] * 8, 4], transfer=0.2, memory_limit=12)
    assert simulated(choose(costs, 4, 8), costs).step_time < best_of_torch(costs, 4, 8)[0] / 1.25


def test_a_second_search_brings_a_plan_nearer_to_the_bound(monkeypatch):
    monkeypatch.undo()  # The whole budget.
    *_, (_, costs, ranks, microbatches) = random_profiles(25)
    after_two = simulated(choose(costs, ranks, microbatches), costs)
    monkeypatch.setattr(search, "_FAR", 100)
    after_one = simulated(choose(costs, ranks, microbatches), costs)
    assert after_two.step_time < 1.06 * lower_bound(costs, ranks, microbatches) < after_one.step_time
    assert after_two.peak_memory <= costs.memory_limit + 1e-6


def test_the_price_of_more_stages_and_of_a_split_is_counted():
    cheap = costs_of([1] * 8)
    dear = Costs(layers=[layer.model_copy(update={"backward": 0.9}) for layer in cheap.layers], op_overhead=3)
    shapes = [
        (s.stages > 2, any(op.action == "W" for op in s.ranks[0]))
        for s in (choose(c, 2, 4).schedule for c in (cheap, dear))
    ]
    assert shapes == [(True, True), (False, False)]


def with_states(costs, states):
    layers = (layer.model_copy(update={"state": state}) for layer, state in zip(costs.layers, states, strict=True))
    return costs.model_copy(update={"layers": tuple(layers)})


def test_weights_count_against_the_memory_limit():
    """Six cheap layers would all go to one rank, if they were not large."""
    costs = costs_of([*[0.1] * 6, 3], memory_limit=50)
    assert list(choose(costs, 2, 4).layers_per_stage)[-1] == 1
    large = with_states(costs, [10] * 7)
    assert 40 < simulated(choose(large, 2, 4), large).peak_memory <= 50
    with pytest.raises(BadInput, match="memory limit of 50"):
        choose(with_states(costs, [13] * 7), 2, 4)


def test_a_limit_is_met_where_no_cut_by_time_fits():
    costs = with_states(costs_of([0.1] * 4, memory_limit=10), [9, 3, 3, 3])
    assert simulated(choose(costs, 2, 4), costs).peak_memory <= 10


def test_a_cut_that_no_built_in_schedule_takes_is_still_spread_over_the_ranks():
    """By time alone, the four cheap stages would share a rank."""
    costs = with_states(costs_of([*[0.1] * 4, 3]), [100] * 5)
    assert simulated(choose(costs, 2, 4, [1] * 5), costs).peak_memory < 400


def test_tied_layers_share_a_rank_when_their_sum_is_dear():
    costs = costs_of([1] * 4, transfer=8)
    tied = costs.model_copy(update={"tied": (TiedCost(layers=(0, 3), sum=200),)})
    placements = [choose(each, 2, 8).schedule.placement for each in (costs, tied)]
    assert [placement[0] == placement[-1] for placement in placements] == [False, True]


def test_room_to_spare_is_not_filled_with_microbatches():
    costs = with_states(costs_of([0.1, *[1] * 6, 6]), [0] * 7 + [1000])
    few, many = ([r.peak_memory for r in simulated(choose(costs, 2, count), costs).ranks] for count in (16, 160))
    assert min(many) < 1.5 * min(few)


def test_the_same_costs_give_the_same_plan_and_a_given_cut_is_kept():
    costs = costs_of([1, 2, 1, 1, 3, 1], transfer=0.1)
    assert choose(costs, 2, 6).schedule.ranks == choose(costs, 2, 6).schedule.ranks
    assert list(choose(costs, 2, 6, [1, 3, 2]).layers_per_stage) == [1, 3, 2]


def test_what_cannot_be_planned_is_refused():
    with pytest.raises(BadInput, match="memory limit of 1"):
        choose(costs_of([1] * 8, memory_limit=1), 2, 4)
    with pytest.raises(BadInput, match="only 3 layers"):
        choose(costs_of([1] * 3), 4, 4)
    with pytest.raises(BadInput, match="limit is 1,000,000"):
        choose(costs_of([1] * 8), 8, 10**9)


def test_a_cut_evens_out_ranks_rather_than_stages():
    assert balanced_cut([1, 1, 1, 1, 4], [0, 1]) == [4, 1]
    assert balanced_cut([1] * 10 + [8], [0, 1, 1, 0])[::3] == [1, 1]


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "zbv"])
def test_a_named_schedule_keeps_within_the_memory_limit_or_is_refused(schedule):
    costs = with_states(costs_of([0.01] * 8), [30, *[5] * 7])

    def cut(**pipeline):
        pipeline = Pipeline(ranks=2, microbatches=4, schedule=schedule, **pipeline)
        return list(choice_for(pipeline, None, costs).layers_per_stage)

    assert cut(memory_limit_mb=100) == cut() != cut(memory_limit_mb=40)
    for pipeline in ({"memory_limit_mb": 30}, {"memory_limit_mb": 40, "layers_per_stage": cut()}):
        with pytest.raises(BadInput, match="over the memory limit"):
            cut(**pipeline)


def test_the_bound_knows_that_layers_cannot_be_divided_and_that_a_gradient_has_to_come_back():
    assert lower_bound(costs_of([3, 1, 1, 1, 1, 3]), 3, 10) == pytest.approx(10 * 2.8 * 4, rel=0.002)
    assert lower_bound(costs_of([1] * 8 + [9]), 4, 2) >= 8 + 2 * 2 * 9 + 8


@pytest.mark.parametrize("seed", range(40))
def test_packing_never_rules_out_what_some_assignment_does(seed):
    pick = random.Random(seed)
    sizes, ranks = [pick.choice((0, 0.1, 1, 1, pick.uniform(1, 2), 5)) for _ in range(6)], pick.randint(1, 3)
    taken = [pick.uniform(0, 2) for _ in range(ranks)]
    best = min(
        max(
            lost + sum(size for size, own in zip(sizes, homes, strict=True) if own == rank)
            for rank, lost in enumerate(taken)
        )
        for homes in product(range(ranks), repeat=len(sizes))
    )
    assert best - 0.01 <= bounds._least_time(sizes, taken, 0) <= best + 1e-9


@pytest.mark.parametrize("name", ["1f1b", "interleaved", "zero_bubble", "zbv", "dualpipev"])
def test_polishing_keeps_the_ops_the_memory_limit_and_the_order_of_the_forwards(name):
    schedule = make_schedule(name, 4, 8)
    costs = costs_of([1 + stage % 3 / 2 for stage in range(schedule.stages)], transfer=0.4)
    stages = costs.of_stages([1] * schedule.stages)
    limit = max(peak_memory(schedule, stages))
    polisher = Polisher(schedule, stages, limit)
    for _ in range(5):
        polisher.improve()
    polished = polisher.schedule()
    assert verify(lower(polished, Routing())).verdict == "safe"
    assert ideal_step_time(polished, stages) <= polisher.step_time + 1e-9
    gain = ideal_step_time(schedule, stages) - polisher.step_time
    assert gain > (1e-6 if name in ("interleaved", "zero_bubble") else -1e-6)
    assert max(peak_memory(polished, stages)) <= limit + 1e-9
    for ops in polished.ranks:
        forwards = sorted((op for op in ops if op.action == "F"), key=lambda op: op.stage)
        assert forwards == sorted(forwards)


def test_transient_memory_counts_against_the_limit():
    plain = costs_of([1] * 4, memory_limit=6)
    layers = (*plain.layers[:-1], plain.layers[-1].model_copy(update={"transient": 4.5}))
    costs = plain.model_copy(update={"layers": layers})
    choice = choose(costs, 2, 4)
    assert choice.schedule.placement.count(choice.schedule.placement[-1]) == choice.layers_per_stage[-1] == 1
    assert 5.5 <= simulated(choice, costs).peak_memory <= 6
    reasons = [choice_for(Pipeline(ranks=2, microbatches=4, memory_limit_mb=mb), None, costs).reason for mb in (6, 5)]
    assert ["on top of the memory limit" in reason for reason in reasons] == [False, True]
