"""Proves a lower bound on a small profile's step time, with OR-Tools' CP-SAT.

Each layer is a stage of its own, on any rank. That covers every plan, since these profiles have no price for a stage
or for a split backward. Times and sizes are rounded down to whole numbers, which can only lower the bound.
"""

from itertools import pairwise, product

from ortools.sat.python import cp_model

SCALE = 1000


def proven_bound(costs, ranks, microbatches, known, reached, seconds):
    """`known` is a lower bound, and `reached` the step time of a plan. This bisects between the two."""
    assert not costs.split_costs_more
    low, high = known, reached
    for _ in range(4):
        middle = (low + high) / 2
        low, high = (middle, high) if _is_ruled_out(costs, ranks, microbatches, middle, seconds / 4) else (low, middle)
    return low


def _is_ruled_out(costs, ranks, microbatches, step_time, seconds):
    model, layers, horizon = cp_model.CpModel(), range(len(costs.layers)), int(step_time * SCALE) + 1
    on = [[model.new_bool_var("") for _ in range(ranks)] for _ in layers]
    times = [[int(t * SCALE) for t in (x.forward, x.backward_input, x.backward_weight)] for x in costs.layers]
    ops = list(product(layers, range(3), range(microbatches)))
    start = {op: model.new_int_var(0, horizon - times[op[0]][op[1]], "") for op in ops}
    end = {op: start[op] + times[op[0]][op[1]] for op in ops}

    for layer in layers:
        model.add_exactly_one(on[layer])
        for rank in range(1, ranks):  # The ranks are alike, so number them in the order of their first layers.
            model.add_bool_or([~on[layer][rank], *(on[earlier][rank - 1] for earlier in range(layer))])
    for before, after in pairwise(layers):
        crosses = model.new_bool_var("")
        for rank in range(ranks):
            model.add_bool_or([crosses, ~on[before][rank], on[after][rank]])
        for index in range(microbatches):
            model.add(start[after, 0, index] >= end[before, 0, index] + int(costs.transfer * SCALE) * crosses)
            model.add(start[before, 1, index] >= end[after, 1, index] + int(costs.transfer * SCALE) * crosses)
    for layer, kind, index in ops:
        if kind:
            model.add(start[layer, kind, index] >= end[layer, kind - 1, index])
        if index:  # The micro-batches are alike, so one that overtakes another could as well swap names with it.
            model.add(start[layer, kind, index] >= end[layer, kind, index - 1])

    for rank in range(ranks):
        model.add_bool_or(on[layer][rank] for layer in layers)
        model.add(sum(microbatches * sum(times[layer]) * on[layer][rank] for layer in layers) <= horizon)
        model.add_no_overlap(
            model.new_optional_fixed_size_interval_var(start[op], times[op[0]][op[1]], on[op[0]][rank], "")
            for op in ops
        )
        held = list(product(layers, range(microbatches)))
        stays = [
            model.new_optional_interval_var(
                start[layer, 0, index], model.new_int_var(0, horizon, ""), end[layer, 2, index], on[layer][rank], ""
            )
            for layer, index in held
        ]
        sizes = [int(costs.layers[layer].memory * SCALE) for layer, _ in held]
        model.add_cumulative(stays, sizes, int(costs.memory_limit * SCALE) + 1)

    solver = cp_model.CpSolver()
    solver.parameters.max_time_in_seconds, solver.parameters.num_workers = seconds, 1
    return solver.solve(model) == cp_model.INFEASIBLE
