"""Faults in real jobs: the right culprit, the cheapest cure, and the bits of an undisturbed run."""

import json
import random
from datetime import datetime

import psutil
import pytest

from tests.support.harness import PLANS, assert_same_bits, model, wait_until
from tests.support.hungry import hungry
from tests.support.matrices import sampled

STEPS = 8


def run(jobs, *events, ranks=2, args=(), **options):
    return jobs.run(jobs.scripted(*events, **dict(args)), ranks, steps=STEPS, clip_grad_norm=1, **options)


def assert_undisturbed(jobs, result, **options):
    calm = run(jobs, **options)
    assert_same_bits(result.weights, calm.weights)
    assert [(line["step"], line["loss"]) for line in result.metrics] == [(c["step"], c["loss"]) for c in calm.metrics]


def test_a_stuck_receive_is_named_rerouted_replayed_and_remembered(jobs):
    result = run(jobs, faults=[{"kind": "side_stream_recv", "rank": 1, "step": 3}])
    (incident,) = result.incidents
    assert result.culprits == [("stuck_transfer", 1, "reroute")]
    assert [incident[key] for key in ("ops", "stream", "step", "steps_lost")] == [["1RECV_F0"], "recv", 3, 0]
    assert incident["stream_changes"] == [
        {"rank": 1, "transfers": "receives", "before": ["recv"], "after": ["default"]}
    ]
    assert datetime.fromisoformat(incident["detected_at"]) < datetime.fromisoformat(incident["resumed_at"])
    assert [alert["state"] for alert in jobs.client.alerts(job=result.record["id"])] == ["resolved"]
    assert '"stream": "recv"' in (result.output / "plan.json").read_text()

    (node,) = [node for node in jobs.client.nodes() if node["rerouted"]]
    later = run(jobs, faults=[{"kind": "side_stream_recv", "rank": 1}])
    assert later.incidents == []
    jobs.client.clear_reroute(node["name"])
    assert '"stream": "recv"' in (run(jobs).output / "plan.json").read_text()
    assert_undisturbed(jobs, result)


def test_each_rank_whose_receives_stick_is_rerouted_in_turn(jobs):
    faults = [{"kind": "side_stream_recv", "rank": rank, "step": step} for rank, step in ((0, 2), (1, 5))]
    result = run(jobs, schedule="interleaved", faults=faults)
    assert result.culprits == [("stuck_transfer", 0, "reroute"), ("stuck_transfer", 1, "reroute")]
    assert_undisturbed(jobs, result, schedule="interleaved")


@pytest.mark.parametrize(
    "path", sampled(sorted([*PLANS.glob("deadlock-*"), *PLANS.glob("needs_*")]), every=2), ids=lambda path: path.stem
)
def test_a_deadlock_is_named_and_rerouted(jobs, path):
    options = {"pipeline": {"plan": str(path), "allow_unsafe": True, "microbatches": None}}
    needs_concurrency = path.name.startswith("needs")
    unbuffered = {"message_mb": 16 * (jobs.device == "cuda")}  # NCCL buffers small sends.
    result = run(jobs, faults=[{"kind": "one_queue"}] * needs_concurrency, args=unbuffered, **options)
    assert result.culprits == [("deadlock", None, "reroute")]
    assert len(result.incidents[0]["ops"]) == 4
    assert "queued behind" in result.incidents[0]["explanation"]
    if needs_concurrency and jobs.device == "cpu":  # A GPU's first launches wait for all streams, as one queue would.
        assert run(jobs, **options).incidents == []
    else:
        options = {
            "microbatches": 1 if "early" in path.name else 4,
            "schedule": "interleaved" if "inter" in path.name else "1f1b",
        }
    assert_undisturbed(jobs, result, **options)


def test_a_cycle_in_the_compute_order_fails_the_job(jobs, tmp_path):
    ranks = [
        "0F0 0SEND_F0 0RECV_B0 0B0 0F1 0SEND_F1 0RECV_B1 0B1",
        "1RECV_F0 1F0 1RECV_F1 1F1 1B0 1SEND_B0 1B1 1SEND_B1",
    ]
    (tmp_path / "plan.json").write_text(
        json.dumps({"version": 1, "ranks": [[{"op": op} for op in ops.split()] for ops in ranks]})
    )
    result = run(jobs, microbatches=2, pipeline={"plan": str(tmp_path / "plan.json"), "allow_unsafe": True})
    assert result.culprits == [("deadlock", None, "fail")]
    assert "compute order itself is a cycle" in result.record["reason"]


@pytest.mark.parametrize("rank", sampled([2, 0], every=2))
@pytest.mark.parametrize("moment", sampled(["forward", "optimizer", "transfer", "save", "eval"], every=3))
def test_a_killed_rank_is_replaced(jobs, moment, rank):
    options = {"ranks": 3, "checkpoint": {"every_steps": 2}, "eval": {"every_steps": 3}}
    event = {"at": moment, "do": "kill", "rank": rank, "step": 4}
    result = run(jobs, event, args={"message_mb": 16 * (moment == "transfer")}, **options)
    assert result.culprits == [("rank_died", rank, "restart")]
    assert "SIGKILL" in result.incidents[0]["explanation"]
    assert_undisturbed(jobs, result, **options)


