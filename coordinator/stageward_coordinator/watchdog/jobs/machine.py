"""The life of a job as a state machine: `transition` takes a state and an event, and returns a state and commands.

It does no I/O and reads no clock. It is told the time with each event, and `Unchanged` keeps coming while nothing else
happens. The diagnosis holds the ranks to the table in `deadlines`, and this holds the coordinator's own waits to it.

    mode            event                       next mode
    PLACING         Placed                      QUIESCING
                    FitsSmaller                 PLACING
    QUIESCING       OrderDone                   DECIDING, once any back-off is over, or PLACING in order to grow
    DECIDING        Surveyed                    PREPARING or STARTING, or QUIESCING if ranks need new processes
    PREPARING       OrderDone                   DECIDING
    STARTING        Resumed                     TRAINING
    TRAINING        OrderDone                   ENDED, or PLACING if it has stopped in order to grow or to leave a node
                    FitsLarger                  QUIESCING, if every restart is of all ranks
    any of WATCHED  Diagnosed                   INVESTIGATING, or ENDED for a refusal
    INVESTIGATING   Investigated                QUIESCING, SECURING if a rank raised, PLACING if a node is left, ENDED
    SECURING        OrderDone, or any mishap    QUIESCING

An event that does not fit the mode is ignored. `next_order` chooses what ranks that are at rest do next. `recoveries`
says which faults count against the job, and what is done. A job that fails or is stopped reaches ENDED by way of
`endings`, which saves its state. `moves` takes a straggler to a spare node.
"""

from dataclasses import replace

from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.jobs import commands as do
from stageward_coordinator.watchdog.jobs import endings, moves, node_trials
from stageward_coordinator.watchdog.jobs import events as on
from stageward_coordinator.watchdog.jobs.next_order import next_order
from stageward_coordinator.watchdog.jobs.recoveries import Decision
from stageward_coordinator.watchdog.jobs.state import (
    WATCHED,
    Mode,
    State,
    Transition,
    after_unrecorded_attempts,
    begin_attempt,
    end,
    give,
    with_order,
)
from stageward_proto import control_pb2 as pb

TOLD_TO_STOP = "A rank or its agent was told to stop."


def transition(state: State, event: on.Event, now: float) -> Transition:
    after, commands = _transition(state, event, now)
    after, verdict = node_trials.conclude(after, event, now)
    is_new_wait = after.mode is not state.mode or after.ending != state.ending
    if is_new_wait:
        after = replace(after, since=now)
    return after, [*verdict, *commands]


