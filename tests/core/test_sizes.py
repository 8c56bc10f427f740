import pytest

from stageward.errors import BadInput
from stageward.spec.job import Job
from stageward.spec.sizes import JobSize, at_size, microbatches_of, sizes_of


def job(pipeline, data_parallel):
    return Job.parse(
        {"steps": 1, "workload": {"python": "a.py:A"}, "pipeline": pipeline, "data_parallel": data_parallel}
    )


def test_a_job_shrinks_only_as_far_as_it_says_and_by_what_costs_least():
    assert sizes_of(job({"ranks": 4}, {"ranks": 2})) == [(4, 2)]
    both = job({"ranks": 4, "min_ranks": 3, "microbatches": 8}, {"ranks": 2, "min_ranks": 1})
    assert sizes_of(both) == [(4, 2), (3, 2), (4, 1), (3, 1)]


@pytest.mark.parametrize("replicas", range(1, 8))
def test_every_size_trains_on_each_microbatch_once(replicas):
    shares = [microbatches_of(replica, replicas, 21) for replica in range(replicas)]
    assert [index for share in shares for index in share] == list(range(21))
    smaller = at_size(job({"ranks": 1, "microbatches": 3}, {"ranks": 7, "min_ranks": 1}), JobSize(1, replicas))
    assert smaller.pipeline.microbatches == max(map(len, shares))


def test_a_minimum_above_the_size_is_refused():
    with pytest.raises(BadInput, match=r"at most pipeline\.ranks"):
        job({"ranks": 2, "min_ranks": 3}, {})
