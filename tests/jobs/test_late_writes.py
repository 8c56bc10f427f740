"""Outside state that first changes in training reaches the other ranks and survives recoveries, or the job fails."""

import re

import pytest

from tests.jobs.test_right_or_refused import killed, kinds
from tests.support import late_writers
from tests.support.harness import ROOT, assert_close
from tests.support.matrices import sampled
from tests.support.reference import train_in_one_process, train_whole_model
from tests.support.stateful_models import Steered

STEPS = 6
NAMES = {
    "global": "IS_WARM",
    "class": "Settings.is_warm",
    "workload": "workload.is_warm",
    "dict": "workload.shared.is_warm",
    "item": "workload.flags.0",
    "list": "workload.flags",
    "set": "workload.seen",
    "enum": "PHASE",
    "tensor": "SCALE",
}
IN_STEP_3 = {"writes": [3, 3]}


def workload(name="LateWriters", **args):
    return {"python": f"{ROOT}/tests/support/late_writers.py:{name}", "args": args}


def assert_reference(result, work, steps=STEPS, replicas=1, eval_every=None):
    weights, _ = train_in_one_process(
        work, steps, 4 * replicas, module=late_writers, eval_every=eval_every, in_turn=True
    )
    assert_close(result.weights, weights, 1e-10)


@pytest.mark.parametrize("place", sampled(list(NAMES), every=9))
def test_another_rank_reads_it_in_later_steps_through_a_kill_and_a_resume(jobs, place):
    work = workload(layers=[{"reads": 4}, {"reads": 4}, IN_STEP_3 | {"reads": 4}], place=place)
    result = jobs.run(killed(jobs, work, step=5), steps=STEPS, checkpoint={"every_steps": 5})
    assert_reference(result, work)
    assert kinds(result) == ["rank_died"]
    assert_reference(jobs.resume(result.output / "checkpoints/step-00000005", 5, work, 3, steps=STEPS), work)


@pytest.mark.parametrize("place", sampled(list(NAMES), every=9))
def test_a_read_in_the_same_step_fails_the_job(jobs, place):
    result = jobs.run(workload(layers=[IN_STEP_3, {"reads": 1}], place=place), steps=STEPS)
    assert (result.record["state"], len(result.metrics)) == ("failed", 2)
    assert re.search(rf"one rank sets \S*{NAMES[place]} in step 3", result.record["reason"])
    assert "waive: [side_channels]" in result.record["reason"]


@pytest.mark.full
def test_so_does_one_in_the_same_evaluation(jobs):
    layers = [IN_STEP_3 | {"in_evaluation": True}, {"reads": 1, "in_evaluation": True}]
    result = jobs.run(workload(layers=layers), steps=STEPS, eval={"every_steps": 3, "microbatches": 2})
    assert "IS_WARM in the evaluation after step 3" in result.record["reason"]


def test_what_each_evaluation_sets_reaches_the_next_step(jobs):
    work = workload(layers=[{"reads": 1}, {"writes": [2, 12], "in_evaluation": True}], place="level")
    result = jobs.run(work, steps=12, eval={"every_steps": 1, "microbatches": 1})
    assert_reference(result, work, steps=12, eval_every=1)


@pytest.mark.full
@pytest.mark.parametrize(("place", "last_write", "first_read"), [("opaque", 3, 5), ("level", 20, 14)])
def test_what_cannot_be_sent_or_keeps_changing_gets_a_stand_in(jobs, place, last_write, first_read):
    work = workload(layers=[{"writes": [3, last_write]}, {"reads": first_read}], place=place)
    result = jobs.run(killed(jobs, work, rank=1, step=first_read), steps=16)
    assert len(result.metrics) == first_read - 1
    assert re.search(rf"late_writers\.py:\d+ reads \S*{place.upper()}, which rank 0", result.record["reason"])


@pytest.mark.parametrize("place", sampled(["log", "warning"], every=2))
def test_logs_and_warnings_that_begin_late_fail_no_job(jobs, place):
    work = workload(layers=[{"writes": [3, 16]}, {"writes": [6, 6]}, {"writes": [15, 16]}], place=place)
    assert_reference(jobs.run(work, 3, steps=16), work, steps=16)


@pytest.mark.full
def test_replicas_pass_it_along_their_own_pipelines(jobs):
    work = workload(layers=[{"reads": 4}, IN_STEP_3])
    assert_reference(jobs.run(work, steps=STEPS, data_parallel={"ranks": 2}), work, replicas=2)


@pytest.mark.parametrize("rank", sampled([1, 0], every=2))
def test_what_microbatch_begins_to_leave_reaches_every_stage(jobs, rank):
    work = workload("InEpochs")
    result = jobs.run(killed(jobs, work, rank=rank, step=6), 3, steps=STEPS)
    assert_reference(result, work)
    assert kinds(result) == ["rank_died"]


@pytest.mark.parametrize("in_evaluation", sampled([True, False], every=2))
def test_what_the_loss_keeps_reaches_every_scheduler_and_is_saved(jobs, in_evaluation):
    work = workload("Plateaus", in_evaluation=in_evaluation)
    options = {"steps": 14, "eval": {"every_steps": 3, "microbatches": 1}}
    result = jobs.run(killed(jobs, work, step=7), checkpoint={"every_steps": 12}, **options)
    assert_reference(result, work, steps=14, eval_every=3)
    resumed = jobs.resume(result.output / "checkpoints/step-00000012", 12, work, 3, **options)
    assert_reference(resumed, work, steps=14, eval_every=3)


@pytest.mark.full
def test_a_hook_for_new_epochs_runs_once_for_each(jobs):
    work = workload("HookedEpochs")
    assert_reference(jobs.run(killed(jobs, work, step=10), 3, steps=13), work, steps=13)


def steered(folder, **args):
    lines = ["import sys", f"sys.path.append({str(ROOT)!r})", "from tests.support.stateful_models import Steered"]
    (folder / "steered.py").write_text("\n".join(lines))
    return {"python": f"{folder}/steered.py:Steered", "args": args}


@pytest.mark.parametrize("where", sampled(["block", "model", "shared"], every=3))
def test_microbatch_may_begin_to_change_a_whole_model(jobs, tmp_path, where):
    result = jobs.run(steered(tmp_path, by="microbatch", where=where, kill=str(tmp_path / "killed")), 3)
    model, _ = train_whole_model(Steered("microbatch", where))
    assert_close(result.weights, model.state_dict(), 1e-9)


@pytest.mark.parametrize("where", sampled(["block", "model", "shared"], every=3))
def test_a_loss_that_does_so_fails_the_job(jobs, tmp_path, where):
    result = jobs.run(steered(tmp_path, by="loss", where=where))
    assert len(result.metrics) == 2
    assert re.search(r"loss\(\) changes workload\.\S+\.level, which is part of the model", result.record["reason"])


@pytest.mark.full
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_is_replaced_within_an_epoch_loads_its_shard_again_and_so_does_a_resume(jobs, rank):
    work = workload("InEpochs")
    result = jobs.run(killed(jobs, work, rank=rank, step=6), 3, steps=7, checkpoint={"every_steps": 1})
    assert_reference(result, work, steps=7)
    assert_reference(jobs.run(work, 3, steps=7, resume=str(result.output / "checkpoints/step-00000006")), work, steps=7)
