"""Each way of keeping the state brings back all that it is meant to."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from stageward.spec.job import Job
from stageward_proto import control_pb2 as pb
from stageward_worker.rank.monitoring.storage_problems import StorageProblems
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.model.model import Model
from stageward_worker.rank.state.snapshots import Snapshots
from stageward_worker.rank.state.training_state import KEPT_FOR, Part
from stageward_worker.rank.storage import checkpoints
from stageward_worker.rank.storage.parts import part_after_step
from stageward_worker.snapshots.slots import Slots
from stageward_worker.tensors.seeds import Seeds
from stageward_worker.workloads.contract import CheckedWorkload
from tests.support import models
from tests.support.harness import weights_of

CPU = torch.device("cpu")
JOB = Job.parse({"steps": 9, "workload": {"python": "a.py:A"}, "pipeline": {"ranks": 1}})


class Restless(nn.Linear):
    """Its forward changes every kind of state that a layer can have."""

    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("growing", torch.zeros(1))
        self.register_buffer("unsaved", torch.zeros(()), persistent=False)
        self.register_buffer("late", None)
        self.seen = []

    def forward(self, x):
        self.growing = torch.cat([self.growing, x[:1]])
        self.unsaved += 1
        self.late = x.clone() if len(self.seen) > 1 else None
        self.seen.append(len(self.seen))
        return super().forward(x)

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


class Workload(models.Base):
    def build(self, index):
        return nn.Sequential(Restless())


def trained(steps):
    context = RankContext(JOB, CheckedWorkload(Workload(layers=1, adam=True), JOB), CPU, Seeds(0, CPU))
    model = Model(context, [1], [0])
    for step in range(1, steps + 1):
        run_layer(model)
        model.apply(pb.Commit(step=step, count=1))
    return model


def run_layer(model):
    model.replay.begin_step()
    model.layers[0](torch.ones(2, dtype=torch.float64)).square().sum().backward()


def everything(model):
    """Read from the objects themselves, and not through the list that is being tested."""
    (layer,), optimizer = model.layers[0], model.optimizer
    tensors = [layer.weight, layer.bias, layer.growing, layer.unsaved, layer.late]
    tensors += [value for state in optimizer.state.values() for _, value in sorted(state.items())]
    rest = layer.seen, optimizer.param_groups[0]["lr"], model.scheduler.last_epoch, model.state.committed.step
    return [None if tensor is None else tensor.tolist() for tensor in tensors], copy.deepcopy(rest)


def test_every_part_is_kept_for_something():
    assert all(KEPT_FOR[part] for part in Part)


@pytest.mark.parametrize("steps", [0, 2, 3])
def test_a_replay_undoes_what_the_forward_did(steps):
    model = trained(steps)
    before = everything(model)
    run_layer(model)
    assert everything(model) != before
    model.discard_step()
    assert everything(model) == before


@pytest.mark.parametrize(("taken_after", "restored_after"), [(3, 0), (1, 4)], ids=["a new rank", "a rank that went on"])
def test_a_snapshot_brings_everything_back(taken_after, restored_after):
    snapshots, model = Snapshots(Slots(), StorageProblems()), trained(restored_after)
    snapshots.take(trained(taken_after).state, SimpleNamespace(device=CPU), lambda captured: None)
    snapshots.restore(model.state, pb.SnapshotId(step=taken_after), rank=0)
    model.state.committed.kept_snapshot_step = 0
    assert everything(model) == everything(trained(taken_after))


@pytest.mark.parametrize("restored_after", [0, 1])
def test_a_checkpoint_brings_everything_back(tmp_path, restored_after):
    part = part_after_step(trained(3).state, settings={})
    manifest = part.manifest
    checkpoints.write_part(part.on_host(), tmp_path, rank=0)
    checkpoints.seal(tmp_path, manifest, ranks=1)
    state = (model := trained(restored_after)).state
    checkpoints.restore(state, tmp_path, manifest, checkpoints.read_entries(state, tmp_path, num_layers=1))
    assert everything(model) == everything(trained(3))


def test_the_export_has_what_state_dict_has():
    assert weights_of(trained(3)).keys() == {f"0.0.{n}" for n in ("weight", "bias", "growing", "late", "_extra_state")}
