from types import SimpleNamespace

import pytest

from stageward_worker.agent.link import pace


@pytest.mark.parametrize(("nodes", "interval_s", "extra"), [(64, 0.2, 100), (2048, 1, 6)])
def test_a_large_cluster_has_few_heartbeats_even_if_its_ranks_keep_waiting(monkeypatch, nodes, interval_s, extra):
    agent, sent = pace.Pace(), 0
    agent.nodes = nodes
    for tenths in range(1000, 1100):
        monkeypatch.setattr(pace, "time", SimpleNamespace(monotonic=lambda now=tenths / 10: now))
        agent.hurry_if_affordable()
        sent += agent._due.is_set()
        agent.sending()
    assert (agent.interval_s, sent) == (interval_s, extra)