def test_a_kill_before_any_snapshot_or_checkpoint_starts_over_and_counts_the_loss(jobs):
    result = run(jobs, {"at": "forward", "do": "kill", "rank": 1, "step": 2})
    assert (result.culprits, result.incidents[0]["steps_lost"]) == ([("rank_died", 1, "restart")], 1)
    assert_undisturbed(jobs, result)


@pytest.mark.parametrize("moment", ["forward", "snapshot"])
def test_a_snapshot_outlives_its_rank_even_if_the_next_is_cut_short(jobs, moment):
    """So small a model takes its first snapshot after step 2, and no checkpoint is due."""
    if (jobs.device, moment) == ("cuda", "forward"):
        pytest.skip("on a GPU, a snapshot is still being copied during the next forward")
    script = jobs.scripted({"at": moment, "do": "kill", "rank": 1, "step": 3})
    id = jobs.submit(script, steps=10**6, checkpoint={"every_steps": 10**6})
    (incident,) = jobs.until(id, lambda record: any(i["resumed_at"] for i in record["incidents"]))["incidents"]
    assert (incident["kind"], incident["rank"]) == ("rank_died", 1)
    assert "Went on from step 3." in incident["explanation"]
    assert incident["steps_lost"] == jobs.reached(0)["step"] - 3 + (moment == "snapshot")
    # Steps that are run again are not recorded again, so only later ones show whether the state was right.
    jobs.until(id, lambda record: record["step"] > jobs.reached(0)["step"] + 1)
    jobs.client.stop(id)
    stopped = jobs.finish(id)
    steps = stopped.record["step"]
    calm = jobs.run(jobs.scripted(), steps=steps)
    assert [line["loss"] for line in stopped.metrics] == [line["loss"] for line in calm.metrics]
    assert_same_bits(jobs.resume(stopped.output, steps, jobs.scripted(), steps=steps).weights, calm.weights)


def test_a_frozen_rank_is_named_with_its_stack_and_those_that_wait_are_not(jobs):
    result = run(jobs, {"at": "backward", "do": "freeze", "rank": 1, "step": 4}, ranks=3)
    assert result.culprits == [("rank_frozen", 1, "restart")]
    assert "in _act" in result.incidents[0]["stack"]
    assert {wait["rank"] for wait in result.incidents[0]["waits"]} == {0, 2}
    assert_undisturbed(jobs, result, ranks=3)


def test_slow_phases_survive_and_a_real_stall_gets_an_alert_and_then_a_restart(jobs):
    slow = {"do": "sleep", "seconds": 3.5, "rank": 1}
    events = [slow | {"at": "eval"}, slow | {"at": "save"}, {"at": "forward", "do": "hang", "rank": 0, "step": 6}]
    options = {"eval": {"every_steps": 3}, "checkpoint": {"every_steps": 2}}
    result = run(jobs, *events, timeouts={"compute_s": 2.5}, **options)
    (incident,) = result.incidents
    assert result.culprits == [("stuck_compute", 0, "restart")]
    assert [incident[key] for key in ("ops", "stage", "microbatch", "stream", "step")] == [["0F0"], 0, 0, "default", 6]
    assert incident["stalled_s"] > 2.5
    early = next(alert for alert in jobs.client.alerts(job=result.record["id"]) if alert["kind"] == "slow_compute")
    assert (early["rank"], early["state"]) == (0, "resolved")
    assert early["fired_at"] < incident["detected_at"]
    assert "in _act" in early["stack"]
    assert_undisturbed(jobs, result, **options)


def test_a_slow_first_step_is_held_to_the_start_up_limit(jobs):
    """Rank 2 does not probe, so its first forward is in the first step."""
    result = run(
        jobs, {"at": "forward", "do": "sleep", "seconds": 2.5, "rank": 2}, ranks=3, timeouts={"compute_s": 1.5}
    )
    assert (result.incidents, jobs.reached(0)["step"]) == ([], 1)
    assert result.metrics[0]["seconds"] > 2.5


def test_a_save_that_never_returns_names_its_rank_and_the_phase(jobs):
    options = {"checkpoint": {"every_steps": 2}}
    result = run(jobs, {"at": "save", "do": "hang", "rank": 1, "step": 4}, timeouts={"checkpoint_s": 2}, **options)
    assert result.culprits == [("stuck_compute", 1, "restart")]
    assert result.incidents[0]["phase"] == "saving a checkpoint"
    assert "Checkpoint thread" in result.incidents[0]["stack"]
    assert_undisturbed(jobs, result, **options)


def test_a_held_gil_is_no_reason_to_restart(jobs):
    result = run(jobs, {"at": "forward", "do": "hold_gil", "seconds": 4, "rank": 1, "step": 3})
    assert (result.record["state"], result.incidents) == ("succeeded", [])


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 20))])
def test_ranks_may_start_far_apart(jobs, seed):
    pick = random.Random(seed)
    delays = [{"at": "start", "do": "sleep", "seconds": pick.uniform(0, 2), "rank": rank} for rank in range(4)]
    result = run(jobs, *delays, ranks=4)
    assert (result.record["state"], result.incidents) == ("succeeded", [])


