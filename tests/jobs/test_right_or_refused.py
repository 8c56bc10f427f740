"""A job equals the plain one-process loop, or is refused before step 1 with the cause."""

import json
import random

import pytest
import torch

from stageward.errors import BadInput
from stageward.spec.checks import Check
from tests.support import traits
from tests.support.harness import ROOT, assert_close, assert_same_bits
from tests.support.matrices import sampled
from tests.support.reference import train_in_one_process

STEPS = 6
REMEMBERING = [
    *("Counter", "ExtraState", "InClosure", "InGlobal", "OwnGenerators", "RunningMean", "MemoryBank", "Spectral"),
    *("InitialisedByData", "CountsByModule"),
]
"""Layers whose output depends on the micro-batches before, which replicas would not all see."""
HARMLESS = ["Plain", "Cached", "Clamped", "MergedForEvaluation", "Annealed", "SeededByWorkload", "CachesLambda"]
REROUTE = {"faults": [{"kind": "side_stream_recv", "rank": 1, "step": 4}]}


def workload(*layers, **args):
    return {"python": f"{ROOT}/tests/support/traits.py:Traits", "args": {"layers": layers or ["Plain"] * 4, **args}}


def killed(jobs, work, rank=0, step=4):
    marker = str(jobs.folder / f"killed-{len(jobs.ids)}")
    return work | {"args": work["args"] | {"kill": {"rank": rank, "step": step, "marker": marker}}}


def assert_reference(result, work, replicas=1, eval_every=None):
    state, _ = train_in_one_process(work, STEPS, 4 * replicas, module=traits, eval_every=eval_every, in_turn=True)
    tensors = {name: value for name, value in state.items() if torch.is_tensor(value)}
    assert_close(result.weights, tensors, 1e-10)
    if others := {name: value for name, value in state.items() if name not in tensors}:
        assert torch.load(result.output / "extra_state.pt") == others


def rehearsals_warnings(result):
    """Some of the layers do make the host wait, which a rank reports unless it is killed first."""
    return [warning for warning in result.warnings if not warning.startswith("Host sync")]


def kinds(result):
    return [incident["kind"] for incident in result.incidents]


@pytest.mark.parametrize("kind", sampled([*REMEMBERING, *HARMLESS[1:]], every=7))
def test_a_layers_state_survives_a_killed_rank_and_a_resume_on_another_cut(jobs, kind):
    work, options = workload(kind, kind, kind, kind), {"steps": STEPS, "eval": {"every_steps": 2, "microbatches": 1}}
    result = jobs.run(killed(jobs, work), checkpoint={"every_steps": 2}, **options)
    assert_reference(result, work, eval_every=2)
    assert (kinds(result), rehearsals_warnings(result)) == (["rank_died"], [])
    resumed = jobs.resume(result.output / "checkpoints/step-00000004", 4, work, 3, schedule="zero_bubble", **options)
    assert_reference(resumed, work, eval_every=2)


def test_all_kinds_of_state_survive_a_reroute_and_recomputation(jobs):
    work = workload(*REMEMBERING, *HARMLESS)
    result = jobs.run(work, steps=STEPS, recompute=True, **REROUTE)
    assert_reference(result, work)
    assert kinds(result) == ["stuck_transfer"]
    assert rehearsals_warnings(result) == [
        "Layer 0 does not do the same when it is run twice, so it keeps its activations despite 'recompute'."
    ]


@pytest.mark.parametrize("kind", ["GlobalGenerators", "DropsGradient"])
def test_what_a_layer_draws_depends_on_no_cut_schedule_or_recomputation(jobs, kind):
    work = workload(kind, kind, kind, "Plain")
    alone = jobs.run(work, 1).weights
    assert_same_bits(jobs.run(killed(jobs, work), schedule="zbv", recompute=True).weights, alone)
    assert_same_bits(jobs.run(work, 4, schedule="zero_bubble").weights, alone)


@pytest.mark.parametrize("optimizer", ["wrapper", "own state"])
@pytest.mark.parametrize("sharding", sampled(["none", "broadcast", "allgather"], every=2))
def test_an_optimizer_that_keeps_state_its_own_way_survives_a_killed_rank_and_a_resume(jobs, optimizer, sharding):
    work = workload(optimizer=optimizer)
    options = {"steps": STEPS, "data_parallel": {"ranks": 2, "sharding": sharding}, "checkpoint": {"every_steps": 3}}
    result = jobs.run(killed(jobs, work, step=3), 1, **options)
    assert_reference(result, work, replicas=2)
    assert_reference(jobs.resume(result.output / "checkpoints/step-00000003", 3, work, 1, **options), work, replicas=2)


