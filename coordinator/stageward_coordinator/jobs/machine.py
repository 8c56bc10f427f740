"""The life of a job as a state machine: `transition` takes a state and an event, and returns a state and commands.

It does no I/O and reads no clock. It is told the time with each event, and `Unchanged` keeps coming while nothing else
happens. The diagnosis holds the ranks to the table in `deadlines`, and this holds the coordinator's own waits to it.

    mode            event                       next mode
    PLACING         Placed                      QUIESCING
                    FitsSmaller                 PLACING
    QUIESCING       OrderDone                   DECIDING, once any back-off is over
    DECIDING        OrderChosen                 PREPARING, or STARTING if the order is to train
                    StateLost                   QUIESCING
                    Finished                    ENDED, or PLACING if it has stopped in order to grow
    PREPARING       OrderDone                   DECIDING
    STARTING        Resumed                     TRAINING
    TRAINING        OrderDone                   DECIDING
    any of WATCHED  Diagnosed                   INVESTIGATING, or ENDED for a refusal
    INVESTIGATING   Investigated                QUIESCING, PLACING if a node is left, or ENDED

An event that does not fit the mode is ignored. `recoveries` says which faults count against the job, and what is done.
"""

from dataclasses import dataclass, field, replace
from enum import Enum, auto

from stageward_coordinator import deadlines
from stageward_coordinator.jobs import commands as do
from stageward_coordinator.jobs import events as on
from stageward_coordinator.jobs.recoveries import Decision, Recoveries
from stageward_proto import control_pb2 as pb

_UNRECORDED_ATTEMPTS = 100


class Mode(Enum):
    """What the job is waiting for."""

    PLACING = auto()
    """For free slots. This alone may last for ever, but it raises an alert if the job has run before."""
    QUIESCING = auto()
    """For every rank to abort what it does, and to say what state it holds. Each attempt begins with this."""
    DECIDING = auto()
    """For the job's kind to say what follows."""
    PREPARING = auto()
    """For the ranks to carry out an order that has to come before training."""
    STARTING = auto()
    """For the ranks to connect, restore their state and finish a step."""
    TRAINING = auto()
    """For the ranks to reach the last step, or to stop."""
    INVESTIGATING = auto()
    """For the culprit's stack, and for the kind's remedy."""
    ENDED = auto()


WATCHED = frozenset({Mode.QUIESCING, Mode.PREPARING, Mode.STARTING, Mode.TRAINING})
"""The modes in which ranks are carrying out an order, and can be diagnosed."""


@dataclass(frozen=True)
class State:
    """All that the next decision about a job depends on."""

    recoveries: Recoveries
    mode: Mode = Mode.PLACING
    since: float = 0
    """When the mode began."""
    attempt: int = 0
    """The highest number that may have been given to an attempt. It is 0 until the job is first placed."""
    order: pb.Order = field(default_factory=pb.Order)
    """The last one given."""
    stop_reason: str = ""
    """Empty unless a stop has been asked for."""
    stop_asked_at: float = 0
    growing: bool = False
    """Whether the ranks have been told to save and stop, so that more can take their place."""
    highest_step: int = 0
    """The furthest that the job had got before the recovery under way."""


Transition = tuple[State, list[do.Command]]


def transition(state: State, event: on.Event, now: float) -> Transition:
    after, commands = _transition(state, event, now)
    return (replace(after, since=now) if after.mode is not state.mode else after), commands


def _transition(state: State, event: on.Event, now: float) -> Transition:
    match state.mode, event:
        case Mode.ENDED, _:
            return state, []
        case _, on.Failed(reason, refused):
            return _end(state, do.End("failed", reason, refused))
        case _, on.Abandoned():
            return _end(state, do.End("stopped", "It was deleted."))
        case _, on.TakenOver(placed):
            return _take_over(replace(state, since=now, stop_asked_at=now), placed=placed)
        case _, on.AttemptSeen(attempt, placed) if attempt > state.order.attempt:
            state = replace(state, attempt=max(state.attempt, attempt))
            return _begin_attempt(state, mode=Mode.QUIESCING if placed else Mode.PLACING)
        case _, on.StopRequested(reason) if not state.stop_reason:
            state = replace(state, stop_reason=reason, stop_asked_at=now)
            return state, [_give(state)] if state.attempt else []
        case _, on.Unchanged():
            return _check_deadlines(state, event, now)

        case Mode.PLACING, on.Placed():
            if state.attempt == 0:
                return _begin_attempt(state, do.RecordStatus("running"))
            return _begin_attempt(state, do.RecordStatus("recovering", "Starting on the nodes that have room."))
        case Mode.PLACING, on.FitsSmaller(launch) if state.attempt:
            return _begin_attempt(replace(state, growing=False), do.Resize(launch), mode=Mode.PLACING)
        case Mode.QUIESCING, on.GpusLost(ranks) if state.recoveries.may_lose_gpus(ranks):
            state = replace(state, recoveries=state.recoveries.with_lost_gpus(ranks))
            return state, [do.ReplaceRanks(ranks), do.RecordLostGpus(ranks), _give(state)]
        case Mode.STARTING, on.Resumed(step, recorded_step):
            steps_lost = max(0, state.highest_step - step, recorded_step - step)
            state = replace(state, mode=Mode.TRAINING, highest_step=0, recoveries=state.recoveries.completed(step))
            return state, [do.RecordResumption(step, steps_lost)]
        case Mode.TRAINING, on.FitsLarger() if not (state.growing or state.stop_reason):
            state = replace(state, growing=True)
            return state, [_give(state)]

        case Mode.QUIESCING, on.OrderDone() | on.Diagnosed() if now < state.recoveries.resume_at:
            return _check_deadlines(state, on.Unchanged(state.highest_step), now)
        case mode, on.OrderDone(committed_step) if mode in WATCHED:
            state = replace(state, mode=Mode.DECIDING, highest_step=max(state.highest_step, committed_step))
            return state, [do.AskNextStep(state.order)]
        case mode, on.Diagnosed(diagnosis) if mode in WATCHED:
            if diagnosis.failure and diagnosis.failure.refusal:
                return _end(state, do.End("failed", diagnosis.failure.summary, refused=True))
            return replace(state, mode=Mode.INVESTIGATING), [do.Investigate(diagnosis)]

        case Mode.DECIDING, on.OrderChosen(chosen):
            order = pb.Order(attempt=state.order.attempt)
            order.MergeFrom(chosen)
            mode = Mode.STARTING if order.kind == pb.Order.TRAIN else Mode.PREPARING
            state = replace(state, order=order, mode=mode, recoveries=state.recoveries.started())
            return state, [_give(state)]
        case Mode.DECIDING, on.StateLost(ranks):
            return _begin_attempt(state, do.ReplaceRanks(ranks))
        case Mode.DECIDING, on.Finished(complete=True):
            return _end(state, do.End("succeeded"))
        case Mode.DECIDING, on.Finished() if state.growing and not state.stop_reason:
            return _begin_attempt(replace(state, growing=False), do.Resize(None), mode=Mode.PLACING)
        case Mode.DECIDING, on.Finished(saved=saved):
            cause = state.stop_reason or "A rank or its agent was told to stop."
            return _end(state, do.End("stopped", f"{cause} {saved}"))

        case Mode.INVESTIGATING, on.Investigated():
            recoveries, decision = state.recoveries.decide(event, now)
            return _recover(replace(state, recoveries=recoveries), event, decision)
    return state, []


