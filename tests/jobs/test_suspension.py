"""A pipeline's rank that is suspended for a while, as by a debugger."""

import time

import psutil
import pytest


@pytest.mark.full
def test_a_rank_may_be_suspended_for_as_long_as_frozen_s_allows(jobs):
    workload = jobs.scripted({"at": "forward", "do": "freeze", "rank": 1, "step": 3})
    id = jobs.submit(workload, timeouts={"frozen_s": 60, "compute_s": 3})
    rank = psutil.Process(jobs.reached(0)["pid"])
    time.sleep(5)  # This is the length of the suspension.
    assert rank.status() == psutil.STATUS_STOPPED
    rank.resume()
    result = jobs.finish(id)
    assert (result.record["state"], result.incidents) == ("succeeded", [])
