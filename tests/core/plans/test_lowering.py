import pytest

from stageward.plans.builtin_schedules import SCHEDULES, make_schedule
from stageward.plans.lowering import Routing, lower
from stageward.plans.ops import RECEIVES, SENDS
from stageward.plans.verifier import verify
from tests.support.random_plans import random_lowered_plan, without_each_wait

STREAMS = {"overlap": ("send", "recv"), "recv_on_default": ("send", "default"), "default": ("default", "default")}


@pytest.mark.parametrize("policy", STREAMS)
@pytest.mark.parametrize("name", SCHEDULES)
def test_every_schedule_takes_every_count_and_lowers_to_a_safe_plan(name, policy):
    for ranks in (1, 2, 3, 5):
        for microbatches in range(1, 13):
            for chunks in (1, 2, 3) if name == "interleaved" else (2,):
                plan = lower(make_schedule(name, ranks, microbatches, chunks), Routing.of_policy(policy, ranks))
                assert verify(plan).verdict == "safe"
                assert plan.schedule.microbatches == microbatches
    used = [{e.stream for ops in plan.ranks for e in ops if e.op.action in kind} for kind in (SENDS, RECEIVES)]
    assert used == [{stream} for stream in STREAMS[policy]]


def test_any_order_lowers_to_a_safe_plan_with_no_wait_to_spare():
    dropped = 0
    for seed in range(150):
        plan = random_lowered_plan(seed)
        assert verify(plan).verdict == "safe"
        for weaker, _, _ in without_each_wait(plan):
            assert verify(weaker).verdict == "race"
            dropped += 1
    assert dropped > 1000


@pytest.mark.parametrize("name", [name for name in SCHEDULES if name != "gpipe"])
def test_buffers_follow_the_microbatches_in_flight(name):
    def buffers(microbatches):
        plan = lower(make_schedule(name, 4, microbatches), Routing())
        return [len({entry.buffer for entry in entries if entry.buffer}) for entries in plan.ranks]

    assert buffers(32) == buffers(320)
    assert max(buffers(320)) < 32
