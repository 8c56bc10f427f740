"""Several optimizers of one workload: what is refused, and how their state moves to a rank with other parameters."""

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD, AdamW, Muon
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

from stageward.errors import BadInput
from stageward.spec.job import Job
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.findings import Findings
from stageward_worker.rank.rehearsal.dummy_training import DummyParameter, DummyTraining, ParameterSpec
from stageward_worker.rank.rehearsal.elementwise import check_elementwise
from stageward_worker.rank.rehearsal.optimizer import OptimizerCheck
from stageward_worker.rank.state.objects import Unportable
from stageward_worker.tensors.seeds import Seeds
from stageward_worker.workloads.contract import CheckedWorkload
from tests.support.harness import assert_same_bits
from tests.support.models import Mlp

CPU = torch.device("cpu")
LAYOUT = {"pipeline": {"ranks": 2}, "data_parallel": {"ranks": 2, "sharding": "broadcast"}}
JOB = Job.parse({"steps": 100, "workload": {"python": "a.py:A"}, **LAYOUT})
SPECS = {
    "0.weight": ParameterSpec((4, 4), torch.float32, CPU, {}),
    "1.bias": ParameterSpec((4,), torch.float32, CPU, {}),
}


def context_of(make, scheduler=None):
    """`make` is given the matrices and the other parameters."""
    source = Mlp(layers=2)
    source.optimizer = lambda given: make(*([p for p in given.values() if p.ndim == ndim] for ndim in (2, 1)))
    source.scheduler = scheduler or source.scheduler
    return RankContext(JOB, CheckedWorkload(source, JOB), CPU, Seeds(0, CPU), findings=Findings(made_again=[]))


def rehearse(make, scheduler=None):
    context = context_of(make, scheduler)
    OptimizerCheck(context, SPECS, context.findings).run()


def training_of(context, *names):
    return DummyTraining(context, {name: DummyParameter(name, SPECS[name]) for name in names})


def natural(matrices, rest):
    return [Muon(matrices), AdamW(rest)]


class Slowing(SGD):
    """It keeps a count beside its parameters' state, and changes its own learning rate."""

    count = 0

    def step(self):
        self.count += 1
        for group in self.param_groups:
            group["lr"] /= self.count
        super().step()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda matrices, rest: [], "no optimizer in it"),
        (lambda matrices, rest: [None], "no optimizer in it"),
        (lambda matrices, rest: {"muon": Muon(matrices)}, "or a list of them, not dict"),
        (lambda matrices, rest: [Muon(matrices), rest], "a list with list in it"),
        (lambda matrices, rest: [Muon(matrices), LBFGS(rest)], "LBFGS"),
        (lambda matrices, rest: [Muon(matrices), AdamW(matrices + rest)], "0.weight to both Muon and AdamW"),
        (lambda matrices, rest: [Muon(matrices), AdamW([nn.Parameter(torch.ones(3))])], r"adds one of shape \[3\]"),
        (lambda matrices, rest: [Muon([]), AdamW(matrices + rest)], "empty parameter list.*whole model.*'0.weight'"),
    ],
)
def test_a_wrong_list_is_refused(make, message):
    with pytest.raises(BadInput, match=message):
        rehearse(make)


def test_a_wrong_scheduler_is_refused():
    with pytest.raises(BadInput, match="ReduceLROnPlateau"):
        rehearse(natural, ReduceLROnPlateau)
    with pytest.raises(BadInput, match="one scheduler or None, not list"):
        rehearse(natural, lambda optimizer: [ExponentialLR(optimizer, 0.9)])
    first = {}
    with pytest.raises(BadInput, match="for AdamW it returns a scheduler of another"):
        rehearse(natural, lambda optimizer: ExponentialLR(first.setdefault("optimizer", optimizer), 0.9))


def test_an_empty_list_of_parameters_is_allowed_only_while_a_part_gets_its_optimizer():
    rehearse(natural)
    with pytest.raises(ValueError, match="empty parameter list"):
        AdamW([])


def test_the_state_that_an_estimate_measures_is_that_of_all_optimizers():
    training = training_of(context_of(natural), *SPECS)
    training.train(1)
    keys = [set(state) for state in training.optimizer.state.values()]
    assert keys == [{"momentum_buffer"}, {"step", "exp_avg", "exp_avg_sq"}]


def test_an_optimizer_with_no_scheduler_keeps_its_own_learning_rate_in_a_checkpoint():
    rehearse(
        lambda matrices, rest: [Muon(matrices), Slowing(rest, lr=1)],
        lambda optimizer: ExponentialLR(optimizer, 0.9) if isinstance(optimizer, Muon) else None,
    )


def test_muon_gets_no_pieces_if_a_mark_on_the_parameter_chooses_it():
    def by_mark(matrices, rest):
        marked = [matrix for matrix in matrices if hasattr(matrix, "use_muon")]
        return [Muon(marked), AdamW([matrix for matrix in matrices if not hasattr(matrix, "use_muon")])]

    weight = nn.Parameter(torch.ones(4, 4))
    check_elementwise(context_of(by_mark), {"0.weight": weight})
    weight.use_muon = True
    with pytest.raises(BadInput, match="not element-wise"):
        check_elementwise(context_of(by_mark), {"0.weight": weight})


@pytest.mark.parametrize("name", SPECS)
def test_state_follows_its_optimizer_to_a_rank_with_a_shorter_list(name):
    def shorter(matrices, rest):
        return [kind(parameters, lr=1) for kind, parameters in ((Muon, matrices), (Slowing, rest)) if parameters]

    context = context_of(shorter, lambda optimizer: None)
    whole = training_of(context, *SPECS)
    saved = whole.track()
    weights = whole.train(2)
    assert saved.kinds() == {"0.weight": ["Muon"], "1.bias": ["Slowing"]}

    part = training_of(context, name)
    part.step = whole.step
    part.parameters[name].detach().copy_(weights[name])
    state = part.track()
    rest = state.adapt([({other: other == name for other in SPECS}, saved.rest())])
    state.restore(saved.by_parameter(), rest)
    assert_same_bits(part.train(3), {name: training_of(context, *SPECS).train(3)[name]})


def test_two_optimizers_of_one_class_are_not_taken_for_each_other():
    context = context_of(lambda *kinds: [Slowing(parameters) for parameters in kinds if parameters])
    part = training_of(context, "1.bias")
    saved = part.track()
    part.train(2)
    with pytest.raises(Unportable, match="Slowing"):
        training_of(context, *SPECS).track().adapt([({"1.bias": True}, saved.rest())])