@pytest.mark.parametrize("optimizer", ["wrapper", "own state"])
def test_such_an_optimizer_resumes_on_another_cut(jobs, optimizer):
    work = workload(optimizer=optimizer)
    first = jobs.run(work, steps=STEPS, checkpoint={"every_steps": 3})
    assert_reference(jobs.resume(first.output / "checkpoints/step-00000003", 3, work, 3, steps=STEPS), work)


REPLICAS = {"ranks": 1, "data_parallel": {"ranks": 2}}
SHARDED = {"ranks": 1, "data_parallel": {"ranks": 2, "sharding": "broadcast"}}
TIED = {"tied": [["0.weight", "1.weight"]]}
REFUSALS = [
    (workload(data="iterator"), {}, "data", "microbatch(1, 0) returns other data when it is called again"),
    (workload(data="own generator"), {}, "data", "microbatch(1, 0) returns other data"),
    (workload(data="iterator by step"), {}, "data", "returns other data"),
    (workload(data="cached iterator"), {}, "data", "returns other data on another rank"),
    (workload(data="cached iterator"), {"ranks": 1}, "data", "when a new process asks"),
    (workload(data="shuffled unseeded"), {}, "data", "returns other data on another rank"),
    (workload("Plain", "Leaves", data="curriculum"), {}, "data", "once the layers and the loss have run"),
    (workload("SpoilsInput", "Plain", data="cached"), {}, "data", "layer 0 changes its data in place"),
    (workload("Plain", "Iterating", "Plain"), {}, "state", "layer 1 gives another result when it is run again"),
    (workload("Plain", "Unseeded"), {}, "state", "layer 1 or the loss gives another result"),
    (
        workload("Leaves", "Reads", "Plain"),
        {},
        "side_channels",
        "layer 1 reads workload.shared.mask, which layer 0 sets",
    ),
    (
        workload("Reads", "Leaves", "Plain"),
        {},
        "side_channels",
        "layer 0 reads workload.shared.mask, which layer 1 sets",
    ),
    (workload("LeavesGraph", "Reads"), {"ranks": 1}, "side_channels", "which carries a gradient"),
    (workload("Lends", "Borrows", "Plain"), {}, "side_channels", "layer 1 uses 0.weight"),
    (workload("Lends", "SharesMemory"), {}, "side_channels", "0.weight and 1.weight share memory"),
    (
        workload("Clamped", "Plain", **TIED),
        {},
        "side_channels",
        "changes 0.weight as it runs, but that parameter is tied",
    ),
    (workload("Counter", "Plain"), REPLICAS, "order", "layer 0 depends on the micro-batches before, through 0.calls"),
    (workload("Plain", "InitialisedByData"), REPLICAS, "order", "through 1.bias"),
    (workload("StashesForBackward", "Plain"), {}, "order", "layer 0 changes 0.latest as it runs"),
    (workload("Plain", "ClampedOpenly"), {"schedule": "gpipe"}, "order", "layer 1 changes 1.weight as it runs"),
    (workload("ClipsGradient", "Plain"), {}, "backward", "in layer 0, the gradient of 0.bias is not proportional"),
    (
        workload(optimizer="clips"),
        {},
        "optimizer",
        "how the optimizer SGD updates 0.weight depends on other parameters",
    ),
    (workload(optimizer="clips"), SHARDED, "optimizer", "data_parallel.sharding to none"),
    (workload(optimizer="by position"), {}, "optimizer", "updates 1.weight depends on other parameters"),
    (workload(optimizer="iterator"), {"ranks": 1}, "optimizer", "does not survive a snapshot"),
    (workload("Leaves", "ReadsBehindGate"), {}, "side_channels", "layer 1 or the loss reads workload.shared.mask"),
    (workload("LeavesFullMask", "Plain", "Reads"), {}, "side_channels", "layer 2 or the loss reads workload.shared"),
    (workload("RemembersBehindGate", "Plain"), REPLICAS, "order", "through 0.last"),
    (workload("FrozenReader", "Plain", optimizer="anneals"), {}, "side_channels", "rank 0 has no parameter to update"),
    (workload(optimizer="hooks"), SHARDED, "optimizer", "puts a hook on the gradient of 0.weight, but under"),
    (workload(optimizer="clipping hooks"), {}, "backward", "puts a hook on the gradient of 0.weight, which"),
    (workload(optimizer="thaws"), SHARDED, "optimizer", "freezes 0.bias"),
    (workload("Lends", "Plain", optimizer="averages"), SHARDED, "optimizer", "uses workload.shared.lender.weight"),
    (workload("KeepsLambda", "Plain"), {}, "state", "layer 0 keeps state in 0.calls, which cannot be pickled"),
    (workload("Plain", "StartsGenerator"), {}, "state", "keeps state in 1.factors, which cannot be pickled"),
    (workload("LambdaInExtraState", "Plain"), {}, "state", "get_extra_state of layer 0 returns what cannot be"),
    (workload("ReadsCallsOfData", "Plain", data="counted"), {}, "data", "layer 0 reads workload.asked, which"),
    (workload(optimizer="lambda"), {"ranks": 1}, "optimizer", "keeps state in optimizer.steps, which cannot be"),
    (workload(optimizer="noise"), {}, "optimizer", "draws random numbers"),
    (workload(optimizer="faint noise"), SHARDED, "optimizer", "draws random numbers for"),
    (workload("Wide", "Wide", optimizer="real shapes, clips"), {}, "optimizer", "depends on other parameters"),
    (workload("Known", "Known", optimizer="real parameters"), {}, "optimizer", "are not the model's parameters"),
    (workload(optimizer="both ends"), {}, "optimizer", "raises KeyError ('3.bias') when it is given only"),
    (workload("Wide", "Plain", optimizer="wide clipping hook"), {}, "backward", "the gradient of 0.up.weight"),
    (workload("RouterOfMean", "Plain"), {}, "backward", "layer 0 adds a gradient of its own"),
    (workload("Plain", "RouterOfFaintMean"), {}, "backward", "layer 1 or the loss adds a gradient of its own"),
    (workload("Plain", "RouterOfBoth", "Plain"), {"ranks": 1}, "backward", "layer 1 adds a gradient of its own"),
]


