from types import SimpleNamespace

import pytest

from stageward_proto import control_pb2 as pb
from stageward_worker.agent.link import pace
from stageward_worker.agent.pipeline_rank import keep_link_samples


@pytest.mark.parametrize(("nodes", "interval_s", "extra"), [(64, 0.2, 100), (2048, 1, 6)])
def test_a_large_cluster_has_few_heartbeats_even_if_its_ranks_keep_waiting(monkeypatch, nodes, interval_s, extra):
    agent, sent = pace.Pace(), 0
    agent.nodes = nodes
    for tenths in range(1000, 1100):
        monkeypatch.setattr(pace, "time", SimpleNamespace(monotonic=lambda now=tenths / 10: now))
        agent.hurry_if_affordable()
        sent += agent._due.is_set()
        agent.admits(pb.Heartbeat())
    assert (agent.interval_s, sent) == (interval_s, extra)


def routine(**state):
    return pb.Heartbeat(processes=[pb.ProcessState(process="a", **state)], advances={"j": pb.Advance(processes="a")})


def promises(nodes, heartbeats, hurried=()):
    """Return the interval that each heartbeat promises, or None for one that is left out."""
    agent = pace.Pace()
    agent.nodes = nodes
    intervals_s = []
    for number, heartbeat in enumerate(heartbeats):
        if number in hurried:
            agent.hurry()
        is_sent = agent.admits(heartbeat)
        intervals_s.append(heartbeat.interval_s if is_sent else None)
    return intervals_s


@pytest.mark.parametrize(
    ("nodes", "intervals_s"), [(384, [0.2] * 4), (2048, [2, None, 2, None]), (8192, [4] * 4)], ids=str
)
def test_a_large_cluster_leaves_out_every_second_routine_heartbeat_and_says_so_before(nodes, intervals_s):
    assert promises(nodes, [routine() for _ in range(4)]) == intervals_s


@pytest.mark.parametrize(
    "heartbeat",
    [
        pb.Heartbeat(processes=[pb.ProcessState(process="a")]),
        pb.Heartbeat(processes=[pb.ProcessState(), pb.ProcessState()], advances=routine().advances),
        pb.Heartbeat(lines=[pb.LogLine(text="Printed.")]),
        pb.Heartbeat(stacks={"a": pb.StackReading()}),
        routine(history=[pb.StepResult()]),
        routine(timeline_json="[]"),
    ],
    ids=["standstill", "another job's standstill", "line", "stack", "step", "timeline"],
)
def test_a_heartbeat_is_never_left_out_if_a_rank_stands_or_something_would_be_lost(heartbeat):
    assert promises(2048, [routine(), heartbeat, routine()]) == [2, 1, 2]


def test_a_heartbeat_that_brings_news_is_never_left_out():
    assert promises(2048, [routine() for _ in range(3)], hurried={1}) == [2, 2, None]


@pytest.mark.parametrize(("gap_s", "attempt", "steps"), [(0.2, 1, [9, 10]), (2, 1, [6, 7, 8, 9, 10]), (2, 2, [9, 10])])
def test_link_samples_reach_as_far_back_as_two_nodes_heartbeats_may_be_apart(gap_s, attempt, steps):
    def report(attempt, steps):
        samples = [pb.LinkSample(step=step) for step in steps]
        return pb.Report(attempt=attempt, result=pb.StepResult(seconds=0.5), pace=pb.Pace(link_samples=samples))

    newest = report(attempt, [9, 10])
    keep_link_samples(newest, report(1, range(10)), gap_s)
    assert sorted(sample.step for sample in newest.pace.link_samples) == steps
