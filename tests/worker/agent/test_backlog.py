from stageward_proto import control_pb2 as pb
from stageward_worker.agent.link.backlog import Backlog


def test_a_burst_of_lines_goes_one_piece_for_each_receipt_and_in_order():
    backlog, lines, sent = Backlog(), [f"{number:200}" for number in range(1000)], []
    for text in lines:
        backlog.add(pb.Assignment(), text)
    while backlog.lines:
        backlog.put_into(first := pb.Heartbeat())
        backlog.put_into(second := pb.Heartbeat())
        assert (first.wants_receipt, first.ByteSize() < 40_000, list(second.lines)) == (True, True, [])
        sent += [line.text for line in first.lines]
        backlog.awaits_receipt = False
    assert sent == lines