@pytest.mark.parametrize(
    ("work", "options", "check", "cause"), REFUSALS, ids=[f"{c}: {text}" for *_, c, text in REFUSALS]
)
def test_what_would_go_wrong_is_refused_with_its_cause_and_its_waiver(jobs, work, options, check, cause):
    if "changes its data in place" in cause:
        jobs.device = "cpu"  # On a GPU the layer gets a copy, and does no harm.
    refusal = jobs.run(work, **options).refusal
    assert cause in refusal
    assert refusal.endswith(f"set 'waive: [{check}]'.")


@pytest.mark.parametrize("check", ["data", "state", "side_channels", "order", "backward", "optimizer"])
def test_a_waived_check_lets_the_job_run_and_shows_in_its_warnings(jobs, check):
    work, options, *_ = next(row for row in REFUSALS if row[2] == check)
    result = jobs.run(work, waive=check.upper(), **options)
    assert result.record["state"] == "succeeded", result.record["reason"]
    assert Check(check).waiver in result.warnings


@pytest.mark.parametrize(
    "broken",
    sampled(
        [
            ("rehearsal.dummy_training", "generator_states"),
            ("rehearsal.optimizer", "unpicklable_in"),
            ("pipeline.commit", "exact_sum"),
        ],
        every=3,
    ),
    ids=" ".join,
)
def test_an_error_in_our_own_code_is_neither_a_refusal_nor_the_workloads(jobs, broken):
    result = jobs.run(workload("BreaksOurCode", "Plain", broken=broken), 1, max_recoveries=0)
    assert (result.culprits, result.record["refused"]) == ([("internal_error", 0, "fail")], False)


def test_an_unknown_waiver_is_refused(jobs):
    with pytest.raises(BadInput, match=r"waive.*'optimizer'"):
        jobs.submit(workload(), waive=["optimiser"])


