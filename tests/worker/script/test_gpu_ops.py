"""How far the watcher takes each op on a GPU to be, from made-up entries, calls and marks."""

import sys
from itertools import count

import pytest
import torch

from stageward_worker.script.watcher.blind_spots import blind_spots
from stageward_worker.script.watcher.calls import BATCH, Call, Calls
from stageward_worker.script.watcher.frames import stack_from
from stageward_worker.script.watcher.gpu_ops import gpu_ops
from stageward_worker.script.watcher.groups import Groups, KnownGroup
from stageward_worker.script.watcher.marks import Gap, Mark
from stageward_worker.script.watcher.recorders.flight import UNNAMED, RecordedOp, Status
from stageward_worker.script.watcher.waits import ThreadState, find_waits


class Stream:
    """Stands in for a CUDA stream, which has passed the first `at` of its marks."""

    def __init__(self):
        self.gaps, self.at = [], 0

    def mark(self, after=Gap.WORK):
        self.gaps.append(after)
        return Mark(self, len(self.gaps))

    def passed(self):
        return self.at

    def next_gap(self):
        return [*self.gaps, Gap.WORK][self.at]


class Rank:
    """The watcher's facts about rank 4, in a group with ranks 5 and 6."""

    def __init__(self):
        self.calls, self.stream, self.entries, self._clock = (
            Calls(Groups(pytest.fail, pytest.fail)),
            Stream(),
            [],
            count(1),
        )
        self.group = self.calls.groups.known["0"] = KnownGroup("0", "", lambda: None, "nccl2", members=[4, 5, 6])

    def _issue(self, call, number, is_finished):
        call.on_gpu, call.is_issued, call.began_ns = True, True, next(self._clock)
        self.entries.append(RecordedOp("0", call.method, number, is_finished, next(self._clock)))
        call.returned_ns = next(self._clock)
        self.calls.on_gpu["0"].append(call)
        return call

    def collective(self, *, is_finished=False, is_async=False):
        number = 1 + sum(bool(entry.number) for entry in self.entries)
        call = self._issue(Call("0", "all_reduce", start=self.stream.mark()), number, is_finished)
        if not is_async:
            call.is_needed, call.end = True, self.stream.mark(Gap.WAIT)
        return call

    def transfer(self, method, peer, *, batch=None, is_finished=False):
        call = Call("0", method, peer, number=1, form=(torch.float32, (4,), 16), batch=batch)
        call.start = None if batch else self.stream.mark()
        return self._issue(call, 0, is_finished)

    def wait(self, call):
        self.stream.mark()
        call.is_needed, call.end = True, self.stream.mark(Gap.WAIT)

    def ops(self, at, *, has_one_communicator=True):
        self.stream.at = at
        return gpu_ops(self.calls, "0", self.entries, has_one_communicator=has_one_communicator)

    def states(self, at, **options):
        return [op.state for op in self.ops(at, **options).all]

    def waits(self, at, *, is_asleep=False, **options):
        thread = ThreadState(stack_from(sys._getframe()), None, is_asleep, has_moved=False)
        ops, may_act, self.may_be_computing = find_waits([thread], self.calls, [], self.ops(at, **options))
        return [(op.name, op.number, op.peer) for op in ops], may_act


@pytest.fixture
def rank():
    return Rank()


def test_the_marks_tell_work_before_an_op_from_the_op_and_from_what_it_holds_up(rank):
    rank.collective()
    rank.collective()
    assert [rank.states(at) for at in range(5)] == [
        ["QUEUED", "QUEUED"],
        ["PENDING", "HELD"],
        ["DONE", "QUEUED"],
        ["DONE", "PENDING"],
        ["DONE", "DONE"],
    ]


def test_a_host_that_spins_on_any_line_waits_or_computes_and_one_that_sleeps_may_yet_act(rank):
    rank.collective()
    assert rank.waits(0) == ([], True)
    assert (rank.waits(1), rank.may_be_computing) == (([("all_reduce", 1, None)], False), True)
    assert rank.waits(1, is_asleep=True) == ([("all_reduce", 1, None)], True)