def _recover(state: State, found: on.Investigated, decision: Decision) -> Transition:
    remedy, bad_node = decision.remedy, decision.bad_node
    decided = {"action": remedy.action, "outcome": remedy.outcome, "stream_changes": list(remedy.stream_changes)}
    incident = found.diagnosis.incident.model_copy(update=decided)
    commands: list[do.Command] = [do.QuarantineNode(bad_node)] if bad_node else []
    if decision.strikes and incident.node:
        commands.append(do.LeaveStrikes(incident.node, decision.strikes))
    if remedy.action == "fail":
        evidence = incident.stack or "\n".join(incident.log_tail)
        end = do.End("failed", f"{incident.explanation}\n{evidence}".strip())
        return _end(state, *commands, do.RecordIncident(incident), end)

    if remedy.apply:
        commands.append(do.ApplyRemedy(remedy.apply))
    if remedy.is_incident:
        commands += do.RecordIncident(incident, decision.joins), do.RecordStatus("recovering", incident.summary)
        state = replace(state, highest_step=max(state.highest_step, incident.step - 1))
    else:
        commands.append(do.RecordWarning(remedy.outcome))
    if decision.moving:
        return _begin_attempt(state, *commands, do.VacateSlots(decision.moving), mode=Mode.PLACING)
    if remedy.action == "restart":
        commands.append(do.ReplaceRanks(found.diagnosis.culprits))
    return _begin_attempt(state, *commands)


def _check_deadlines(state: State, seen: on.Unchanged, now: float) -> Transition:
    """A stop waits for the ranks to save, unless they have nothing to save or are in no state to do it."""
    if state.stop_reason:
        if state.order.kind != pb.Order.TRAIN and not seen.step:
            return _end(state, do.End("stopped", f"{state.stop_reason} It had not begun to train."))
        is_moving = seen.moving and not (state.mode is Mode.STARTING and state.recoveries.total)
        is_overdue = not is_moving and now - state.stop_asked_at > deadlines.STOP_S
        if seen.slow or is_overdue or state.mode is Mode.PLACING:
            stalled = "It was stalled, so no new checkpoint was saved."
            return _end(state, do.End("stopped", f"{state.stop_reason} {stalled}"))
    if state.mode in (Mode.DECIDING, Mode.INVESTIGATING) and now - state.since > deadlines.DECISION_S:
        reason = f"The coordinator has not managed to plan its next step within {deadlines.DECISION_S:g} s."
        return _end(state, do.End("failed", f"{reason} Name a schedule, or use fewer micro-batches."))
    return state, []


def _take_over(state: State, *, placed: bool) -> Transition:
    """Repeat the order to train, so that ranks which are training notice nothing. Anything else begins again."""
    if state.attempt == 0:
        return state, []
    # The last coordinator may have begun attempts that it could not record, and no number may be used twice.
    state = replace(state, attempt=state.attempt + _UNRECORDED_ATTEMPTS)
    if state.order.kind == pb.Order.TRAIN:
        return replace(state, mode=Mode.STARTING), [_give(state)]
    return _begin_attempt(state, mode=Mode.QUIESCING if placed else Mode.PLACING)


def _begin_attempt(state: State, *first: do.Command, mode: Mode = Mode.QUIESCING) -> Transition:
    attempt = state.attempt + 1
    state = replace(state, mode=mode, attempt=attempt, order=pb.Order(attempt=attempt, kind=pb.Order.QUIESCE))
    return state, [*first, _give(state)]


def _give(state: State) -> do.GiveOrder:
    return do.GiveOrder(state.order, stop=bool(state.stop_reason) or state.growing, restarts=state.recoveries.total)


def _end(state: State, *commands: do.Command) -> Transition:
    return replace(state, mode=Mode.ENDED), list(commands)
