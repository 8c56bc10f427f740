from types import SimpleNamespace

from stageward_coordinator.watchdog.deadlines import RECONNECT_S
from stageward_coordinator.watchdog.nodes.registry import Nodes
from stageward_proto import control_pb2 as pb
from stageward_proto.timing import AwakeClock


def test_agents_on_the_same_cores_divide_them():
    nodes = Nodes(SimpleNamespace(take=lambda *_: {}, put=lambda *_: None), AwakeClock())
    for name, processors, slots in (("a", "one", 2), ("b", "one", 2), ("c", "other", 2), ("d", "", 4), ("e", "", 1)):
        nodes.attach(pb.Node(name=name, instance=name, slots=slots, cores=16, processors=processors))
    assert nodes.threads_for_a_slot() == {"a": 4, "b": 4, "c": 8, "d": 4, "e": 16}


class Site:
    """A store and a clock, which outlast a coordinator."""

    def __init__(self):
        self.records = {}
        self.time_s = 0

    def take(self, *_):
        return {name: record.model_copy() for name, record in self.records.items()}

    def put(self, kind, name, record):
        self.records[name] = record

    def now(self):
        return self.time_s


def states(nodes):
    return {node.name: node.view().state for node in nodes}


def test_a_new_coordinator_gives_a_grace_to_the_nodes_that_the_last_one_had():
    site = Site()
    first = Nodes(site, site)
    first.attach(pb.Node(name="dead", slots=1))
    site.time_s += 2 * RECONNECT_S
    for name in ("well", "dying"):
        first.attach(pb.Node(name=name, slots=1))
    first.save_heartbeats()

    second = Nodes(site, site)
    second.save_heartbeats()
    assert states(second) == {"dead": "silent", "well": "reconnecting", "dying": "reconnecting"}
    site.time_s += 2 * RECONNECT_S
    second.attach(pb.Node(name="well", slots=1))
    assert states(second) == {"dead": "silent", "well": "ready", "dying": "silent"}


def test_a_drained_node_that_is_switched_off_is_lost_only_if_it_had_ranks():
    site = Site()
    nodes = Nodes(site, site)
    for name in ("idle", "busy"):
        nodes.attach(pb.Node(name=name, slots=1)).record.draining = True
    nodes.by_name["busy"].assign("process", pb.Assignment())
    assert states(nodes) == {"idle": "draining", "busy": "draining"}
    site.time_s += 60
    assert states(nodes) == {"idle": "drained", "busy": "silent"}