def test_an_op_that_no_stream_waits_for_proves_nothing(rank):
    call = rank.collective(is_async=True)
    assert (rank.waits(1), rank.waits(1, is_asleep=True)) == (([("all_reduce", 1, None)], True), ([], True))
    rank.wait(call)
    assert rank.waits(2) == ([("all_reduce", 1, None)], False)


def test_an_op_of_ddps_is_waited_for_unless_its_stream_is_seen_to_wait_for_another(rank):
    rank.collective(is_async=True).is_needed = True
    assert len(rank.ops(1).needed) == 1
    rank.wait(Call("other", "all_reduce"))
    assert (len(rank.ops(2).needed), len(rank.ops(3).needed)) == (0, 1)


def test_so_is_one_that_only_the_recorder_knows_and_may_never_see_to_end(rank, monkeypatch):
    monkeypatch.setattr(rank.calls.marks, "streams", lambda: [rank.stream])
    rank.entries.append(RecordedOp("0", UNNAMED, 1, is_finished=False))
    assert len(rank.ops(0).needed) == 1
    rank.wait(Call("other", "all_reduce"))
    assert (len(rank.ops(1).needed), len(rank.ops(2).needed)) == (0, 1)


def test_a_receive_is_held_up_by_an_earlier_send_only_on_the_same_communicator(rank):
    rank.transfer("send", 1)
    rank.wait(rank.transfer("recv", 2))
    assert rank.waits(3) == ([("send", 1, 5)], False)
    assert rank.waits(3, has_one_communicator=False) == ([("recv", 1, 6)], False)


def test_the_transfers_of_a_batch_are_under_way_together(rank):
    batch = Call("0", BATCH, began_ns=100, returned_ns=101)
    rank.transfer("send", 1, batch=batch)
    rank.transfer("recv", 2, batch=batch)
    batch.start = rank.stream.mark()
    rank.wait(batch)
    assert rank.waits(2) == ([("send", 1, 5), ("recv", 1, 6)], False)
    assert [(op.state, op.in_batch) for op in rank.ops(3).all] == [("DONE", True)] * 2


def test_under_blocking_wait_an_op_that_the_recorder_never_retires_holds_nothing_up(rank):
    rank.group.blocks_host = True
    rank.transfer("send", 1)
    rank.collective()
    assert (rank.states(2), rank.states(3), rank.waits(3)) == (["DONE", "PENDING"], ["DONE"] * 2, ([], True))


def test_without_a_call_an_op_may_only_be_queued_and_a_first_one_without_an_entry_is_connecting(rank):
    rank.entries = [RecordedOp("0", UNNAMED, 1, is_finished=False, is_connecting=True)]
    assert [(op.connecting, op.may_be_queued) for op in rank.ops(0).needed] == [(True, True)]
    rank.entries = [RecordedOp("0", "all_reduce", 1, False, created_ns=1)]
    assert [(op.connecting, op.may_be_queued) for op in rank.ops(0).needed] == [(False, True)]


def test_while_the_recorder_cannot_be_read_the_calls_and_their_marks_stand_in(rank):
    for number in (1, 2, 3):
        rank.collective().number = number
    rank.entries = [RecordedOp("0", UNNAMED, 3, is_finished=False)]
    assert (rank.states(3), rank.waits(3)) == (["DONE", "PENDING", "HELD"], ([("all_reduce", 2, None)], False))


def test_ops_that_no_reader_sees_are_said_to_be_unwatched(rank):
    def warnings(**statuses):
        return ["not watched" in warning for warning in blind_spots(rank.calls, statuses)]

    assert (warnings(), warnings(nccl2=Status())) == ([True], [])
    for _ in range(5):
        rank.collective()
    assert (warnings(nccl2=Status()), warnings(nccl2=Status(is_recorded=True))) == ([True], [])


def test_ddps_last_op_is_not_waited_for_once_the_stream_waits_for_the_next(rank):
    """Behind a full launch queue, the recorder never sees it end."""
    of_ddp = rank.collective(is_async=True)
    of_ddp.is_async = True
    of_ddp.is_needed = True
    rank.collective()
    assert rank.states(1) == ["PENDING", "QUEUED"]
    assert (rank.states(2), rank.waits(2)[0]) == (["DONE", "PENDING"], [("all_reduce", 2, None)])
