"""The lower bound, held against a search through every plan of a tiny model."""

import random
from functools import cache
from itertools import product

import pytest

from stageward.planner.bounds import lower_bound
from stageward.planner.supply_bound import supply_bound
from stageward.plans.costs import Costs, LayerCost


def has_plan_within(deadline, costs, ranks, microbatches):
    """Try each layer on each rank, and with its backward split, whole or recomputed."""
    ways = []
    for layer in costs.layers:
        whole = layer.model_copy(update={"backward_input": layer.whole_backward, "backward_weight": 0})
        is_cheaper_whole = layer.backward is not None
        ways.append({layer, layer.recomputed(), whole if is_cheaper_whole else layer})
    return any(
        has_order_within(deadline, layers, placement, costs, microbatches)
        for placement in product(range(ranks), repeat=len(ways))
        if list(dict.fromkeys(placement)) == list(range(ranks))
        for layers in product(*ways)
    )


def has_order_within(deadline, layers, placement, costs, microbatches):
    """Try every order of the ops. A lane is one kind of op of one layer, and takes the micro-batches in turn."""
    count = len(layers)
    forwards = [(index, "forward") for index in range(count)]
    path = forwards + [(index, "backward_input") for index in reversed(range(count))]
    lanes = path + [(index, "backward_weight") for index in range(count)]
    sources = [None, *range(2 * count - 1), *(path.index((index, "backward_input")) for index in range(count))]
    ranks = [placement[index] for index, _ in lanes]
    times = [getattr(layers[index], kind) for index, kind in lanes]
    takes = [layers[index].memory * {"forward": 1, "backward_weight": -1}.get(kind, 0) for index, kind in lanes]

    def delay(lane):
        return costs.transfer * (ranks[lane] != ranks[sources[lane]])

    @cache
    def still_to_come(lane):
        readers = [other for other, source in enumerate(sources) if source == lane]
        return max((delay(other) + times[other] + still_to_come(other) for other in readers), default=0)

    @cache
    def can_finish(ends, now):
        """Ops are added in the order of their starts, of which the last was `now`."""
        if all(len(lane_ends) == microbatches for lane_ends in ends):
            return True
        starts = {}
        for lane, source in enumerate(sources):
            own = [other for other, rank in enumerate(ranks) if rank == ranks[lane]]
            free_at = max((ends[other][-1] for other in own if ends[other]), default=0)
            left = microbatches - len(ends[lane])
            if not left:
                continue
            work_left = sum((microbatches - len(ends[other])) * times[other] for other in own)
            if max(now, free_at) + max(work_left, left * times[lane] + still_to_come(lane)) > deadline:
                return False
            if source is None:
                starts[lane] = free_at
            elif len(ends[source]) > len(ends[lane]):
                starts[lane] = max(free_at, ends[source][len(ends[lane])] + delay(lane))
            if sum(len(ends[other]) * takes[other] for other in own) + takes[lane] > costs.memory_limit:
                starts.pop(lane, None)
        return any(
            can_finish((*ends[:lane], (*ends[lane], start + times[lane]), *ends[lane + 1 :]), start)
            for lane, start in starts.items()
            if start >= now and start + times[lane] <= deadline
        )

    return can_finish(((),) * len(lanes), 0)


def tiny_model(seed):
    """Its costs are whole numbers, and so is the time of its best plan."""
    pick = random.Random(seed)
    count, ranks, microbatches = pick.choice(((3, 2, 2), (3, 2, 3), (4, 2, 2), (4, 3, 2), (2, 2, 4), (3, 1, 2)))
    layers = []
    for _ in range(count):
        size = pick.choice((1, 1, 2, 5))
        inputs = size * pick.randint(0, 2)
        weights = size * pick.randint(0, 2)
        layer = LayerCost(
            forward=size * pick.randint(1, 2),
            backward_input=inputs,
            backward_weight=weights,
            backward=pick.choice((None, None, None, pick.randint(0, inputs + weights))),
            memory=pick.choice((0, 2, 2, 4)),
            recomputed_memory=pick.choice((None, None, 0)),
        )
        layers.append(layer)
    limit = max(layer.memory for layer in layers) * pick.choice((2, 3, 100)) + 1
    return Costs(layers=layers, transfer=pick.choice((0, 1, 4)), memory_limit=limit), ranks, microbatches


@pytest.mark.parametrize("seed", [*range(40), *(pytest.param(n, marks=pytest.mark.full) for n in range(40, 400))])
def test_no_plan_beats_the_bound(seed):
    model = tiny_model(seed)
    assert not has_plan_within(lower_bound(*model) - 1e-6, *model)


def test_the_bound_is_mostly_reached():
    models = list(map(tiny_model, range(20)))
    assert sum(has_plan_within(lower_bound(*model) + 0.01, *model) for model in models) >= 12


def test_the_rank_of_a_heavy_head_has_no_time_for_a_block():
    block = LayerCost(forward=1, backward_input=1, backward_weight=1, memory=1)
    head = LayerCost(forward=6, backward_input=6, backward_weight=6, memory=6)
    # The head's rank needs 49 + 16 * 18 for it alone, and 32 more for a block's backwards. So the others take 7 each.
    assert lower_bound(Costs(layers=[*[block] * 49, head]), 8, 16) == pytest.approx(6 + 16 * 7 * 3, abs=0.1)


def test_ranks_wait_for_a_heavy_heads_gradients():
    block = LayerCost(forward=1, backward_input=1, backward_weight=0, memory=1)
    head = LayerCost(forward=5, backward_input=5, backward_weight=0, memory=1)
    # The second gradient leaves the head at 24 + 20. By then the blocks have done at most 72 + 10, and it 20.
    assert supply_bound(Costs(layers=[*[block] * 24, head]), 4, 3) >= 44 + (144 - 82 + 10) / 4


def test_rounding_never_raises_the_bound_of_one_rank_above_its_work():
    pick = random.Random(0)
    for _ in range(300):
        sizes = pick.choices((0, 0.1, 1, 5), k=pick.randint(1, 12))
        layers = [LayerCost(forward=size, backward_input=size, backward_weight=0.8 * size, memory=1) for size in sizes]
        assert lower_bound(Costs(layers=layers), 1, 8) == pytest.approx(8 * 2.8 * sum(sizes))
