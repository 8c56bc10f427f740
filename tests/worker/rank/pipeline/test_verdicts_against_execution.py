"""Holds the verifier against the real executor on the real CPU back end."""

import threading
import time
from concurrent.futures import FIRST_EXCEPTION, wait
from functools import partial

import pytest
import torch

from stageward.plans.builtin_schedules import make_schedule
from stageward.plans.costs import Costs, unit_costs
from stageward.plans.lowering import Routing, lower
from stageward.plans.ops import RECEIVES, parse_op
from stageward.plans.schedule import Schedule
from stageward.plans.verifier import verify
from stageward.plans.waits import finishing_order, plan_waits, stream_queues
from stageward.spec.job import Fault, Job
from stageward_worker.rank.comm.faults import with_faults
from stageward_worker.rank.monitoring.progress import stream_positions
from stageward_worker.rank.pipeline.connections import open_channels
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.executor import Executor
from stageward_worker.rank.pipeline.model.model import Model
from stageward_worker.rank.pipeline.stages.batch import Batch
from stageward_worker.tensors.seeds import Seeds
from stageward_worker.workloads.contract import CheckedWorkload
from tests.support import models
from tests.support.harness import assert_same_bits, wait_until
from tests.support.matrices import sampled
from tests.support.random_plans import random_lowered_plan, random_shuffled_plan, without_each_wait
from tests.support.threads import Threads

CPU = torch.device("cpu")
JOB = Job.parse({"steps": 1, "workload": {"python": "a.py:A"}, "pipeline": {"ranks": 1}})


def execute(plan, *, one_queue=False, delays=None, source=None, overtaking=(None, None), lockstep=True):
    """Two steps. In the second, ops start late by `delays`, and buffers turn to NaN as they become free.

    The second op of `overtaking` is held back until the first is over.
    """
    overtaken = threading.Event()
    schedule = plan.schedule
    context = RankContext(JOB, CheckedWorkload(source or models.Mlp(schedule.stages), JOB), CPU, Seeds(0, CPU))
    stages = [[s for s, home in enumerate(schedule.placement) if home == rank] for rank in range(len(plan.ranks))]
    parts = [Model(context, [1] * schedule.stages, own) for own in stages]

    def work(backend, rank, hosts, progress):
        progress.step = 1
        backend = with_faults(backend, [Fault(kind="one_queue")] * one_queue, progress)
        channels = open_channels(backend, hosts, schedule.placement)
        executor = Executor(plan.ranks[rank], parts[rank].stages, channels, backend, progress)
        executor.run(Batch(1, True, backend.upload))
        parts[rank].discard_step()
        if delays is not None:
            executor._instructions = [
                (partial(hostile, executor, entry.op, run), waits)
                for entry, (run, waits) in zip(plan.ranks[rank], executor._instructions, strict=True)
            ]
        executor.run(Batch(2, True, backend.upload))
        return parts[rank].sharding.gradients()

    def hostile(executor, op, run):
        time.sleep(delays(op))
        readers = [op.doing(action) for action in "FBI"] if op == schedule.last_use(op) else []
        readers += [op] * (op.action.startswith("SEND"))
        if op == overtaking[1]:
            overtaken.wait(30)
        try:
            run()
        finally:
            if op == overtaking[0]:
                overtaken.set()
        for reader in readers:
            for view in executor._inputs[reader].views if reader in executor._inputs else ():
                view.data.fill_(torch.nan)

    return Threads(len(plan.ranks), work, lockstep=lockstep)


def gradients(plan, **options):
    with execute(plan, **options) as ranks:
        return {name: gradient for part in ranks.results() for name, gradient in part.items()}


def on_one_stream(plan):
    return lower(plan.schedule, Routing.of_policy("default", len(plan.ranks)))


def plans_with(verdict, count):
    plans = (random_shuffled_plan(seed) for seed in range(1000))
    return [next(plan for plan in plans if verify(plan).verdict == verdict) for _ in range(count)]


def assert_hangs_at_its_cycle(plan, **options):
    blocked = set(verify(plan).ops[::2])
    with execute(plan, **options) as ranks:

        def running():
            return {at.started for p in ranks.progress for at in stream_positions(p.round) if at.started != at.finished}

        wait_until(lambda: running() >= blocked)
        wait(ranks.futures, timeout=0.15)  # That nothing happens can only be seen by waiting.
        assert running() >= blocked
        assert ranks.progress[plan.schedule.rank_of[parse_op(min(blocked)).stage]].round.number == 1


