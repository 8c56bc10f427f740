"""Jobs that run until a test stops them."""

import re

from tests.support.harness import assert_same_bits, wait_until
from tests.support.processes import answers

PACED = {"at": "data", "do": "sleep", "seconds": 0.04, "times": 0}
"""A step then takes at least 0.16 s, and leaves the cores to the daemons."""
OPTIONS = {"checkpoint": {"every_steps": 5}, "timeouts": {"node_s": 2}}


def stop_and_compare(remote, jobs, id):
    """Runs an undisturbed job up to the same step, and has both export their weights."""
    remote.client.stop(id)
    stopped = remote.finish(id)
    steps = stopped.record["step"]
    assert [line["step"] for line in stopped.metrics] == list(range(1, steps + 1))
    resumed = jobs.resume(stopped.output, steps, jobs.scripted(), steps=steps)
    assert_same_bits(resumed.weights, jobs.run(jobs.scripted(), steps=steps).weights)
    return stopped


def until_it_advances(remote, id, by=5):
    step = wait_until(lambda: answers(lambda: remote.client.job(id)))["step"]
    return remote.until(id, lambda record: record["step"] > step + by)


def until_metrics_grow(remote, by):
    """Seen without the coordinator."""
    path = remote.folder / "out-0/metrics.jsonl"
    lines = path.read_text().count("\n")
    wait_until(lambda: path.read_text().count("\n") > lines + by)


def kept_its_work(incident):
    """Whether the job went on from a snapshot. How recent that is depends on the machine's load."""
    (step,) = re.findall(r"Went on from step (\d+)", incident["outcome"])
    return int(step) > 1
