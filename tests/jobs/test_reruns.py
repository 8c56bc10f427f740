"""A job that resumes destroys nothing, and pretends nothing."""

import shutil

import pytest

from tests.support.harness import assert_same_bits, plain


@pytest.fixture
def rerun(jobs):
    def run(workload=None, **options):
        usual = {"steps": 4, "output": str(jobs.folder / "out"), "resume": True, "checkpoint": {"every_steps": 2}}
        return jobs.run(workload or plain(), **usual | options)

    return run


def results_in(folder):
    return {path: path.read_bytes() for path in (folder / "model.safetensors", folder / "metrics.jsonl")}


def test_a_finished_model_is_replaced_only_by_a_job_that_continues_or_repeats_it(rerun):
    first = rerun()
    weights, before = first.weights, results_in(first.output)
    (first.output / "checkpoints/step-00000004/stageward.json").write_text("{")
    for refusal in (rerun(plain(lr=0.5)).refusal, rerun(steps=3).refusal):
        assert "finished model of step 4" in refusal
        assert "step-00000004 is damaged" in refusal
    assert (results_in(first.output), first.saved_steps) == (before, [2, 4])
    assert_same_bits(rerun().weights, weights)

    before = results_in(first.output)
    shutil.rmtree(first.output / "checkpoints")
    for steps in (4, 9):
        assert "no sound checkpoint" in rerun(steps=steps).refusal
    assert results_in(first.output) == before


def test_a_finished_job_says_that_it_trains_nothing_and_refuses_other_settings(rerun):
    before = results_in(rerun().output)
    refused = rerun(plain(lr=0.5), seed=1, timeouts={"compute_s": 77})
    assert "differs from the one that wrote it in seed, workload.args.lr." in refused.refusal
    assert "lost" not in refused.refusal
    same = rerun(timeouts={"compute_s": 77})
    assert same.warnings == ["Nothing was trained, as the checkpoint is already at the last step, 4."]
    assert results_in(same.output) == before


def test_other_code_or_other_data_count_as_other_settings(jobs, rerun):
    file, data = jobs.folder / "train.py", jobs.folder / "scale"
    source = plain()["python"].removesuffix(":Plain")
    with open(source) as original:
        code = original.read().replace("x.flip(1)", f"x.flip(1) * float(Path({str(data)!r}).read_text())")
    file.write_text(code)
    data.write_text("1")
    workload = {"python": f"{file}:Plain"}
    assert rerun(workload).record["state"] == "succeeded"
    data.write_text("2")
    assert "in the workload's data." in rerun(workload).refusal
    data.write_text("1")
    file.write_text(code.replace("lr=0.01", "lr=0.02"))
    assert "in workload.python." in rerun(workload).refusal


def test_a_resume_names_what_differs_and_refuses_another_kind_of_optimizer(rerun):
    rerun()
    (warning,) = rerun(plain(lr=0.5), steps=6, clip_grad_norm=1).warnings
    assert warning.endswith("settings than its checkpoint's: clip_grad_norm, steps, workload.args.lr.")
    refusal = rerun(plain(optimizer="SGD"), steps=8).refusal
    assert "state of AdamW" in refusal
    assert "optimizer is SGD" in refusal
    assert rerun(plain(optimizer="Adagrad"), steps=8, waive=["resume"]).record["step"] == 8


def test_a_checkpoint_without_its_manifest_is_named_when_it_is_passed_over(jobs, rerun):
    first = rerun()
    (first.output / "checkpoints/step-00000004/stageward.json").unlink()
    for result in (jobs.resume(first.output, 2, plain()), rerun(steps=5)):
        (alert,) = jobs.client.alerts(job=result.record["id"])
        assert "step-00000004 is damaged, and was passed over" in alert["summary"]


@pytest.mark.full
def test_an_error_in_reading_a_checkpoint_is_no_damage(jobs, rerun):
    first = rerun()
    file = first.output / "checkpoints/step-00000004/rank-1/__0_0.distcp"
    file.rename(away := jobs.folder / "away")
    file.mkdir()
    id = jobs.submit(plain(), steps=6, output=str(first.output), resume=True)
    (incident,) = jobs.until(id, lambda record: record["incidents"])["incidents"]
    file.rmdir()
    away.rename(file)
    result = jobs.finish(id)
    assert "step-00000004 keeps failing" in incident["finding"]
    assert [line["step"] for line in jobs.client.metrics(id)] == [5, 6]
    assert not (result.output / ".stageward/damaged").exists()


def test_no_secret_in_the_arguments_is_written_to_the_output(rerun):
    output = rerun(plain(secret="hunter2")).output
    assert [path for path in output.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()] == []
    for path in (output / ".stageward/settings", *output.glob("checkpoints/*/stageward.json")):
        assert path.stat().st_mode & 0o777 == 0o600
