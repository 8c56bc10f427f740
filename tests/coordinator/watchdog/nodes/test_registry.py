from types import SimpleNamespace

from stageward_coordinator.watchdog.nodes.registry import Nodes
from stageward_proto import control_pb2 as pb
from stageward_proto.timing import AwakeClock


def test_agents_on_the_same_cores_divide_them():
    nodes = Nodes(SimpleNamespace(take=lambda *_: {}, put=lambda *_: None), AwakeClock())
    for name, processors, slots in (("a", "one", 2), ("b", "one", 2), ("c", "other", 2), ("d", "", 4), ("e", "", 1)):
        nodes.attach(pb.Node(name=name, instance=name, slots=slots, cores=16, processors=processors))
    assert nodes.threads_for_a_slot() == {"a": 4, "b": 4, "c": 8, "d": 4, "e": 16}
