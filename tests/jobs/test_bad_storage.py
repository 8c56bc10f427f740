"""Full disks, damaged checkpoints, storage that hangs, and jobs that are cut off and submitted again."""

import os
import shutil

import psutil
import pytest

from stageward.errors import BadInput
from stageward_coordinator.watchdog import deadlines
from tests.support.harness import assert_same_bits, model, wait_until
from tests.support.matrices import sampled

EVERY_TWO = {"checkpoint": {"every_steps": 2}}


def alerts_of(jobs, result):
    return {alert["kind"]: alert for alert in jobs.client.alerts(job=result.record["id"])}


def steps_of(result):
    return [line["step"] for line in result.metrics]


def test_a_full_disk_is_an_alert_and_leaves_the_last_checkpoint_intact(jobs):
    """Only one checkpoint is kept, so removing it to make room for one that then fails would leave none."""
    full = {"at": "optimizer", "do": "fill_disk", "rank": 1, "step": 6, "seconds": 600}
    id = jobs.submit(jobs.scripted(full), steps=10**6, checkpoint={"every_steps": 3, "keep": 1})
    jobs.until(id, lambda record: record["step"] > 9)
    jobs.client.stop(id)
    result = jobs.finish(id)
    alert = jobs.client.alerts(job=id)[-1]
    assert (alert["rank"], alert["state"], result.incidents) == (1, "resolved", [])
    assert "Training goes on" not in alert["summary"]
    (unsaved,) = [each for each in jobs.client.alerts(job=id) if each["state"] == "firing"]
    assert jobs.client.acknowledge(unsaved["id"])["state"] == "resolved"
    assert "File too large" in alert["summary"]
    assert "could not be written" in result.record["reason"]
    assert f"Steps 4 to {result.record['step']} are lost." in result.record["reason"]
    assert (result.record["state"], result.record["save_failed"]) == ("stopped", True)
    assert_same_bits(jobs.resume(result.output, 3, jobs.scripted()).weights, jobs.run(jobs.scripted()).weights)


def test_a_checkpoint_that_has_failed_is_tried_again(jobs):
    workload = model("FullDisk", output=str(jobs.folder / "out-0"), failing_steps=[6, 9])
    result = jobs.run(workload, steps=9, checkpoint={"every_steps": 3, "keep": 1})
    alert = alerts_of(jobs, result)["checkpoint_failed"]
    assert (alert["state"], result.incidents) == ("resolved", [])
    assert "No space left on device" in alert["summary"]
    assert os.listdir(result.output / "checkpoints") == ["step-00000009"]


def test_training_goes_on_while_neither_metrics_nor_snapshots_can_be_written(jobs):
    full = {"at": "optimizer", "do": "fill_disk", "rank": 0, "step": 2, "seconds": 2}
    paced = {"at": "optimizer", "do": "sleep", "seconds": 0.05, "rank": 0, "step": 2, "times": 0}
    result = jobs.run(jobs.scripted(full, paced), steps=20)
    assert alerts_of(jobs, result).keys() >= {"output_failed", "snapshot_failed"}
    assert (steps_of(result), result.incidents) == (list(range(1, 21)), [])
    assert_same_bits(result.weights, jobs.run(jobs.scripted(), steps=20).weights)


@pytest.mark.full
def test_metrics_that_found_no_room_outlive_their_rank(jobs):
    paced = {"at": "optimizer", "do": "sleep", "seconds": 0.05, "rank": 0, "step": 1, "times": 0}
    pause, kill = ({"at": "data", "do": do, "rank": 0, "step": 20} for do in ("pause", "kill"))
    (in_the_way := jobs.folder / "out/.stageward/claiming").mkdir(parents=True)
    id = jobs.submit(jobs.scripted(pause, kill, paced), steps=22, output=str(jobs.folder / "out"))
    jobs.reached(0)
    assert not (jobs.folder / "out/metrics.jsonl").exists()
    in_the_way.rmdir()
    (jobs.markers / "go-0").touch()
    result = jobs.finish(id)
    assert "Went on from step 1." not in result.incidents[0]["outcome"]
    assert steps_of(result) == list(range(1, 23))


def flip_a_bit(checkpoint):
    content = bytearray((path := checkpoint / "rank-1/__0_0.distcp").read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "a flipped bit": flip_a_bit,
    "a missing part": lambda checkpoint: shutil.rmtree(checkpoint / "rank-0"),
    "an empty index": lambda checkpoint: (checkpoint / ".metadata").write_bytes(b""),
    "null bytes for a manifest": lambda checkpoint: (checkpoint / "stageward.json").write_bytes(bytes(99)),
}


