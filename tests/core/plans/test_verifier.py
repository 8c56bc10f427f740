import json

import pytest

from stageward.errors import BadInput
from stageward.plans.lowering import Irreparable, repaired
from stageward.plans.plan import MalformedOp, dump_plan, parse_plan
from stageward.plans.verifier import verify
from stageward.spec.files import read_plan
from tests.support.harness import PLANS
from tests.support.random_plans import random_shuffled_plan

CASES = sorted(PLANS.glob("*.json"))


def plan_of(*ranks, **more):
    lists = [[{"op": op} if isinstance(op, str) else op for op in ops] for ops in ranks]
    return parse_plan({"version": 1, "ranks": lists, **more})


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_each_case_gets_the_verdict_in_its_name(path):
    finding = verify(read_plan(path))
    assert finding.verdict == path.stem.partition("-")[0]
    assert bool(finding.ops) == (finding.verdict != "safe")
    assert all(op in finding.message for op in finding.ops)


def test_a_deadlock_is_explained_wait_by_wait():
    finding = verify(read_plan(PLANS / "deadlock-1f1b-both-send-first-on-one-stream.json"))
    assert finding.message.splitlines()[:3] == [
        "Deadlock: ranks 0 and 1 each send before they receive.",
        "  rank 0  0SEND_F1 (stream side)  waits for  1RECV_F1, queued behind 1SEND_B0",
        "  rank 1  1SEND_B0 (stream side)  waits for  0RECV_B0, queued behind 0SEND_F1",
    ]


@pytest.mark.parametrize(
    ("ranks", "cause"),
    [
        ([], "no ranks"),
        ([["0F0", "0B0"], []], "Rank 1 computes nothing"),
        ([["0F0"]], "0B0 is missing"),
        ([["0F0", "0I0"]], "0W0 is missing"),
        ([["0F0", "0B0", "0W0"]], "0W0 repeats part of 0B0"),
        ([["0F0", "0F0", "0B0"]], "0F0 appears twice"),
        ([["0F0", "0B0", "999999999F999999999"]], "0F1 is missing"),
        ([["0F0"], ["0B0"]], "Stage 0 is on ranks 0 and 1"),
        ([["0B0", "0F0"]], "0B0 comes before 0F0"),
        ([["0F0", "0W0", "0I0"]], "0W0 comes before 0I0"),
        ([["1F0", "0F0", "1B0", "0B0"]], "1F0 comes before 0F0"),
        ([["0F0", "0SEND_F0", "1F0", "1B0", "0B0"]], "0SEND_F0 is surplus"),
        ([["0F0", "0B0", "0SEND_B0"]], "0SEND_B0 is surplus"),
        ([[{"op": "0F0", "stream": "side"}, "0B0"]], "Compute runs on default"),
        ([[{"op": "0F0", "after": ["0B0"]}, "0B0"]], "no earlier op"),
        ([[{"op": "0F0", "buffer": "a"}, "0B0"]], "only a receive"),
    ],
)
def test_each_rule_of_form_makes_a_plan_invalid(ranks, cause):
    finding = verify(plan_of(*ranks))
    assert finding.verdict == "invalid"
    assert cause in finding.message


@pytest.mark.parametrize("cut", [[], [0], [1, 1]])
def test_the_cut_must_match_the_stages(cut):
    assert verify(plan_of(["0F0", "0B0"], layers_per_stage=cut)).verdict == "invalid"


@pytest.mark.parametrize("text", ["2F0junk", "F0", "0X0", "-1F0", "", "0F"])
def test_a_malformed_op_is_named(text):
    with pytest.raises(MalformedOp, match=r"ranks\[0\]\[0\]"):
        plan_of([text])


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ([], "should be an object"),
        ({"version": 2, "ranks": []}, "version 1, not 2"),
        ({"version": 1, "rank": []}, "Did you mean 'ranks'"),
        ({"version": 1, "ranks": [[{"op": "0F0", "streem": "a"}]]}, "Did you mean 'stream'"),
        ({"version": 1, "ranks": [[{"op": "0F0", "stream": " "}]]}, "is empty"),
        ({"version": 1, "ranks": [[{"op": 5}]]}, "should be text"),
        ({"version": 1, "ranks": [[{"op": "0F0"}] * 1_000_001]}, "limit is 1,000,000"),
    ],
)
def test_what_is_no_plan_is_bad_input(document, cause):
    with pytest.raises(BadInput, match=cause):
        parse_plan(document)


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_a_plan_survives_its_file_and_a_repair_keeps_its_compute_order(path):
    plan = read_plan(path)
    assert parse_plan(json.loads(dump_plan(plan))) == plan
    assert verify(repaired(plan)).verdict == "safe"
    assert repaired(plan).schedule.ranks == plan.schedule.ranks


def test_random_plans_are_repaired():
    plans = [random_shuffled_plan(seed) for seed in range(200)]
    assert {verify(plan).verdict for plan in plans} == {"safe", "needs_concurrency", "deadlock", "mismatch"}
    assert {verify(repaired(plan)).verdict for plan in plans} == {"safe"}


def test_a_cycle_in_the_compute_order_cannot_be_repaired():
    with pytest.raises(Irreparable, match="rank 0 stops at 0B0"):
        repaired(plan_of(["0F0", "0B0", "0F1", "0B1"], ["1F0", "1F1", "1B0", "1B1"]))
