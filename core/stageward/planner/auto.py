"""`schedule: auto`: the fastest of the built-in schedules and a search beyond them, within a memory limit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from stageward.errors import BadInput
from stageward.gc_pause import gc_paused
from stageward.planner.bounds import lower_bound
from stageward.planner.cuts import Choice, check_cut, cut_for
from stageward.planner.search import LocalSearch
from stageward.plans.builtin_schedules import make_schedule, stage_count
from stageward.plans.costs import Costs
from stageward.plans.plan import MOST_OPS_EACH, check_size
from stageward.plans.simulator import ideal_step_time, peak_activations, peak_memory

_FIXED = [("1f1b", 1), ("zbv", 2), ("zero_bubble", 1), ("interleaved", 2), ("dualpipev", 2), ("gpipe", 1)]
_FIXED += [("interleaved", 3), ("interleaved", 4)]
_FIXED_OPS_BUDGET = 500_000
_ROUNDING = 1 + 1e-9


class _Rated(NamedTuple):
    """A choice with its simulated step time and the highest peak memory of any rank."""

    choice: Choice
    step_time: float
    memory: float


@gc_paused()
def choose(costs: Costs, ranks: int, microbatches: int, cut: Sequence[int] | None = None) -> Choice:
    """Return the fastest schedule and cut found within the memory limit, with a sentence on how good they are.

    If `cut` is given, it fixes the layers of each stage, and only the stages' placement and the compute order are
    chosen.
    """
    if ranks == 1:  # More stages would gain it nothing, and the rehearsal counts on one.
        cut = cut or [len(costs.layers)]
    check_cut(max(ranks, len(cut or ())), len(costs.layers), cut)
    # A stage has at most seven ops for each micro-batch: F, I, W and four transfers.
    check_size(max(ranks, len(cut or ())) * microbatches * MOST_OPS_EACH)
    plain = _rate(_evenly(costs, ranks, microbatches), costs)
    candidates = [_rate(choice, costs) for choice in _fixed(costs, ranks, microbatches, cut)]
    limit = costs.memory_limit or _default_limit(costs, plain, candidates, cut)
    bound = lower_bound(costs, ranks, microbatches)
    if found := LocalSearch(costs, ranks, microbatches, limit * _ROUNDING, cut).run(bound):
        candidates.append(_rate(found, costs))

    fitting = [rated for rated in candidates if rated.memory <= limit * _ROUNDING**2]
    if not fitting:
        raise BadInput(
            f"No plan was found that keeps {ranks} ranks within the memory limit of {limit:g}. Raise it "
            "(memory_limit in a costs file, pipeline.memory_limit_mb in a job), or use more ranks."
        )
    fastest = min(rated.step_time for rated in fitting)
    # A tie goes to the earlier candidate, which is the simpler: built-in schedules come before the searched one.
    best = next(rated for rated in fitting if rated.step_time <= fastest * _ROUNDING)
    origin = "" if costs.memory_limit else ", which is about what 1F1B needs"
    reason = (
        f"Chosen as the fastest found within a memory limit of {limit:.4g}{origin}: "
        f"{plain.step_time / (best.step_time or 1):.2f} times as fast as 1F1B on an even cut, and at most "
        f"{best.step_time / (bound or 1) - 1:.0%} slower than any plan can be."
    )
    return replace(best.choice, reason=reason)


def _default_limit(costs: Costs, plain: _Rated, candidates: list[_Rated], cut: Sequence[int] | None) -> float:
    """Return the memory limit to use when the user gives none, which is about what 1F1B needs.

    It leaves room both for 1F1B on an even cut (`plain`) and for the first built-in schedule on the cut in use, since
    the two may differ much. If no built-in schedule takes the user's cut, it leaves room for stages that loop round the
    ranks.
    """
    usual = [(costs.of_stages(r.choice.layers_per_stage), r.choice.schedule) for r in (plain, *candidates[:1])]
    state = max(max(stages.states(schedule.placement)) for stages, schedule in usual)
    in_flight = max(max(peak_activations(schedule, stages)) for stages, schedule in usual)
    if candidates:
        return state + in_flight
    assert cut
    stages, in_a_loop = costs.of_stages(cut), [stage % len(plain.choice.schedule.ranks) for stage in range(len(cut))]
    return max(stages.states(in_a_loop)) + max(in_flight, max(stages.memory) * len(cut) + max(stages.transient))


def _fixed(costs: Costs, ranks: int, microbatches: int, cut: Sequence[int] | None) -> Iterator[Choice]:
    """Yield the built-in schedules that suit the model, on the user's cut or else on a balanced and an even one.

    Rating a large schedule is slow, so those that would overrun a budget of ops are skipped, apart from 1F1B.
    """
    budget = _FIXED_OPS_BUDGET
    for name, chunks in _FIXED:
        stages = stage_count(name, ranks, chunks)
        ops = stages * microbatches * MOST_OPS_EACH
        if (stages == len(cut) if cut else stages <= len(costs.layers)) and (ops < budget or name == "1f1b"):
            budget -= ops
            schedule = make_schedule(name, ranks, microbatches, chunks)
            yield cut_for(name, schedule, costs, cut)
            if not cut:
                yield Choice(name, schedule, even_cut(len(costs.layers), stages))


def _evenly(costs: Costs, ranks: int, microbatches: int) -> Choice:
    return Choice("1f1b", make_schedule("1f1b", ranks, microbatches), even_cut(len(costs.layers), ranks))


def even_cut(layers: int, stages: int) -> list[int]:
    """Return the cut that a person would make by hand, which counts layers and ignores their costs.

    If the layers do not divide evenly, the first and the last (usually the embedding and the head) are set aside,
    provided that enough remain. The rest are spread evenly, and those two are added to the stages at the ends.
    """
    ends = 2 if layers - 2 >= stages and layers % stages else 0
    counts = [b - a for a, b in pairwise((layers - ends) * stage // stages for stage in range(stages + 1))]
    counts[0] += ends // 2
    counts[-1] += ends // 2
    return counts


def _rate(choice: Choice, costs: Costs) -> _Rated:
    stage_costs = costs.of_stages(choice.layers_per_stage)
    return _Rated(choice, ideal_step_time(choice.schedule, stage_costs), max(peak_memory(choice.schedule, stage_costs)))
