from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from stageward.plans.costs import mean_costs
from stageward.spec.job import Job
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.stages.batch import Batch
from stageward_worker.rank.probe import probe
from stageward_worker.rank.profiling import timing
from stageward_worker.rank.profiling.model_probe import ModelProbe
from stageward_worker.rank.profiling.op_times import op_times
from stageward_worker.rank.profiling.timing import Duration
from stageward_worker.tensors.seeds import Seeds
from stageward_worker.workloads.contract import CheckedWorkload
from tests.support import models
from tests.support.models import VOCABULARY, WIDTH
from tests.support.threads import Threads

CPU = torch.device("cpu")
JOB = Job.parse({"steps": 1, "workload": {"python": "a.py:A"}, "pipeline": {"ranks": 2}})


@pytest.mark.parametrize(("adam", "bytes_each"), [(False, 2 * 4), (True, 4 * 8)])
def test_weights_gradients_and_moments_are_counted_and_tied_ones_apart(adam, bytes_each):
    def work(backend, hosts, progress, cancellation):
        workload = CheckedWorkload(models.Language(layers=3, adam=adam), JOB)
        return probe(
            RankContext(JOB, workload, CPU, Seeds(0, CPU), hosts.rank), backend, hosts, progress, cancellation
        )[1]

    with Threads(2, work) as ranks:
        costs = mean_costs(ranks.results())
    (tied,) = costs.tied
    block = sum(parameter.numel() for parameter in models.Language().layer(1).parameters())
    elements = [part.state * 2**20 / bytes_each for part in (*costs.layers, tied)]
    assert elements == pytest.approx([0, block, VOCABULARY, VOCABULARY * WIDTH], abs=1)  # AdamW counts its steps.
    assert tied.layers == (0, 2)
    assert min(tied.update, tied.sum, costs.transfer) > 0 == costs.layers[0].update


@pytest.mark.parametrize(
    ("durations", "typical"),
    [([9, 1, 1], 1), ([9, 5, 1, 1, 1], 1), ([1, 2, 3, 4, 5, 6, 7], 4), ([2**-10] * 7, 2**-10)],
    ids=["a slow first run", "two slow runs", "never steady", "short runs"],
)
def test_a_layer_is_run_until_its_times_agree(monkeypatch, durations, typical):
    past, coming = [], list(durations)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(past)))
    assert timing.typical_times(CPU, lambda: past.append(coming.pop(0))) == [typical]
    assert past == durations


@pytest.mark.parametrize(
    ("timings", "factor"),
    [([(2, 2, 2)], 1), ([(1, 1, 1.6), (3, 3, 3)], 1.05), ([(3, 3, 300)], 4 / 3)],
    ids=["steady", "a hiccup in the shorter call", "a pause that will not come again"],
)
def test_hiccups_count_for_all_layers_alike(timings, factor):
    assert timing.mean_to_median(timings) == pytest.approx(factor)


@pytest.mark.parametrize(
    ("forward", "backward", "overhead", "expected"),
    [
        (Duration(3), Duration(5), Duration(1), (2, 4, 1)),
        (Duration(2, 4), Duration(3, 8), Duration(1, 0.25), (4, 8, 0.25)),
        (Duration(7, 4), Duration(3, 8), Duration(1, 0.25), (4, 8, 0.25)),
        (Duration(12, 4), Duration(3, 8), Duration(1, 0.25), (5, 8, 1)),
        (Duration(7, 1), Duration(9, 2), Duration(1, 0.25), (6, 8, 1)),
    ],
    ids=["the CPU", "a host that is ahead", "a host that catches up", "a host that cannot", "short kernels"],
)
def test_a_layer_takes_the_longer_of_the_hosts_and_the_gpus_time(forward, backward, overhead, expected):
    (times,), overhead_s = op_times([[(forward,), (backward,)]], overhead)
    assert (times.forward, times.backward, overhead_s) == pytest.approx(expected)


def test_a_split_backward_can_leave_the_host_behind_where_a_whole_one_does_not():
    whole = [(Duration(1, 2),), (Duration(3, 4),)]
    split = [(Duration(1, 2),), (Duration(6, 2),), (Duration(1, 2),)]
    (times,), _ = op_times([whole + split], Duration(0))
    assert times == pytest.approx((2, 4, 4, 2))


def test_layers_with_the_same_ops_share_their_times_unless_one_takes_longer(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    source = models.Mlp(layers=6)
    workload = CheckedWorkload(source, JOB)
    batch = Batch(step=1, training=True, upload=lambda value: value)
    model_probe = ModelProbe(RankContext(JOB, workload, CPU, Seeds(0, CPU)), batch, split=False)
    forwards = Counter()
    for index, seconds in enumerate([1, 1, 1, 1, 5, 1]):

        def take_time(*_, index=index, seconds=seconds):
            forwards[index] += 1
            clock.now += seconds

        layer = source.layer(index)
        layer.register_forward_hook(take_time)
        model_probe.measure_layer(index, layer)
    assert [layer.forward for layer in model_probe.measurements().costs.layers] == [1, 1, 1, 1, 5, 1]
    assert forwards[2] == forwards[3] < forwards[1] < forwards[4]
