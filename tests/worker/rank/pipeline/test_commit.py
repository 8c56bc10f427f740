"""The agreement that ends a step can be cut halfway."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from stageward.plans.builtin_schedules import make_schedule
from stageward.plans.lowering import Routing, lower
from stageward.spec.job import Job
from stageward_coordinator.pipeline.resume import last_commit
from stageward_proto import control_pb2 as pb
from stageward_proto.programs import program_of
from stageward_worker.rank.comm.cancellation import Aborted
from stageward_worker.rank.monitoring.storage_problems import StorageProblems
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.model.model import Model
from stageward_worker.rank.state.snapshots import Snapshots
from stageward_worker.rank.training.attempt import Attempt
from stageward_worker.rank.training.resuming import RankState
from stageward_worker.snapshots.slots import Slots
from stageward_worker.tensors.seeds import Seeds
from stageward_worker.workloads.contract import CheckedWorkload
from tests.support import models
from tests.support.harness import assert_close, model, wait_until, weights_of
from tests.support.reference import train_in_one_process
from tests.support.threads import Threads

CPU = torch.device("cpu")
PLAN = lower(make_schedule("1f1b", 2, 4), Routing(), [4, 4])


@pytest.mark.parametrize("laggard", [0, 1])
def test_a_rank_that_missed_the_commit_rolls_forward_with_its_peers_norm_and_count(tmp_path, laggard):
    document = {
        "steps": 5,
        "output": str(tmp_path / "out"),
        "clip_grad_norm": 0.5,
        "pipeline": {"ranks": 2, "microbatches": 4},
    }
    job = Job.parse(document | {"workload": model("Language")})
    context = RankContext(job, CheckedWorkload(models.Language(adam=True), job), CPU, Seeds(0, CPU))
    kept = [RankState("job", Snapshots(Slots(), StorageProblems()), Model(context, [4, 4], [rank])) for rank in (0, 1)]

    def train(backend, rank, hosts, progress, resume=None):
        gather, order = hosts.gather, pb.Order(program=program_of(rank, PLAN, None, {}), attempt=2 if resume else 1)
        order.MergeFrom(resume or pb.Order())

        def gather_and_lose_the_answer(purpose, values):
            rows = gather(purpose, values)
            if (purpose, progress.step, rank, resume) == ("the commit", 3, laggard, None):
                raise Aborted
            return rows

        hosts.gather = gather_and_lose_the_answer
        Attempt(kept[rank], order, backend, hosts, progress, SimpleNamespace(hurry=lambda: None, history=[])).run()

    with Threads(2, train) as ranks:
        assert isinstance(ranks.futures[laggard].exception(60), Aborted)
        wait_until(lambda: ranks.progress[1 - laggard].step == 4)
    states = [pb.HeldState(committed=k.model.state.committed, gradients=k.model.holds_gradients) for k in kept]
    assert [(held.committed.step, held.gradients) for held in states][:: -1 if laggard else 1] == [
        (2, True),
        (3, False),
    ]
    with Threads(2, partial(train, resume=pb.Order(commit=last_commit(states)))) as ranks:
        ranks.results()

    expected, _ = train_in_one_process(model("Language", adam=True), clip=0.5)
    assert_close(weights_of(kept[0].model) | weights_of(kept[1].model), dict(expected), 1e-9)
    assert [json.loads(line)["step"] for line in (tmp_path / "out/metrics.jsonl").read_text().splitlines()] == [
        1,
        2,
        3,
        4,
        5,
    ]