@pytest.mark.parametrize(
    ("work", "options"),
    sampled(
        [
            (workload("Leaves", "Reads", "Plain"), {"pipeline": {"layers_per_stage": [2, 1]}, "recompute": True}),
            (workload("Reads", "Leaves", "Plain"), {"ranks": 1, "schedule": "auto"}),
            (workload("Lends", "Borrows", "Plain"), {"ranks": 1}),
            (workload("Leaves", "Leaves", "Lends"), {}),
            (workload("Plain", "StashesForBackward"), {}),
            (workload("Plain", "ClampedOpenly"), {}),
            (workload("SpoilsInput", "Plain"), {}),
            (workload(optimizer="clips"), {"ranks": 1}),
            (workload("Leaves", "ReadsBehindGate", "RemembersBehindGate"), {"ranks": 1}),
            (workload("FillsCache", "FillsCache"), {}),
            (workload("FrozenReader", "Plain", optimizer="anneals"), {"ranks": 1}),
            (workload("Plain", "LocalClass", "Plain"), {"ranks": 3}),
            (workload("Wide", "Wide", optimizer="real shapes"), {}),
            (workload(optimizer="both ends"), {"ranks": 1}),
            (workload("LeavesWeights", "LogsWeights"), {}),
            (workload(optimizer="cached lambda"), {}),
            (workload(optimizer="table"), {}),
            (workload("Plain", "RescalesGradient"), {}),
            (workload(optimizer="by kind"), {}),
            (workload(data="counted"), {}),
        ],
        every=3,
        spread=True,
    ),
    ids=lambda value: " ".join(value["args"]["layers"]) if "args" in value else "",
)
def test_the_same_traits_are_not_refused_where_the_layout_makes_them_right(jobs, work, options):
    assert_reference(jobs.run(killed(jobs, work), steps=STEPS, **options), work)


@pytest.mark.parametrize("optimizer", ["hooks", "masks", "thaws"])
def test_an_optimizer_may_hook_mask_or_freeze_the_parameters_that_it_has_whole(jobs, optimizer):
    work, options = workload(optimizer=optimizer), {"steps": STEPS, "checkpoint": {"every_steps": 3}, **REPLICAS}
    result = jobs.run(killed(jobs, work, step=5), **options)
    assert_reference(result, work, replicas=2)
    assert_reference(jobs.resume(result.output / "checkpoints/step-00000003", 3, work, **options), work, replicas=2)


@pytest.mark.parametrize(
    ("optimizer", "options"), sampled([("jitter", {}), ("noise", REPLICAS), ("jitter", SHARDED)], every=2, spread=True)
)
def test_an_optimizer_may_draw_where_the_layout_does_not_change_what_it_gets(jobs, optimizer, options):
    work = workload(optimizer=optimizer)
    alone = jobs.run(work, 1, microbatches=8 if options else 4)
    assert_close(jobs.run(work, **options).weights, alone.weights, 1e-10)


@pytest.mark.full
def test_a_wrapper_that_needs_parameters_of_two_kinds_may_be_sharded(jobs):
    work = workload(optimizer="by kind")
    assert_reference(jobs.run(work, steps=STEPS, **SHARDED), work, replicas=2)


def test_state_that_turns_unpicklable_after_the_rehearsal_is_never_dropped_in_silence(jobs):
    work = workload("KeepsLambdaLater", "Plain")
    first = jobs.run(work, steps=STEPS, checkpoint={"every_steps": 3})
    assert_reference(first, work)
    checkpoint = first.output / "checkpoints/step-00000003"
    resumed = jobs.run(work, steps=STEPS, resume=str(checkpoint))
    assert "began could not be pickled" in resumed.refusal
    assert "set 'waive: [state]'." in resumed.refusal
    jobs.resume(checkpoint, 3, work, steps=STEPS, waive=["state"])


@pytest.mark.full
def test_a_replacement_that_would_lack_such_state_fails_the_job(jobs):
    result = jobs.run(killed(jobs, workload("KeepsLambdaLater", "Plain"), step=5), steps=STEPS)
    assert result.record["state"] == "failed"
    assert "began could not be pickled" in result.record["reason"]


@pytest.mark.parametrize(
    "work",
    sampled(
        [
            workload("Plain", "Router", "Plain"),
            workload("Plain", "RouterToldTheCount", "Plain"),
            workload("PassesTheCount", "RouterGivenTheCount", "Plain"),
            workload("Plain", "RouterOfMean", "Plain", mean=True),
        ],
        every=2,
    ),
    ids=lambda work: work["args"]["layers"][1],
)
def test_a_loss_that_a_layer_injects_times_the_count_is_trained_on_as_a_mean(jobs, work):
    source = traits.Traits(**work["args"])
    first, router, head = chain = torch.nn.ModuleList(map(source.layer, range(3)))
    x, target = (torch.cat(parts) for parts in zip(*(source.microbatch(1, index) for index in range(4)), strict=True))
    y = torch.nn.functional.linear(first.linear(x).tanh(), router.weight, router.bias)
    (torch.nn.functional.mse_loss(head(y.tanh()), target) + 0.1 * y.square().mean()).backward()
    result = jobs.run(work, steps=1)
    assert_close(result.weights, {name: p.detach() - 0.05 * p.grad for name, p in chain.named_parameters()}, 1e-12)
    assert [warning.partition(".")[0] for warning in result.warnings] == [
        "Layer 1 adds a gradient of its own in the backward"
    ]


