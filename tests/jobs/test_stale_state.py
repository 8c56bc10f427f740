"""Outside state that a layer on another stage sets is never read stale in silence, however late the read comes."""

import re

import pytest

from tests.jobs.test_right_or_refused import STEPS, assert_reference, killed, workload
from tests.jobs.test_whole_models import full, stateful
from tests.support import stateful_models
from tests.support.matrices import sampled
from tests.support.whole_stages import marked_line

NAMES = {
    "global": "IS_WARM",
    "class": "Flagged.is_warm",
    "workload": "workload.is_warm",
    "dict": "workload.shared.is_warm",
    "item": "workload.flags",
    "list": "workload.flags",
}
WAIVER = "set 'waive: [side_channels]'."


@pytest.mark.parametrize("place", sampled(list(NAMES), every=6))
def test_a_read_that_begins_in_training_fails_the_job_with_its_line(jobs, place):
    result = jobs.run(workload("SetsFlag", "ReadsFlagLate", flag_in=place), steps=STEPS)
    assert (result.record["state"], len(result.metrics)) == ("failed", 3)
    assert re.search(rf"traits\.py:\d+ reads \S*{NAMES[place]}, which layer 0 sets", result.record["reason"])
    assert WAIVER in result.record["reason"]


@pytest.mark.full
def test_so_does_one_in_a_whole_model(jobs, tmp_path):
    work = stateful(tmp_path, deeds=["sets_a_global", None, "reads_the_global_late"])
    reason = jobs.run(work, pipeline={"layers_per_stage": [2, 3]}).record["reason"]
    assert f"{marked_line(stateful_models, 'global')} reads tests.support.stateful_models.IS_WARM" in reason


@pytest.mark.parametrize(
    ("layers", "name"),
    [
        (("SetsFlag", "ReadsFlagWithLateEffect"), "IS_WARM"),
        full(("ReadsFlagWithLateEffect", "SetsFlag"), "IS_WARM"),
        full(("CountsAndLogs", "WarmsUpByTotalCalls"), "TOTAL_CALLS"),
    ],
)
def test_a_read_that_has_no_effect_yet_is_refused_before_training(jobs, layers, name):
    refusal = jobs.run(workload(*layers)).refusal
    assert f"{name}, which layer" in refusal
    assert refusal.endswith(WAIVER)


@pytest.mark.full
def test_a_late_read_within_one_stage_is_right(jobs):
    work = workload("SetsFlag", "ReadsFlagLate", "Plain")
    assert_reference(jobs.run(work, steps=STEPS, pipeline={"layers_per_stage": [2, 1]}), work)


def test_any_layer_may_count_log_and_print_through_a_killed_rank(jobs):
    work = workload("SetsFlag", "CountsAndLogs", "CountsAndLogsLate")
    options = {"pipeline": {"layers_per_stage": [2, 1]}, "eval": {"every_steps": 2, "microbatches": 1}}
    result = jobs.run(killed(jobs, work, rank=1), steps=STEPS, recompute=True, **options)
    assert_reference(result, work, eval_every=2)
