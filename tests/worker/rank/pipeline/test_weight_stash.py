"""A backward sees the weights that it would in a plain loop."""

import torch
from torch import nn

from stageward_worker.rank.pipeline.stages.weight_stash import WeightStash


def add(stash, weight, amount):
    stash.before_data_use(weight)
    weight.data.add_(amount)


def seen_by_backwards(stash, weight, slots, within=lambda: None):
    seen = []
    for slot in slots:
        with stash.backward(slot, is_last=True):
            seen.append(weight.item())
            within()
    return seen


def after_forwards_that_add(amounts, *, is_recomputed=False):
    weight = nn.Parameter(torch.zeros(()))
    stash = WeightStash([weight], [weight] if is_recomputed else [])
    for slot, amount in enumerate(amounts):
        if amount:
            add(stash, weight, amount)
        stash.end_forward(slot)
    return stash, weight


def test_each_backward_sees_what_its_forward_left_and_the_newest_value_lasts():
    stash, weight = after_forwards_that_add([0, 1, 0, 10])
    assert (seen_by_backwards(stash, weight, range(4)), weight.item()) == ([0, 1, 1, 11], 11)


def test_a_recomputation_starts_from_what_its_forward_found_and_its_write_does_not_count_twice():
    stash, weight = after_forwards_that_add([1, 1], is_recomputed=True)
    seen = seen_by_backwards(stash, weight, range(2), lambda: add(stash, weight, 1))
    assert (seen, weight.item()) == ([0, 1], 2)


def test_what_a_backward_itself_writes_lasts():
    stash, weight = after_forwards_that_add([1, 1, 1])
    seen_by_backwards(stash, weight, range(3), lambda: add(stash, weight, 10))
    assert weight.item() == 33