SAFE = plans_with("safe", 8) + [random_lowered_plan(seed) for seed in range(8)]


@pytest.mark.parametrize("plan", sampled(SAFE, every=6))
def test_a_safe_plan_finishes_with_the_same_bits_however_its_streams_run(plan):
    expected = gradients(on_one_stream(plan))
    assert_same_bits(gradients(plan, one_queue=True), expected)
    assert_same_bits(gradients(plan, delays=lambda op: 0.001 * (hash(op[::2]) % 3 + len(op.action) % 5)), expected)


class Swelling(models.Mlp):
    """Its messages outgrow the kernel's buffers in the second step."""

    def microbatch(self, step, index):
        return [part.repeat(50_000 if step == 2 and index != 1 else 1, 1) for part in super().microbatch(step, index)]


@pytest.mark.parametrize("plan", sampled(SAFE, every=10))
def test_a_safe_plan_finishes_with_the_same_bits_outside_lockstep(plan):
    assert_same_bits(gradients(plan, lockstep=False, delays=lambda op: 0), gradients(plan))
    source = Swelling(plan.schedule.stages)
    assert_same_bits(gradients(plan, source=source, lockstep=False), gradients(plan, source=source))


@pytest.mark.parametrize("plan", sampled(plans_with("needs_concurrency", 8), every=4))
def test_a_plan_that_needs_concurrency_finishes_only_with_it(plan):
    assert_same_bits(gradients(plan), gradients(on_one_stream(plan)))
    assert_hangs_at_its_cycle(plan, one_queue=True)


@pytest.mark.parametrize("plan", sampled(plans_with("deadlock", 8), every=2))
def test_a_deadlock_hangs(plan):
    assert_hangs_at_its_cycle(plan)


def test_a_send_that_reads_late_beside_a_skip_tensor_and_poisoned_buffers_changes_nothing():
    plan, skipping = lower(make_schedule("1f1b", 4, 6), Routing()), models.Odd("skip tensor")
    late = gradients(plan, source=skipping, delays=lambda op: 0.05 * op.action.startswith("SEND"))
    assert_same_bits(late, gradients(on_one_stream(plan), source=skipping))


def can_overtake(plan, hasty, awaited):
    """The race rules look at one rank alone, so a wait that they ask for may also follow from another rank's order."""
    waits = plan_waits(plan)
    return hasty in finishing_order(stream_queues(plan), waits | {awaited: (awaited,)})


EAGER = Schedule([make_schedule("gpipe", 2, 4).ranks[0], make_schedule("1f1b", 2, 4).ranks[1]])
SLOW_FIRST_STAGE = Costs(layers=[unit_costs(1, each).layers[0] for each in (9, 1)])
WEAKENED = [
    case for case in without_each_wait(lower(EAGER, Routing(), [1, 1], SLOW_FIRST_STAGE)) if can_overtake(*case)
]


def test_the_dropped_waits_are_of_all_three_kinds():
    assert {hasty.action[:4] for _, hasty, _ in WEAKENED} == {"F", "B", "SEND", "RECV"}


@pytest.mark.parametrize(
    ("plan", "hasty", "awaited"),
    sampled(WEAKENED, every=3, spread=True),
    ids=[f"{op} before {other}" for _, op, other in WEAKENED],
)
def test_dropping_a_needed_wait_changes_the_result(plan, hasty, awaited):
    """The op that should have been waited for is late. What the hasty op meets is wrong data, or none."""
    expected = gradients(on_one_stream(plan))
    with execute(plan, delays=lambda op: 0, overtaking=(hasty, awaited)) as ranks:
        ended, _ = wait(ranks.futures, return_when=FIRST_EXCEPTION, timeout=60)
        errors = [future.exception() for future in ended if future.exception()]
        actual = {} if errors else {name: gradient for part in ranks.results() for name, gradient in part.items()}
    assert all(isinstance(error, KeyError) for error in errors)
    assert not errors or hasty.action not in RECEIVES
    assert errors or any(not torch.equal(actual[name], expected[name]) for name in expected)