@pytest.mark.full
def test_such_a_loss_may_be_noisy_or_come_from_the_first_or_the_last_layer(jobs):
    assert len(jobs.run(workload("NoisyRouter", "NoisyRouter", "Router")).metrics) == 5


def test_forwards_out_of_order_are_refused_only_for_a_layer_that_remembers(jobs, tmp_path):
    (order := tmp_path / "order.csv").write_text("0F1,0F0,0B0,0B1\n1F0,1F1,1B1,1B0\n")
    options = {"schedule": str(order), "microbatches": 2}
    assert "layer 0 carries 0.calls over" in jobs.run(workload("Counter", "Plain"), **options).refusal
    assert len(jobs.run(workload("Plain", "Counter"), **options).metrics) == 5


@pytest.mark.parametrize("seed", sampled(range(120), every=24))
def test_random_traits_under_a_random_layout_with_one_fault(jobs, seed):
    draw = random.Random(seed)
    replicas, ranks = draw.choice([(1, 1), (1, 2), (1, 2), (1, 3), (2, 1), (2, 2)])
    sharding = draw.choice(["none", "broadcast", "allgather"]) if replicas > 1 else "none"
    pool = HARMLESS * 2 + (REMEMBERING if replicas == 1 or draw.random() < 0.2 else [])
    layers = [draw.choice(["Iterating", "ClipsGradient"] if draw.random() < 0.02 else pool) for _ in range(6)]
    optimizer = draw.choices(list(traits.OPTIMIZERS), [8, 8, 8, 1, 1, 1])[0]
    data = draw.choices(["pure", "cached", "iterator", "cached iterator"], [12, 12, 1, 1])[0]
    work, eval_every = workload(*layers, optimizer=optimizer, data=data), draw.choice([None, 2, 3])
    options = {
        "steps": STEPS,
        "schedule": draw.choice(["auto", "gpipe", "1f1b", "interleaved", "zero_bubble", "zbv", "dualpipev"]),
        "data_parallel": {"ranks": replicas, "sharding": sharding},
        "recompute": draw.random() < 0.4,
        "eval": eval_every and {"every_steps": eval_every, "microbatches": 1},
        "checkpoint": {"every_steps": draw.choice([2, 100])},
    }
    if ranks > 1 and draw.random() < 0.3:
        result = jobs.run(work, ranks, faults=[{"kind": "side_stream_recv", "step": draw.randint(1, 5)}], **options)
    else:
        rank = draw.randrange(replicas)
        rank = None if options["schedule"] == "auto" else rank  # The planner may give rank 0 no stage that reads data.
        result = jobs.run(killed(jobs, work, rank, draw.randint(3, 6)), ranks, **options)

    impossible = {
        "data": "iterator" in data,
        "state": "Iterating" in layers,
        "backward": "ClipsGradient" in layers,
        "order": replicas > 1 and not set(layers).isdisjoint(REMEMBERING),
        "optimizer": optimizer == "iterator"
        or (optimizer in ("clips", "by position") and (ranks, sharding) != (1, "none")),
    }
    if causes := [check for check, holds in impossible.items() if holds]:
        assert any(f"waive: [{check}]" in result.refusal for check in causes), json.dumps([work, options])
    else:
        assert_reference(result, work, replicas, eval_every)
        assert set(kinds(result)) in ({"rank_died"}, {"stuck_transfer"})


@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "1f1b"},
        pytest.param({"schedule": "gpipe", "recompute": True}, marks=pytest.mark.full),
        pytest.param({"schedule": "zero_bubble"}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_a_weight_that_changes_only_later_is_right_where_forwards_run_ahead(jobs, options):
    work = workload("Plain", "ShrunkLate", "Plain", "Plain")
    result = jobs.run(work, 2, steps=STEPS, pipeline={"layers_per_stage": [2, 2]}, **options)
    assert_reference(result, work)