def _transition(state: State, event: on.Event, now: float) -> Transition:
    match state.mode, event:
        case Mode.ENDED, _:
            return state, []
        case _, on.Abandoned():
            return end(state, do.End("stopped", "It was deleted."))
        case _ if state.ending:
            return endings.transition(state, event, now)
        case _, on.Failed(reason, refused):
            return endings.begin(state, do.End("failed", reason, refused))
        case _, on.TakenOver(placed):
            return _take_over(replace(state, since=now, stop_asked_at=now), placed=placed)
        case _, on.AttemptSeen(attempt, placed) if attempt > state.order.attempt:
            state = replace(state, attempt=max(state.attempt, attempt))
            return begin_attempt(state, mode=Mode.QUIESCING if placed else Mode.PLACING)
        case _, on.StopRequested(reason) if not state.stop_reason:
            state = replace(state, stop_reason=reason, stop_asked_at=now)
            if state.attempt == 0:
                return state, []
            return state, [give(state)]
        case _, on.TakesSnapshots():
            return replace(state, has_snapshots=True), []
        case _, on.Unchanged():
            return _check_deadlines(state, event, now)

        case Mode.PLACING, on.Placed():
            if state.attempt == 0:
                return begin_attempt(state, do.RecordStatus("running"))
            return begin_attempt(state, do.RecordStatus("recovering", "Starting on the nodes that have room."))
        case Mode.PLACING, on.FitsSmaller(launch):
            if state.attempt == 0:
                return state, [do.Resize(launch)]
            return begin_attempt(replace(state, growing=False, move=None), do.Resize(launch), mode=Mode.PLACING)
        case Mode.QUIESCING, on.GpusLost(ranks) if state.recoveries.can_replace_for_free(ranks):
            state = replace(state, recoveries=state.recoveries.with_lost_gpus(ranks))
            return state, [do.ReplaceRanks(ranks), do.RecordLostGpus(ranks), give(state)]
        case Mode.STARTING, on.Resumed(step, recorded_step):
            steps_lost = max(0, state.highest_step - step, recorded_step - step)
            state = replace(state, mode=Mode.TRAINING, highest_step=0, recoveries=state.recoveries.resumed(step))
            if moves.has_left(state):
                state = replace(state, move=None)
            return state, [do.RecordResumption(step, steps_lost)]
        case Mode.TRAINING, on.SpareFits() if moves.may_begin(state):
            return moves.begin(state, event)
        case Mode.STARTING | Mode.TRAINING, on.FitsLarger() if not (state.growing or state.stop_reason):
            return _grow(state)
        case Mode.STARTING | Mode.TRAINING, on.NodesLeave(names) if not (state.growing or state.stop_reason):
            state = replace(state, growing=True)
            how = "were to save a checkpoint" if state.keeps_state else "got SIGTERM"
            warning = f"Node {', '.join(names)} was told to stop. So all ranks {how}, to restart on the other nodes."
            return state, [do.RecordWarning(warning), give(state)]

        case Mode.QUIESCING, on.OrderDone() | on.Diagnosed() if now < state.recoveries.resume_at:
            return _check_deadlines(state, on.Unchanged(state.highest_step), now)
        case mode, on.OrderDone(committed_step) if mode in WATCHED:
            state = replace(state, highest_step=max(state.highest_step, committed_step))
            if state.order.kind == pb.Order.TRAIN:
                return _after_training(state, event.outcome)
            if state.growing and state.recoveries.policy.restarts_all_ranks and not state.stop_reason:
                return _place_anew(state)
            return replace(state, mode=Mode.DECIDING), [do.Survey(state.order)]
        case mode, on.Diagnosed(diagnosis) if mode in WATCHED and moves.is_to_blame(state, diagnosis):
            return moves.go_back(state, diagnosis)
        case mode, on.Diagnosed(diagnosis) if mode in WATCHED:
            if diagnosis.failure and diagnosis.failure.refusal:
                return endings.begin(state, do.End("failed", diagnosis.failure.summary, refused=True))
            return replace(state, mode=Mode.INVESTIGATING), [do.Investigate(diagnosis)]

        case Mode.DECIDING, on.Surveyed():
            return _give_next_order(state, event)
        case Mode.INVESTIGATING, on.Investigated():
            recoveries, decision = state.recoveries.decide(event, now)
            return _recover(replace(state, recoveries=recoveries), event, decision)
        case Mode.SECURING, on.OrderDone() | on.Diagnosed() | on.GpusLost():
            return _replace_after_securing(state)
    return state, []


def _give_next_order(state: State, survey: on.Surveyed) -> Transition:
    order = next_order(survey)
    if order is None:
        return begin_attempt(state, do.ReplaceRanks(survey.used_ranks))
    state = replace(state, recoveries=state.recoveries.with_new_order())
    if order.kind == pb.Order.TRAIN:
        state = with_order(replace(state, has_trained=True), order, Mode.STARTING)
    else:
        state = with_order(state, order, Mode.PREPARING)
    return state, [give(state)]


def _grow(state: State) -> Transition:
    """End the ranks, so that more can take their place.

    Those that save by themselves are ended as for any restart, which lets a save under way finish. Others are told to
    save and stop.
    """
    if state.recoveries.policy.restarts_all_ranks:
        return begin_attempt(replace(state, growing=True))
    if state.mode is not Mode.TRAINING:
        return state, []
    state = replace(state, growing=True)
    return state, [give(state)]


def _place_anew(state: State) -> Transition:
    return begin_attempt(replace(state, growing=False), do.Resize(None), mode=Mode.PLACING)


def _after_training(state: State, outcome: on.TrainingOutcome) -> Transition:
    if outcome.is_complete:
        return end(state, do.End("succeeded"))
    if state.growing and not state.stop_reason:
        return moves.secure(state) if state.move else _place_anew(state)
    cause = state.stop_reason or TOLD_TO_STOP
    return endings.begin(state, do.End("stopped", f"{cause} {outcome.stop_note}".strip()))


