import pytest

from stageward.spec.job import Job
from stageward_worker.workloads.sampler import Epochs, Sampler


def sampler(replicas, microbatches, size, **length):
    pipeline = {"ranks": 1, "microbatches": microbatches}
    job = {"workload": {"python": "a.py:A"}, "pipeline": pipeline, "data_parallel": {"ranks": replicas}, **length}
    return Sampler(Job.parse(job), 23, size, shuffle=True)


def read(sampler, steps):
    batches = (sampler.draw(step, index) for step in steps for index in range(sampler.microbatches_in(step)))
    return [number for batch in batches for _, number in batch]


def test_each_epoch_is_a_new_order_that_the_seed_decides():
    def order(seed, epoch):
        return [Epochs(20, seed, shuffle=True)[20 * epoch + offset] for offset in range(20)]

    assert sorted(order(0, 1)) == list(range(20))
    assert order(0, 0) == order(0, 0) != order(0, 1) != order(1, 1)


@pytest.mark.parametrize("layout", [(1, 1, 1), (3, 2, 2), (2, 4, 5)])
def test_epochs_give_each_example_as_often_whatever_the_layout_before_and_after_a_resume(layout):
    first, second = sampler(2, 2, 3, epochs=2), sampler(*layout, epochs=2)
    whole = read(first, range(1, first.steps + 1))
    assert (first.steps, sorted(whole)) == (4, sorted(2 * [*range(23)]))
    second.seek(first.position(1))
    assert read(first, [1]) + read(second, range(2, second.steps + 1)) == whole