@pytest.mark.parametrize("damage", sampled(DAMAGE, every=6))
def test_a_damaged_checkpoint_is_passed_over_with_an_alert(jobs, damage):
    options = {"output": str(jobs.folder / "out"), "resume": True, **EVERY_TWO}
    first = jobs.run(jobs.scripted(), steps=6, **options)
    DAMAGE[damage](first.output / "checkpoints/step-00000006")
    calm = jobs.run(jobs.scripted(), steps=8)
    elsewhere = jobs.resume(first.output, 4, jobs.scripted(), steps=8)
    again = jobs.run(jobs.scripted(), steps=8, **options)
    assert os.listdir(again.output / ".stageward/damaged") == ["step-00000006"]
    for result in (elsewhere, again):
        assert "step-00000006 is damaged" in alerts_of(jobs, result)["checkpoint_damaged"]["summary"]
        assert_same_bits(result.weights, calm.weights)
    assert steps_of(again) == list(range(1, 9))


def test_the_same_job_goes_on_after_it_was_cut_off_but_never_disturbs_one_that_runs(jobs):
    options = {"output": str(jobs.folder / "out"), "resume": True, "steps": 9, **EVERY_TWO}
    script = jobs.scripted({"at": "data", "do": "hang", "rank": 0, "step": 6})
    id = jobs.submit(script, **options)
    pid = jobs.reached(0)["pid"]
    (jobs.folder / "link").symlink_to("out")  # So the coordinator does not know, as another cluster's would not.
    elsewhere = options | {"output": str(jobs.folder / "link")}
    assert f"job {id} is still running" in jobs.run(script, **elsewhere).refusal
    assert jobs.client.job(id)["incidents"] == []
    jobs.client.delete(id, force=True)
    wait_until(lambda: not psutil.pid_exists(pid))
    before = (jobs.folder / "out/metrics.jsonl").read_text().splitlines()
    saved = int(max(os.listdir(jobs.folder / "out/checkpoints")).removeprefix("step-"))
    again = jobs.run(script, **options)
    after = (again.output / "metrics.jsonl").read_text().splitlines()
    assert [old == new for old, new in zip(before, after, strict=False)] == [True] * saved + [False] * (5 - saved)
    assert steps_of(again) == list(range(1, 10))
    weights = again.weights
    assert_same_bits(weights, jobs.run(jobs.scripted(), steps=9).weights)
    assert_same_bits(jobs.run(script, **options).weights, weights)


def test_a_sound_checkpoint_that_cannot_be_loaded_here_is_not_taken_for_damaged(jobs):
    options = {"output": str(jobs.folder / "out"), "resume": True, **EVERY_TWO}
    jobs.run(model("Mlp"), steps=4, **options)
    failed = jobs.run(model("OutOfMemoryInLoad"), steps=6, **options)
    assert (failed.record["state"], "MemoryError" in failed.record["reason"]) == ("failed", True)
    assert sorted(os.listdir(failed.output / "checkpoints")) == ["step-00000002", "step-00000004"]


def test_another_programs_results_are_not_taken_for_a_job_to_go_on_with(jobs):
    (theirs := jobs.folder / "out/checkpoints/step-00000100").mkdir(parents=True)
    assert "has not written" in jobs.run(model("Mlp"), output=str(jobs.folder / "out"), resume=True).refusal
    assert theirs.exists()


@pytest.mark.full
def test_a_job_keeps_its_output_while_it_has_no_ranks(jobs):
    pause, kill = ({"at": "data", "do": do, "rank": 0, "step": 3} for do in ("pause", "kill"))
    id = jobs.submit(jobs.scripted(pause, kill, {"at": "recovery", "do": "hang"}), 1, output=str(jobs.folder / "out"))
    jobs.until(id, lambda record: record["step"] == 2)
    (jobs.markers / "go-0").touch()
    jobs.reached(2)
    (jobs.folder / "link").symlink_to("out")
    assert "is still running" in jobs.run(jobs.scripted(), 1, output=str(jobs.folder / "link"), resume=True).refusal


def test_a_resume_path_is_resolved_once(jobs):
    source = jobs.run(jobs.scripted(), steps=2).output
    other = jobs.run(jobs.scripted(), steps=4, seed=1).output
    pause, kill = ({"at": "data", "do": do, "rank": 0, "step": 3} for do in ("pause", "kill"))
    id = jobs.submit(jobs.scripted(pause, kill), resume=str(source))
    jobs.reached(0)
    shutil.copytree(other / "checkpoints/step-00000004", source / "checkpoints/step-00000004")
    (jobs.markers / "go-0").touch()
    assert_same_bits(jobs.finish(id).weights, jobs.run(jobs.scripted()).weights)


def test_storage_that_hangs_holds_up_only_the_request_that_touches_it(jobs, tmp_path, monkeypatch):
    monkeypatch.setattr(deadlines, "ADMISSION_S", 0.05)
    monkeypatch.setattr("stageward_coordinator.cluster.admit", lambda job: (tmp_path / "pipe").read_bytes())
    os.mkfifo(tmp_path / "pipe")
    for _ in range(40):  # That is more threads than asyncio's pool has.
        with pytest.raises(BadInput, match="Look at the storage"):
            jobs.submit(model("Mlp"))
    monkeypatch.undo()
    assert jobs.run(model("Mlp")).record["state"] == "succeeded"
    (tmp_path / "pipe").write_bytes(b"")
