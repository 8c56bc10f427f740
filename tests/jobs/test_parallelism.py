"""Pipeline, tensor and data parallelism together give the weights of one process."""

import json
from pathlib import Path

import pytest

from tests.support.harness import assert_close, assert_same_bits, model
from tests.support.matrices import sampled
from tests.support.reference import train_in_one_process

LANGUAGE = model("Language", adam=True, layers=6)
SHARDINGS = ["none", "broadcast", "allgather"]


def sizes(data=1, tensor=1, sharding="none", overlap=True, **tensor_options):
    return {
        "data_parallel": {"ranks": data, "sharding": sharding, "overlap": overlap, "bucket_mb": 0.002},
        "tensor_parallel": {"ranks": tensor, **tensor_options},
        "microbatches": 4 // data if data < 3 else 2,
        "clip_grad_norm": 0.5,
    }


def reference(workload=LANGUAGE, microbatches=4):
    return dict(train_in_one_process(workload, microbatches=microbatches, clip=0.5)[0])


@pytest.mark.parametrize(
    ("pipeline", "data", "tensor", "sharding", "schedule"),
    sampled(
        [
            (2, 1, 2, "none", "zbv"),
            (2, 2, 1, "none", "interleaved"),
            (2, 2, 1, "broadcast", "zero_bubble"),
            (2, 2, 1, "allgather", "zbv"),
            (1, 2, 2, "allgather", "gpipe"),
            (2, 2, 2, "broadcast", "1f1b"),
            (2, 2, 2, "allgather", "auto"),
        ],
        every=2,
        spread=True,
    ),
)
def test_each_combination_gives_the_reference(jobs, pipeline, data, tensor, sharding, schedule):
    result = jobs.run(LANGUAGE, pipeline, schedule=schedule, eval={"every_steps": 2}, **sizes(data, tensor, sharding))
    assert_close(result.weights, reference(), 1e-9)
    assert (result.incidents, result.warnings) == ([], [])


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_three_replicas_with_gradients_that_some_or_all_lack(jobs, sharding):
    workload = model("Odd", kind="branch on the data", adam=True)
    assert_close(jobs.run(workload, **sizes(3, sharding=sharding)).weights, reference(workload, 6), 1e-9)


def test_streams_and_partial_sends_change_no_bit_and_one_queue_no_outcome(jobs):
    cut = {"pipeline": {"layers_per_stage": [3, 3]}}
    plain = jobs.run(LANGUAGE, **cut, **sizes(2, 2, "allgather", overlap=False, partial_send=False))
    options = sizes(2, 2, "allgather", backward_stream="side")
    assert_same_bits(jobs.run(LANGUAGE, **cut, **options, faults=[{"kind": "one_queue"}]).weights, plain.weights)
    overlapped = jobs.run(LANGUAGE, **cut, **options, trace={"steps": [2]})
    assert_same_bits(overlapped.weights, plain.weights)
    assert overlapped.record["plan"]["collective_streams"] == {
        "tensor forward": "default",
        "tensor backward": "tensor group",
        "partial send": "default",
        "gradients": "data group",
        "parameters": "data group",
    }
    prefixes = 64 * 2 * 2 * 4  # Of two messages for each of two micro-batches in each of four pipelines.
    assert plain.metrics[1]["sent_bytes"] - prefixes == 2 * (overlapped.metrics[1]["sent_bytes"] - prefixes)
    assert all(seconds > 0 for seconds in plain.metrics[1]["waited_s"].values())

    events = json.loads((overlapped.output / "trace-step-2.json").read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    streams = {(e["name"].split(" of ")[0], tracks[e["tid"]]) for e in events if e.get("cat") == "collective"}
    assert streams >= {
        ("the forward all-reduce", "default (collectives)"),
        ("the backward all-reduce", "tensor group (collectives)"),
        ("the sync", "data group (collectives)"),
        ("the gradient sum", "data group (collectives)"),
    }


def test_a_message_that_the_group_does_not_divide_goes_whole(jobs):
    workload = model("Gated", adam=True)
    whole, partial = (jobs.run(workload, **sizes(tensor=3, partial_send=flag)) for flag in (False, True))
    assert whole.metrics[0]["sent_bytes"] == partial.metrics[0]["sent_bytes"]
    assert_close(partial.weights, reference(workload), 1e-9)


def test_a_checkpoint_resumes_under_other_parallel_sizes(jobs):
    first = jobs.run(LANGUAGE, 1, steps=2, **sizes(2, 2, "allgather"))
    second = jobs.resume(first.output, first.record["step"], LANGUAGE, 2, steps=4, **sizes(2, 1, "broadcast"))
    assert_close(jobs.resume(second.output, 4, LANGUAGE, 1, **sizes(1, 4)).weights, reference(), 1e-9)


@pytest.mark.parametrize(
    ("sharding", "events", "faults", "culprit"),
    sampled(
        [
            (
                "allgather",
                [{"at": "backward", "do": "hang", "rank": 3, "step": 4}],
                [],
                ("stuck_compute", 3, "restart"),
            ),
            ("broadcast", [{"at": "optimizer", "do": "kill", "rank": 1, "step": 4}], [], ("rank_died", 1, "restart")),
            ("allgather", [], [{"kind": "side_stream_recv", "rank": 2, "step": 4}], ("stuck_transfer", 2, "reroute")),
        ],
        every=3,
        spread=True,
    ),
)
def test_the_rank_that_never_joined_is_named_and_recovery_gives_the_same_bits(jobs, sharding, events, faults, culprit):
    options = {
        "steps": 6,
        "checkpoint": {"every_steps": 3},
        "pipeline": {"layers_per_stage": [2, 2]},
        **sizes(2, sharding=sharding),
    }
    result = jobs.run(jobs.scripted(*events), faults=faults, timeouts={"compute_s": 2}, **options)
    assert result.culprits == [culprit]
    if culprit[0] == "stuck_compute":
        assert "rank 2  the gradient sum of" in result.incidents[0]["explanation"]
    assert_same_bits(result.weights, jobs.run(jobs.scripted(), **options).weights)


@pytest.mark.parametrize(
    ("workload", "options", "cause"),
    [
        (model("Mlp"), sizes(tensor=2), "has to map patterns"),
        (model("Language"), sizes(tensor=3), "1.up has 16 outputs, which 3 ranks do not divide"),
        (model("Gated", rules={"*.up": "column"}), sizes(tensor=2), "layer 0 is not the same as whole"),
        (model("Gated", rules={"*.up": "column", "*.down": "row"}), sizes(tensor=2), "the gradient of 0.gate.weight"),
        (model("Gated", rules={"*.upp": "column"}), sizes(tensor=2), "'*.upp', which names no module"),
        (model("Gated", factored=True), sizes(tensor=2), "not element-wise"),
        (model("Gated", factored=True), sizes(2, sharding="allgather"), "'data_parallel.sharding: broadcast'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_splitting_would_get_wrong_is_refused(jobs, workload, options, cause):
    assert cause in jobs.run(workload, 1, **options).refusal


def test_an_optimizer_that_needs_whole_parameters_works_with_broadcast(jobs):
    workload = model("Gated", adam=True, factored=True)
    assert_close(jobs.run(workload, 1, **sizes(2, sharding="broadcast")).weights, reference(workload), 1e-9)


def test_a_host_synchronisation_is_reported_once_with_its_line(jobs):
    (warning,) = jobs.run(model("Odd", kind="branch on the data"), **sizes(2)).warnings
    file, line = warning.removeprefix("Host synchronisation at ").split(":")[:2]
    assert '"branch on the data"' in Path(file).read_text().splitlines()[int(line) - 1]
