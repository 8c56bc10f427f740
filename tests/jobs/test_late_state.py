"""State that the loss begins to keep in training is saved whatever it is, and nobody reads a stale value of it."""

import re

import pytest

from tests.jobs.test_right_or_refused import killed, kinds
from tests.support import late_keepers
from tests.support.harness import ROOT, assert_close
from tests.support.matrices import sampled
from tests.support.reference import train_in_one_process

full = pytest.mark.full
STEPS = 16
KILLS = [("count", 3), ("bank", 3), ("bank", 4), ("bank", 9)]
USES = [("rate", "a setting of the optimizer"), ("momentum", r"0\.mean")]
METRICS = [("loss", 3, 2), ("loss", 0, 1), ("data", 0, 2)]


def workload(name, **args):
    return {"python": f"{ROOT}/tests/support/late_keepers.py:{name}", "args": args}


def assert_reference(result, work):
    assert result.record["state"] == "succeeded", result.record["reason"]
    weights, _ = train_in_one_process(work, STEPS, module=late_keepers, in_turn=True)
    assert_close(result.weights, weights, 1e-10)


def checkpoint(result, step):
    return result.output / f"checkpoints/step-{step:08}"


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*.distcp"))


@pytest.mark.parametrize("kind", sampled(["bank", "large", "table", "module", "buffer", "file"], every=6))
def test_it_lasts_through_a_kill_and_a_resume(jobs, tmp_path, kind):
    work = workload("Remembering", kind=kind, log=str(tmp_path / "log"))
    options = {"pipeline": {"layers_per_stage": [1, 2]}, "checkpoint": {"every_steps": 14}}
    result = jobs.run(killed(jobs, work, rank=1, step=5), steps=STEPS, **options)
    assert_reference(result, work)
    assert kinds(result) == ["rank_died"]
    assert size_of(checkpoint(result, 14)) < 3 << 20
    assert_reference(jobs.resume(checkpoint(result, 14), 14, work, 3, steps=STEPS), work)


@pytest.mark.parametrize(("kind", "step"), sampled(KILLS, every=4, spread=True))
def test_the_rank_that_keeps_it_goes_back_when_another_dies(jobs, kind, step):
    work = workload("Remembering", kind=kind)
    assert_reference(jobs.run(killed(jobs, work, rank=0, step=step), steps=STEPS), work)


@full
def test_the_first_change_to_a_tensor_of_24_mib_lasts(jobs):
    work = workload("Remembering", kind="vault")
    assert_reference(jobs.run(work, steps=STEPS), work)


@full
def test_a_resume_that_would_lose_some_is_refused(jobs):
    work = workload("Remembering", kind="lambda")
    result = jobs.run(work, steps=STEPS, checkpoint={"every_steps": 14})
    assert_reference(result, work)
    resumed = jobs.run(work, steps=STEPS, resume=str(checkpoint(result, 14)))
    assert "workload.kept could not be pickled" in resumed.record["reason"]


@full
def test_the_data_that_microbatch_keeps_is_not_saved(jobs):
    work = workload("Caching")
    result = jobs.run(killed(jobs, work, rank=1, step=14), steps=STEPS, checkpoint={"every_steps": 15})
    assert_reference(result, work)
    assert size_of(checkpoint(result, 15)) < 1 << 20


@pytest.mark.parametrize("writes", sampled([3, 0], every=2))
def test_a_table_that_keeps_growing_gets_a_stand_in(jobs, writes):
    result = jobs.run(workload("Tabulating", writes=writes, reads=15), steps=STEPS)
    assert len(result.metrics) == 14
    assert re.search(r"late_keepers\.py:\d+ reads \S*TABLE, which rank 1", result.record["reason"])


@pytest.mark.parametrize("is_late", sampled([True, False], every=2))
def test_a_scheduler_that_begins_to_read_what_it_is_not_sent_fails_the_job(jobs, is_late):
    result = jobs.run(workload("Scheduled", is_late=is_late), steps=STEPS)
    assert "the scheduler reads workload.kept" in result.record["reason"]


def test_one_that_only_logs_it_goes_on(jobs):
    work = workload("LoggingScheduler")
    assert_reference(jobs.run(killed(jobs, work, rank=1, step=7), steps=STEPS), work)


@pytest.mark.parametrize(("use", "what"), sampled(USES, every=2, spread=True))
def test_a_value_that_at_once_changes_what_a_step_leaves_fails_the_job(jobs, use, what):
    result = jobs.run(workload("Lowering", use=use), steps=STEPS)
    assert re.search(rf"sets workload.level in step 3, and on another, .*{what}", result.record["reason"])


@full
def test_what_differs_in_any_two_runs_does_not(jobs):
    work = workload("Lowering", use="clock")
    assert_reference(jobs.run(work, steps=STEPS), work)


@full
def test_data_that_goes_by_a_middle_stage_fails_the_job(jobs):
    result = jobs.run(workload("Curriculum"), 3, steps=STEPS)
    assert len(result.metrics) == 4
    assert re.search(r"late_keepers\.py:\d+ reads workload\.kept, which rank 1", result.record["reason"])


@pytest.mark.parametrize(("by", "first_step", "ranks"), sampled(METRICS, every=3, spread=True))
def test_a_scheduler_that_follows_a_metric_resumes_with_its_own_state(jobs, by, first_step, ranks):
    work = workload("Patient", by=by, first_step=first_step)
    result = jobs.run(work, ranks, steps=STEPS, checkpoint={"every_steps": 10})
    assert_reference(result, work)
    resumed = jobs.resume(checkpoint(result, 10), 10, work, 1 if ranks == 1 else 3, steps=STEPS)
    assert_reference(resumed, work)


@full
def test_a_step_that_cannot_be_run_again_to_check_it_fails_the_job(jobs):
    result = jobs.run(workload("Irreversible"), steps=STEPS)
    assert re.search(r"one rank sets \S*TABLE.* in step 3, which another may have read", result.record["reason"])
