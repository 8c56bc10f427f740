"""When a quarantine ends by itself."""

from types import SimpleNamespace

import pytest

from stageward_coordinator.records import now
from stageward_coordinator.watchdog.nodes import quarantine
from stageward_coordinator.watchdog.nodes.registry import Nodes
from stageward_proto import control_pb2 as pb
from stageward_proto.timing import AwakeClock


@pytest.fixture
def nodes():
    nodes = Nodes(SimpleNamespace(take=lambda *_: {}, put=lambda *_: None), AwakeClock())
    for name in "ab":
        nodes.attach(pb.Node(name=name, instance=name, address="127.0.0.1", slots=1, peer_port=1))
    return nodes


def test_a_node_on_which_ranks_failed_has_to_pass_its_own_check_and_waits_longer_each_time(nodes):
    node = nodes.by_name["a"]
    first = quarantine.impose(nodes, node, "Ranks die.", ())
    for problem in ("GPU 0: it is lost.", ""):
        quarantine.check_all(nodes)
        assert (node.takes_ranks, node.check_id == first.check_at.isoformat()) == (False, False)
        first.check_at = now()
        quarantine.check_all(nodes)
        node.hear(pb.Heartbeat(self_check=pb.SelfCheck(id=node.check_id, problem=problem)))
        quarantine.check_all(nodes)
        assert node.takes_ranks == (not problem)
    assert (quarantine.impose(nodes, node, "Again.", ()).check_at - now()).total_seconds() > 200


def test_a_node_that_was_cut_off_has_to_be_reached_both_ways_for_a_while(nodes):
    a, b = nodes
    quarantine.impose(nodes, a, "Cut off.", ["b"])
    for from_b, is_lifted in (
        (pb.PeerState(for_s=9), False),
        (pb.PeerState(up=True, for_s=1), False),
        (pb.PeerState(up=True, for_s=9), True),
    ):
        a.hear(pb.Heartbeat(peers={"b": pb.PeerState(up=True, for_s=9)}))
        b.hear(pb.Heartbeat(peers={"a": from_b}))
        quarantine.check_all(nodes)
        assert a.takes_ranks == is_lifted
