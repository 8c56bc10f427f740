"""What the agent reports about a script's rank, from made-up facts."""

import signal

import pytest

from stageward_proto import control_pb2 as pb
from stageward_worker.agent.script.last_report import LastReport
from stageward_worker.agent.script.report import OutsideLook, ProcessFacts, script_state
from tests.support.script_reports import stack_in

TRAIN = pb.Order(kind=pb.Order.TRAIN, attempt=1)
LINE = pb.Place(file="train.py", line=7)
OTHER_LINE = pb.Place(file="train.py", line=9)


def waiting(*, waiting_s=2.0, is_last=False):
    op = pb.CommOp(name="all_reduce", number=12, state=pb.CommOp.PENDING, waited=True, on_gpu=True)
    script = pb.ScriptReport(watched=True, place=LINE, ops=[op], waiting_s=waiting_s, motionless_s=2, timeout_s=10)
    last = LastReport()
    last.hear(pb.Report(phase="training", phase_s=2, waiting_in={"age_s": 2}, script=script), 0, is_last=is_last)
    return last


def state_of(last, order=TRAIN, *, exit_code=None, silent_s=0.0, **facts):
    observed = pb.ProcessState(exit_code=exit_code, silent_s=silent_s)
    return script_state(order, observed, last.facts, ProcessFacts(**{"started_attempt": 1} | facts))


def waits(last):
    report = state_of(last).report
    return report.waiting_in.purpose, report.script.waiting_s, [op.waited for op in report.script.ops]


def test_making_a_report_leaves_the_watchers_as_it_was():
    last = waiting()
    before = last.facts.report.SerializeToString()
    last.note_hang_up()
    state_of(last, finished_step=3, inner_ranks=[pb.InnerRank()])
    assert last.facts.report.SerializeToString() == before


def test_a_wait_ends_with_its_watcher_unless_that_has_told_of_it_in_its_last_report():
    cut_off = waiting()
    assert waits(cut_off) == ("all_reduce #12", 2, [True])
    cut_off.note_hang_up()
    assert waits(cut_off) == ("", 0, [False])

    failed = waiting(is_last=True)
    failed.note_exit(1, 1)
    assert waits(failed) == ("all_reduce #12", 2, [True])


@pytest.mark.parametrize(("place", "still_waits"), [(LINE, True), (OTHER_LINE, False)])
def test_a_silent_rank_waits_only_if_it_is_still_on_the_same_line(place, still_waits):
    last = waiting()
    last.note_outside_look(OutsideLook(place, stack_in("work"), "evaluating", "training"), last.facts.report)
    report = state_of(last).report
    assert (report.script.place, report.script.stack, report.phase) == (place, stack_in("work"), "evaluating")
    assert report.HasField("waiting_in") == bool(report.script.motionless_s) == still_waits


def test_a_newer_report_wins_over_a_look_from_outside_and_inherits_the_last_line():
    last = waiting()
    older = last.facts.report
    last.hear(pb.Report(phase="training"), 1, is_last=False)
    last.note_outside_look(OutsideLook(OTHER_LINE, pb.RankStack(), "evaluating", ""), older)
    report = state_of(last).report
    assert (report.phase, report.script.place) == ("training", LINE)


@pytest.mark.parametrize(("exit_code", "is_blamed"), [(-signal.SIGABRT, True), (-signal.SIGKILL, False)])
def test_an_abort_soon_after_a_time_out_is_reported_with_that_wait(exit_code, is_blamed):
    last = waiting(waiting_s=9)
    last.hear(pb.Report(), 2, is_last=False)
    last.note_exit(exit_code, 5)
    report = state_of(last).report
    assert report.script.aborted == report.HasField("waiting_in") == is_blamed


@pytest.mark.parametrize(
    ("exit_code", "facts", "done", "tells_exit_code"),
    [
        (1, {}, False, False),  # Its last words may still come.
        (1, {"ended_s": 0.6}, False, True),
        (0, {"ended_s": 0.0}, True, False),
        (-signal.SIGTERM, {"ended_s": 0.6, "is_stopping": True}, True, False),
        (None, {"is_stopping": True}, False, False),
        (None, {"is_stopping": True, "started_attempt": 0}, True, False),
    ],
)
def test_only_a_failure_has_an_exit_code(exit_code, facts, done, tells_exit_code):
    state = state_of(waiting(), exit_code=exit_code, **facts)
    assert (state.report.done, state.HasField("exit_code")) == (done, tells_exit_code)


@pytest.mark.parametrize(("exit_code", "done"), [(None, False), (-signal.SIGKILL, True)])
def test_a_later_order_is_done_when_the_script_has_ended(exit_code, done):
    state = state_of(waiting(), pb.Order(kind=pb.Order.QUIESCE, attempt=2), exit_code=exit_code, rendezvous="a:1")
    assert (state.report.done, state.report.attempt, state.report.rendezvous) == (done, 2, "a:1")
    assert not state.HasField("exit_code")
    assert not state.report.HasField("script")


@pytest.mark.parametrize(("has_watcher", "silent_s", "phase_s"), [(True, 5, 2), (False, 0, 7)])
def test_only_a_rank_with_a_watcher_can_be_silent(has_watcher, silent_s, phase_s):
    state = state_of(waiting(), silent_s=5, has_reporting_watcher=has_watcher)
    assert (state.silent_s, state.report.phase_s) == (silent_s, phase_s)


@pytest.mark.parametrize(("running_s", "warnings"), [(5, 0), (31, 1)])
def test_a_script_that_loads_no_watcher_counts_as_running_after_a_while_with_a_warning(running_s, warnings):
    report = state_of(LastReport(), running_s=running_s).report
    assert (len(report.warnings), report.HasField("resumed_step")) == (warnings, bool(warnings))
