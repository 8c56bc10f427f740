"""Data-parallel overlap with its stream held back."""

import time
from types import SimpleNamespace

import pytest
import torch

from stageward.plans.builtin_schedules import make_schedule
from stageward.plans.lowering import Routing, lower
from stageward.spec.job import Job
from stageward_proto import control_pb2 as pb
from stageward_proto.programs import program_of
from stageward_worker.rank.comm.groups import MonitoredGroup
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
from tests.support.harness import assert_close, assert_same_bits, model, weights_of
from tests.support.matrices import sampled
from tests.support.reference import train_in_one_process
from tests.support.threads import Threads

CPU = torch.device("cpu")


def replicas(folder, source, ranks=2, **settings):
    document = {
        "steps": 2,
        "output": str(folder),
        "pipeline": {"ranks": 1, "microbatches": 2},
        "workload": model("Mlp"),
    }
    job = Job.parse(document | {"data_parallel": {"ranks": ranks, "bucket_mb": 0.005, **settings}})
    return [
        Model(RankContext(job, CheckedWorkload(source, job), CPU, Seeds(0, CPU), rank), [source.num_layers], [0])
        for rank in range(ranks)
    ]


def train(folder, delay_s, **settings):
    parts = replicas(folder, models.Language(layers=4, adam=True), **settings)
    program = program_of(
        0, lower(make_schedule("1f1b", 1, 2), Routing(), [4]), None, parts[0].context.job.collective_streams()
    )

    def work(backend, rank, hosts, progress):
        aside, part = backend.aside, parts[rank]
        backend.aside = lambda stream, work, watch: aside(
            stream, lambda: (time.sleep(delay_s * (stream != "default")), work()), watch
        )
        kept = RankState("job", Snapshots(Slots(), StorageProblems()), part)
        Attempt(
            kept,
            pb.Order(attempt=1, program=program),
            backend,
            hosts,
            progress,
            SimpleNamespace(hurry=lambda: None, history=[]),
        ).run()

    with Threads(2, work) as ranks:
        ranks.results()
    return weights_of(parts[0])


@pytest.mark.parametrize("sharding", sampled(["allgather", "none", "broadcast"], every=3))
def test_overlap_gives_the_same_bits_with_its_stream_delayed(tmp_path, sharding):
    delayed = train(tmp_path / "delayed", 0.1 if sharding == "none" else 0.03, sharding=sharding)
    assert_same_bits(delayed, train(tmp_path / "plain", 0, sharding=sharding, overlap=False))
    assert_close(delayed, dict(train_in_one_process(model("Language", layers=4, adam=True), steps=2)[0]), 1e-9)


@pytest.mark.parametrize("kind", ["parameters", "gradients"])
def test_without_either_wait_the_bits_differ(tmp_path, monkeypatch, kind):
    expected, wait = train(tmp_path / "plain", 0, sharding="allgather"), MonitoredGroup.wait
    monkeypatch.setattr(MonitoredGroup, "wait", lambda group, pending: pending[0].kind == kind or wait(group, pending))
    hasty = train(tmp_path / "hasty", 0.03, sharding="allgather")
    assert any(not torch.equal(hasty[name], expected[name]) for name in expected)


@pytest.mark.parametrize("sharding", ["broadcast", "allgather"])
def test_each_rank_has_about_its_share_of_the_optimizers_state(tmp_path, sharding):
    parts = replicas(tmp_path, models.Language(layers=18, adam=True), ranks=4, sharding=sharding)
    whole = sum(parameter.numel() for parameter in parts[0].sharding.trainable.values())
    shares = [sum(p.numel() for group in part.optimizer.param_groups for p in group["params"]) for part in parts]
    assert sum(shares) == whole
    assert shares == pytest.approx([whole / 4] * 4, rel=0.05)
    assert all(
        shard.parameter.ndim == part.sharding.trainable[name].ndim
        for part in parts
        for name, shard in part.sharding.shards.items()
    )
