import json

import pytest

from stageward.errors import BadInput
from tests.support.harness import PLANS, model


@pytest.mark.parametrize(
    ("workload", "options", "cause"),
    [
        (model("Mlp", layers=3), {"ranks": 4}, "pipeline.ranks: there are 4 stages, but the model has only 3 layers"),
        (model("Mlp"), {"pipeline": {"layers_per_stage": [3, 3]}}, "add up to 6, but the model has 8"),
        ({"python": "/no/such.py:W"}, {}, "workload.python: there is no file /no/such.py"),
        (model("Mpl"), {}, "no class Mpl"),
        (model("Mlp", layerz=3), {}, "workload.args: got an unexpected keyword argument 'layerz'"),
        (model("Mlp"), {"resume": "/no/such"}, "resume: there is no whole checkpoint"),
        (model("Mlp"), {"output": "/dev/null/out"}, "output: cannot write"),
        (model("Prebuilt", shares=True), {}, 'Add ["0.0.weight", "3.0.weight"]'),
        (model("Flawed", flaw="mean loss"), {}, "loss() should return (sum, count)"),
        (model("Flawed", flaw="no module"), {}, "layer(0) should return an nn.Module"),
        (model("Flawed", flaw="no pair"), {}, "microbatch() should return (inputs, target)"),
        (model("Flawed", flaw="unknown tie"), {}, "Did you mean '3.0.weight'"),
        (model("Flawed", flaw="unequal tie"), {}, "are tied, but differ"),
        (model("Flawed", flaw="lazy"), {}, "lazy module"),
        (model("Flawed", flaw="nothing to train"), {}, "nothing to train"),
        (model("Flawed", flaw="lbfgs"), {}, "LBFGS"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_probe_refuses_before_any_training(jobs, workload, options, cause):
    assert cause in jobs.run(workload, **options).refusal


@pytest.mark.parametrize(
    ("pipeline", "cause"),
    [
        ({"plan": str(PLANS / "needs_concurrency-1f1b-both-send-first.json")}, "(?s)needs_concurrency.*allow_unsafe"),
        ({"plan": str(PLANS / "race-send-skips-wait-for-forward.json"), "allow_unsafe": True}, "verdict is race"),
        ({"plan": str(PLANS / "safe-1f1b-receives-on-default.json"), "ranks": 3}, "pipeline.ranks: it is 3"),
        ({"plan": "/no/plan.json"}, "pipeline.plan: cannot read /no/plan.json"),
        ({"layers_per_stage": [8]}, "1 counts, but the schedule has 2 stages"),
        ({"microbatches": 10**9}, "limit is 1,000,000"),
    ],
)
def test_submission_refuses_what_needs_no_probe(jobs, pipeline, cause):
    with pytest.raises(BadInput, match=cause):
        jobs.submit(model("Mlp"), pipeline=pipeline)


def test_another_jobs_results_are_never_overwritten(jobs):
    first = jobs.run(model("Mlp"), steps=1)
    before = {path: path.read_bytes() for path in first.output.rglob("*") if path.is_file()}
    assert "another job's results" in jobs.run(model("Mlp"), output=str(first.output)).refusal
    assert {path: path.read_bytes() for path in first.output.rglob("*") if path.is_file()} == before


def test_a_folder_where_a_job_made_nothing_can_be_used_again(jobs):
    failed = jobs.run(jobs.scripted({"at": "optimizer", "do": "raise", "times": 0, "step": 1}), max_recoveries=0)
    assert failed.record["state"] == "failed"
    assert len(jobs.run(model("Mlp"), output=str(failed.output)).metrics) == 5


def test_a_real_steps_trace_has_every_op_of_the_plan(jobs):
    result = jobs.run(model("Mlp"), trace={"steps": [3]})
    events = json.loads((result.output / "trace-step-3.json").read_text())["traceEvents"]
    planned = [
        entry["op"] for entries in json.loads((result.output / "plan.json").read_text())["ranks"] for entry in entries
    ]
    spans = {event["name"]: event for event in events if event["ph"] == "X"}
    assert sorted(spans) == sorted(planned)
    assert spans["0F0"]["ts"] + spans["0F0"]["dur"] <= spans["0SEND_F0"]["ts"] < spans["0B3"]["ts"]
    assert sum(event["ph"] == "s" for event in events) == 8


def test_an_env_with_which_torch_cannot_start_is_named(jobs):
    refusal = jobs.run(model("Mlp"), 1, env={"TORCH_LOGS": "dynamoo"}).refusal
    assert refusal.startswith("env: Python or torch cannot start with TORCH_LOGS")
    assert "dynamoo" in refusal


@pytest.mark.parametrize("method", ["env://", "tcp://{MASTER_ADDR}:{MASTER_PORT}"])
def test_a_workload_that_makes_its_own_process_group_is_told_why_it_cannot(jobs, method):
    assert "init_process_group" in jobs.run(model("OwnProcessGroup", method=method)).refusal