def _recover(state: State, investigated: on.Investigated, decision: Decision) -> Transition:
    """Carry out what has been decided about a fault."""
    diagnosis = investigated.diagnosis
    remedy = decision.remedy
    incident = diagnosis.incident.model_copy(
        update={"action": remedy.action, "outcome": remedy.outcome, "stream_changes": list(remedy.stream_changes)}
    )
    commands: list[do.Command] = []
    if decision.acquitted:
        incident.cause = "code"
        incident.evidence = [*incident.evidence, f"The fault has followed from node {decision.acquitted.name}."]
        commands.append(do.AcquitNode(decision.acquitted))
    if decision.bad_node:
        commands.append(do.QuarantineNode(decision.bad_node))
    if decision.strikes and incident.node:
        commands.append(do.LeaveStrikes(incident.node, decision.strikes))

    if remedy.action == "fail":
        evidence = incident.stack or "\n".join(incident.log_tail)
        failed = do.End("failed", incident.explanation, evidence=evidence)
        return endings.begin(state, failed, *commands, do.RecordIncident(incident), fault=diagnosis)
    if state.stop_reason and state.keeps_state:
        if remedy.is_incident:
            noted = incident.model_copy(update={"action": "none", "outcome": "The job was stopping already."})
            commands.append(do.RecordIncident(noted))
        return endings.begin(state, do.End("stopped", state.stop_reason), *commands, fault=diagnosis)

    if remedy.adjustment is not None:
        commands.append(do.ApplyAdjustment(remedy.adjustment))
    if remedy.is_incident:
        commands.append(do.RecordIncident(incident, decision.joins))
        commands.append(do.RecordStatus("recovering", incident.summary))
        finished_step = (incident.noticed_step or incident.step) - 1
        state = replace(state, highest_step=max(state.highest_step, finished_step))
    else:
        commands.append(do.RecordWarning(remedy.outcome))

    if decision.moving:
        return begin_attempt(state, *commands, do.VacateSlots(decision.moving), mode=Mode.PLACING)
    if remedy.action == "reroute":
        return begin_attempt(state, *commands)
    # A rank that has raised still holds its last step, which a snapshot can keep.
    if remedy.is_incident and diagnosis.failure and state.keeps_state:
        return begin_attempt(replace(state, to_replace=diagnosis.culprits), *commands, mode=Mode.SECURING)
    return begin_attempt(state, *commands, do.ReplaceRanks(diagnosis.culprits))


def _replace_after_securing(state: State) -> Transition:
    """Replace the ranks that raised. Any other fault that has come meanwhile is found again in the next attempt."""
    if state.move and not state.move.has_left:
        return moves.leave(state)
    return begin_attempt(replace(state, to_replace=()), do.ReplaceRanks(state.to_replace))


def _check_deadlines(state: State, seen: on.Unchanged, now: float) -> Transition:
    if state.stop_reason:
        if state.order.kind != pb.Order.TRAIN and not (seen.step or state.has_trained):
            return end(state, do.End("stopped", f"{state.stop_reason} It had not begun to train."))
        if not _waits_for_stop(state, seen, now):
            return endings.begin(state, do.End("stopped", state.stop_reason))
    if state.mode is Mode.SECURING and now - state.since > deadlines.BREAK_OFF_S:
        return _replace_after_securing(state)
    if state.mode in (Mode.DECIDING, Mode.INVESTIGATING) and now - state.since > deadlines.DECISION_S:
        reason = f"The coordinator has not managed to plan its next step within {deadlines.DECISION_S:g} s."
        return endings.begin(state, do.End("failed", f"{reason} Name a schedule, or use fewer micro-batches."))
    return state, []


def _waits_for_stop(state: State, seen: on.Unchanged, now: float) -> bool:
    """Whether the ranks are still given time to stop by themselves.

    A job whose state is kept gets little. Breaking off costs it only the step under way, and whoever stops it may kill
    it soon.
    """
    is_early = now - state.stop_asked_at <= deadlines.STOP_S
    if seen.slow or state.mode is Mode.PLACING:
        return False
    if state.keeps_state:
        return state.order.kind == pb.Order.TRAIN and (is_early or (seen.moving and seen.saving))
    is_restarting = state.mode is Mode.STARTING and state.recoveries.total > 0
    return is_early or (seen.moving and not is_restarting)


def _take_over(state: State, *, placed: bool) -> Transition:
    """Repeat the order to train, so that ranks which are training notice nothing. Anything else begins again."""
    if state.attempt == 0:
        return state, []
    state = after_unrecorded_attempts(state)
    if state.order.kind == pb.Order.TRAIN:
        return replace(state, mode=Mode.STARTING), [give(state)]
    return begin_attempt(state, mode=Mode.QUIESCING if placed else Mode.PLACING)