def test_a_stall_at_start_up_names_the_rank_and_who_waits_to_connect(jobs):
    result = run(jobs, {"at": "start", "do": "hang", "rank": 1}, timeouts={"startup_s": 10})
    assert result.culprits == [("stuck_compute", 1, "restart")]
    assert (
        "rank 0  connecting the ranks (stream host)  waits for  starting on rank 1"
        in result.incidents[0]["explanation"]
    )


def test_an_exception_is_retried_once_and_then_fails_the_job_with_its_traceback(jobs):
    once = run(jobs, {"at": "backward", "do": "raise", "rank": 0, "step": 4})
    assert once.culprits == [("workload_error", 0, "restart")]
    assert_undisturbed(jobs, once)
    always = run(jobs, {"at": "forward", "do": "raise", "rank": 1, "step": 4, "times": 0})
    assert always.culprits == [("workload_error", 1, "restart"), ("workload_error", 1, "fail")]
    assert (always.record["state"], always.record["refused"]) == ("failed", False)
    assert "in _act\n" in always.record["reason"]
    (alert,) = jobs.client.alerts(job=always.record["id"], state="firing")
    assert jobs.client.acknowledge(alert["id"])["state"] == "resolved"


def test_an_os_error_that_passes_is_outlasted(jobs):
    result = run(jobs, {"at": "data", "do": "raise_os_error", "rank": 0, "step": 4, "times": 3})
    assert result.culprits == [("workload_error", 0, "restart")] * 3
    assert_undisturbed(jobs, result)


def test_a_rank_that_dies_in_mid_recovery_is_replaced_again_up_to_the_limit(jobs):
    events = [{"at": "forward", "do": "kill", "rank": 1, "step": 3}, {"at": "recovery", "do": "kill", "rank": 1}]
    result = run(jobs, *events, max_recoveries=2)
    assert result.culprits == [("rank_died", 1, "restart")] * 2
    assert_undisturbed(jobs, result)
    assert "max_recoveries" in run(jobs, *events, max_recoveries=1).record["reason"]


@pytest.mark.full
def test_a_rank_that_outlasts_recoveries_keeps_nothing_of_the_old_attempts(jobs):
    """There are more of them than may come in a row."""
    kills = [{"at": "optimizer", "do": "kill", "rank": 1, "step": step} for step in range(4, 20, 2)]
    looks = [{"at": "optimizer", "do": "pause", "rank": 0, "step": step} for step in (7, 20)]
    id, used = jobs.submit(jobs.scripted(*looks, *kills, message_mb=16), steps=20, checkpoint={"every_steps": 2}), []
    for number in range(2):
        survivor = psutil.Process(jobs.reached(number)["pid"])
        used.append((survivor.pid, survivor.num_threads(), survivor.num_fds(), survivor.memory_info().rss >> 20))
        (jobs.markers / f"go-{number}").touch()
    result = jobs.finish(id)
    assert (result.record["state"], len(result.incidents)) == ("succeeded", 8)
    pid, threads, descriptors, mib = (after - before for before, after in zip(*used, strict=True))
    assert (pid, threads <= 3, descriptors <= 3, mib < 100) == (0, True, True, True), (
        used
    )  # Each has 50 MiB of buffers.


def test_a_straggler_gets_an_alert_and_no_action(jobs):
    slowness = {"at": "forward", "do": "sleep", "seconds": 0.03, "rank": 1, "step": 2, "times": 0}
    id = jobs.submit(jobs.scripted(slowness), steps=10_000)
    (incident,) = jobs.until(id, lambda record: record["incidents"])["incidents"]
    assert (incident["kind"], incident["rank"], incident["action"]) == ("straggler", 1, "none")
    assert [alert["kind"] for alert in wait_until(lambda: jobs.client.alerts(job=id, state="firing"))] == ["straggler"]


@pytest.mark.full
def test_a_stall_that_no_rule_explains_is_an_incident_with_all_stacks(jobs, tmp_path):
    result = jobs.run(model("Stalling", folder=str(tmp_path)), timeouts={"transfer_s": 0.5})
    assert result.culprits == [("unexplained_stall", None, "restart")]
    assert [f"Rank {rank}:\n" in result.incidents[0]["stack"] for rank in (0, 1)] == [True, True]
    assert "in Stalling.microbatch" in result.incidents[0]["stack"]
    assert_same_bits(result.weights, jobs.run(model("Mlp", layers=2)).weights)


@pytest.mark.full
def test_a_rank_that_has_long_waited_for_a_dying_one_is_not_blamed_for_their_link(jobs, tmp_path):
    result = jobs.run(hungry("Eating", marker=str(tmp_path / "killed"), how="lingers"))
    assert [(incident["kind"], incident["rank"]) for incident in result.incidents] == [("rank_died", 1)]
