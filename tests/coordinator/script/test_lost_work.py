"""What a restart or an ending has cost a script is said truly, and without a figure where none can be known."""

from types import SimpleNamespace

import pytest

from stageward_coordinator.records import Incident
from stageward_coordinator.script.job import script_recovery_policy
from stageward_coordinator.script.kept_state import KeptScriptState, KeptStateNotes
from stageward_coordinator.script.resumptions import Resumptions
from stageward_coordinator.watchdog.diagnosis.verdicts import Diagnosis
from stageward_coordinator.watchdog.jobs import commands as do
from stageward_coordinator.watchdog.jobs import events as on
from stageward_coordinator.watchdog.jobs.lost_steps import LostSteps
from stageward_coordinator.watchdog.jobs.machine import transition
from stageward_coordinator.watchdog.jobs.recoveries import Recoveries
from stageward_coordinator.watchdog.jobs.state import Mode, State
from stageward_proto import control_pb2 as pb

FRESH = pb.Report(first_weights="initial")


def after_restart(report, step, steps_lost, first=FRESH):
    resumptions = Resumptions()
    resumptions.note(first)
    resumptions.note(report)
    return resumptions.describe(step, steps_lost)


@pytest.mark.parametrize("report", [FRESH, pb.Report(first_weights="unseeded", has_begun_anew=True)])
def test_a_script_that_begins_again_gets_the_figure_and_the_advice(report):
    note = after_restart(report, step=0, steps_lost=8)
    assert note.steps_lost == 8
    assert "begun again from step 1. 8 finished steps are done again. To avoid that, give --keep-state" in note.text


@pytest.mark.parametrize("keeps_state", [False, True])
def test_a_script_that_resumes_is_advised_only_if_its_state_is_not_kept(keeps_state):
    note = after_restart(pb.Report(first_weights="later", resumed_step=5, keeps_state=keeps_state), 5, 3)
    assert note.text.startswith("Went on from step 6. 3 finished steps are done again.")
    assert ("--keep-state" in note.text) != keeps_state


@pytest.mark.parametrize("first", [FRESH, pb.Report(first_weights="later", resumed_step=5)])
def test_a_script_that_may_have_loaded_weights_gets_no_figure(first):
    note = after_restart(pb.Report(first_weights="later"), step=0, steps_lost=8, first=first)
    assert (note.steps_lost, "It is not known from which step" in note.text) == (None, True)


def account(saving, ranks, finished_step=9):
    stored = SimpleNamespace(
        record=SimpleNamespace(step=finished_step),
        supervision=SimpleNamespace(began_after=0),
        read_notes=lambda notes_class: notes_class(),
    )
    return KeptScriptState(stored, nodes=None).account_for(saving, SimpleNamespace(ranks=ranks))


def saver(kind=pb.Order.SAVE, done=True, cannot_write=False):
    return SimpleNamespace(done=done, order=(3, kind), cannot_write=cannot_write, report=pb.Report(saved_in="kept/a"))


def test_an_ending_says_where_the_state_is_and_which_steps_came_after_it():
    text = "The state of step 7 is in kept/a, and the same command goes on from it. Steps 8 to 9 are lost."
    assert account(do.LastSave(held_step=7), [saver(), saver()]) == LostSteps(2, False, text)


@pytest.mark.parametrize("other", [saver(done=False), saver(cannot_write=True), saver(pb.Order.QUIESCE)])
def test_state_that_one_rank_has_not_written_is_not_said_to_be_saved(other):
    lost = account(do.LastSave(held_step=7, problem="The disk is full."), [saver(), other])
    assert (lost.save_failed, lost.text) == (True, "Nothing could be saved. The disk is full.")


def test_a_script_that_has_finished_no_step_has_lost_nothing():
    assert account(do.LastSave(), [], finished_step=0) == LostSteps(0, False, "")


class Script:
    """The state machine of a script that is training, and may not restart."""

    def __init__(self, *events):
        self.state = State(Recoveries(script_recovery_policy(0)))
        self.meet(on.Placed(), on.OrderDone(0), on.Surveyed(), on.Resumed(0, 0), *events)

    def meet(self, *events):
        """Return the commands of the last event."""
        for event in events:
            self.state, commands = transition(self.state, event, 0)
        return commands

    def lose_a_rank(self):
        diagnosis = Diagnosis(Incident(kind="rank_died", finding="It died.", rank=1, node="n", step=9))
        return self.meet(on.Diagnosed(diagnosis), on.Investigated(diagnosis, None))


def test_a_script_without_snapshots_ends_at_once():
    script = Script()
    assert script.lose_a_rank()[-1].state == "failed"
    assert script.state.mode is Mode.ENDED


def test_a_script_with_snapshots_fails_only_after_the_newest_is_saved():
    script = Script(on.TakesSnapshots())
    assert do.Regroup((1,)) in script.lose_a_rank()
    assert script.meet(on.OrderDone(0)) == [do.AskNewestState(None)]
    (command,) = script.meet(on.StateChosen(7, pb.Order(kind=pb.Order.SAVE)))
    assert command.order.kind == pb.Order.SAVE
    ending = script.meet(on.OrderDone(0))[-1]
    assert (ending.state, ending.saving.held_step, ending.saving.finished_step) == ("failed", 7, 8)


def test_a_script_whose_snapshots_are_all_gone_ends_without_a_save():
    script = Script(on.TakesSnapshots())
    script.lose_a_rank()
    ending = script.meet(on.OrderDone(0), on.StateChosen(0, None))[-1]
    assert (ending.state, ending.saving.held_step) == ("failed", 0)


def holder(name, *steps, leaving=False):
    held = [pb.HeldSnapshot(job="j", rank=0, id=pb.SnapshotId(step=step, attempt=1)) for step in steps]
    heartbeat = pb.Heartbeat(snapshots=held)
    record = SimpleNamespace(quarantine=None)
    return SimpleNamespace(
        name=name, peer_address=name, present=True, leaving=leaving, heartbeat=heartbeat, record=record
    )


@pytest.mark.parametrize(
    ("copies", "expected"), [([5, 6], (6, {0: "stays"})), ([5], (5, {0: "stays"})), ([], (6, {0: "leaves"}))]
)
def test_a_node_that_leaves_is_the_last_resort_for_a_snapshot(copies, expected):
    notes = KeptStateNotes(ranks_from_attempt={1: 1})
    stored = SimpleNamespace(record=SimpleNamespace(id="j"), read_notes=lambda form: notes)
    nodes = [holder("leaves", 5, 6, leaving=True), holder("stays", *copies)]
    snapshot = KeptScriptState(stored, nodes).usable_snapshot()
    assert (snapshot.id.step, snapshot.sources) == expected
