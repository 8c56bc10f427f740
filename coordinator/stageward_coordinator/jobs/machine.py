"""The life of a job as a state machine: `transition` takes a state and an event, and returns a state and commands.

It does no I/O and reads no clock. Time reaches it only as the verdicts of the diagnosis, which holds the ranks to the
table in `deadlines`.

    mode            event                       next mode
    PLACING         Placed                      QUIESCING
    QUIESCING       OrderDone                   DECIDING
    DECIDING        OrderChosen                 PREPARING, or STARTING if the order is to train
                    StateLost                   QUIESCING
                    Finished                    ENDED
    PREPARING       OrderDone                   DECIDING
    STARTING        Resumed                     TRAINING
    TRAINING        OrderDone                   DECIDING
    any of WATCHED  Diagnosed                   INVESTIGATING, or ENDED for a refusal
    INVESTIGATING   Investigated                QUIESCING, PLACING if a node is lost, or ENDED

An event that does not fit the mode is ignored.
"""

from dataclasses import dataclass, field, replace
from enum import Enum, auto

from stageward_coordinator.diagnosis.verdicts import Diagnosis
from stageward_coordinator.jobs import commands as do
from stageward_coordinator.jobs import events as on
from stageward_proto import control_pb2 as pb

_MOST_UNRECORDED_ATTEMPTS = 100


class Mode(Enum):
    """What the job is waiting for."""

    PLACING = auto()
    """For free slots."""
    QUIESCING = auto()
    """For every rank to abort what it does, and to say what state it holds. Each attempt begins with this."""
    DECIDING = auto()
    """For the job's kind to say what follows."""
    PREPARING = auto()
    """For the ranks to carry out an order that has to come before training."""
    STARTING = auto()
    """For the ranks to connect and restore their state."""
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

    max_recoveries: int
    mode: Mode = Mode.PLACING
    attempt: int = 0
    """The highest number that may have been given to an attempt. It is 0 until the job is first placed."""
    order: pb.Order = field(default_factory=pb.Order)
    """The last one given."""
    recoveries: int = 0
    errors: tuple[str, ...] = ()
    """The step and the origin of each exception that the job has recovered from."""
    stop_reason: str = ""
    """Empty unless a stop has been asked for."""
    highest_step: int = 0
    """The furthest that the job had got before the recovery under way."""


Transition = tuple[State, list[do.Command]]


def transition(state: State, event: on.Event) -> Transition:
    match state.mode, event:
        case Mode.ENDED, _:
            return state, []
        case _, on.Failed(reason, refused):
            return _end(state, do.End("failed", reason, refused))
        case _, on.TakenOver(placed):
            return _take_over(state, placed=placed)
        case _, on.StopRequested(reason) if not state.stop_reason:
            state = replace(state, stop_reason=reason)
            return state, [_give(state)] if state.attempt else []

        case Mode.PLACING, on.Placed():
            if state.attempt == 0:
                return _begin_attempt(state, do.RecordStatus("running"))
            return _begin_attempt(state, do.RecordStatus("recovering", "Starting on a spare node."))
        case Mode.QUIESCING, on.GpusLost(ranks):
            return state, [do.ReplaceRanks(ranks), do.RecordLostGpus(ranks), _give(state)]
        case Mode.STARTING, on.Resumed(step, recorded_step):
            steps_lost = max(0, state.highest_step - step, recorded_step - step)
            return replace(state, mode=Mode.TRAINING, highest_step=0), [do.RecordResumption(step, steps_lost)]

        case mode, on.Unchanged() if state.stop_reason and (mode in WATCHED or mode is Mode.PLACING):
            return _stop_unless_saving(state, event)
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
            state = replace(state, order=order, mode=Mode.STARTING if order.kind == pb.Order.TRAIN else Mode.PREPARING)
            return state, [_give(state)]
        case Mode.DECIDING, on.StateLost(ranks):
            return _begin_attempt(state, do.ReplaceRanks(ranks))
        case Mode.DECIDING, on.Finished(complete=True):
            return _end(state, do.End("succeeded"))
        case Mode.DECIDING, on.Finished(saved=saved):
            cause = state.stop_reason or "A rank or its agent was told to stop."
            return _end(state, do.End("stopped", f"{cause} {saved}"))

        case Mode.INVESTIGATING, on.Investigated(diagnosis, offer):
            return _recover(state, diagnosis, _choose_remedy(state, diagnosis, offer))
    return state, []


def _choose_remedy(state: State, diagnosis: Diagnosis, offer: on.Remedy | None) -> on.Remedy:
    """Take the kind's offer, which is cheaper than a restart, unless the job has to fail."""
    if offer and (offer.action == "fail" or not offer.is_incident):
        return offer
    if set(_error_of(diagnosis)) & set(state.errors):
        return on.Remedy("fail", "It raised the same exception there before, so the job has failed. Mend the workload.")
    if state.recoveries >= state.max_recoveries:
        return on.Remedy("fail", f"The job has failed, having used all {state.max_recoveries} of its max_recoveries.")
    if diagnosis.incident.kind == "node_lost":
        return on.Remedy("restart", "Its ranks move to the next node that has room.")
    return offer or on.Remedy("restart", f"Replaced rank {diagnosis.incident.rank}.")


def _recover(state: State, diagnosis: Diagnosis, remedy: on.Remedy) -> Transition:
    decided = {"action": remedy.action, "outcome": remedy.outcome, "stream_changes": list(remedy.stream_changes)}
    incident = diagnosis.incident.model_copy(update=decided)
    if remedy.action == "fail":
        evidence = incident.stack or "\n".join(incident.log_tail)
        return _end(state, do.RecordIncident(incident), do.End("failed", f"{incident.explanation}\n{evidence}".strip()))

    commands: list[do.Command] = [do.ApplyRemedy(remedy.apply)] if remedy.apply else []
    if remedy.is_incident:
        commands += do.RecordIncident(incident), do.RecordStatus("recovering", incident.summary)
        state = replace(
            state,
            recoveries=state.recoveries + 1,
            errors=state.errors + _error_of(diagnosis),
            highest_step=max(state.highest_step, incident.step - 1),
        )
    else:
        commands.append(do.RecordWarning(remedy.outcome))
    if incident.kind == "node_lost" and incident.node is not None:
        return _begin_attempt(state, *commands, do.LeaveNode(incident.node), mode=Mode.PLACING)
    if remedy.action == "restart" and incident.rank is not None:
        commands.append(do.ReplaceRanks((incident.rank,)))
    return _begin_attempt(state, *commands)


def _error_of(diagnosis: Diagnosis) -> tuple[str, ...]:
    """What identifies the diagnosed exception, if there is one."""
    return (f"{diagnosis.incident.step} {diagnosis.failure.origin}",) if diagnosis.failure else ()


def _stop_unless_saving(state: State, seen: on.Unchanged) -> Transition:
    """A stop waits for the ranks to save, unless they have nothing to save or are in no state to do it."""
    if state.order.kind != pb.Order.TRAIN and not seen.step:
        return _end(state, do.End("stopped", f"{state.stop_reason} It had not begun to train."))
    if seen.slow or state.mode is Mode.PLACING:
        return _end(state, do.End("stopped", f"{state.stop_reason} It was stalled, so no new checkpoint was saved."))
    return state, []


def _take_over(state: State, *, placed: bool) -> Transition:
    """Repeat the order to train, so that ranks which are training notice nothing. Anything else begins again."""
    if state.attempt == 0:
        return state, []
    # The last coordinator may have begun attempts that it could not record, and no number may be used twice.
    unrecorded = min(_MOST_UNRECORDED_ATTEMPTS, 3 * (state.max_recoveries - state.recoveries + 1))
    state = replace(state, attempt=state.attempt + unrecorded)
    if state.order.kind == pb.Order.TRAIN:
        return replace(state, mode=Mode.STARTING), [_give(state)]
    return _begin_attempt(state, mode=Mode.QUIESCING if placed else Mode.PLACING)


def _begin_attempt(state: State, *first: do.Command, mode: Mode = Mode.QUIESCING) -> Transition:
    attempt = state.attempt + 1
    state = replace(state, mode=mode, attempt=attempt, order=pb.Order(attempt=attempt, kind=pb.Order.QUIESCE))
    return state, [*first, _give(state)]


def _give(state: State) -> do.GiveOrder:
    return do.GiveOrder(state.order, stop=bool(state.stop_reason), restarts=state.recoveries)


def _end(state: State, *commands: do.Command) -> Transition:
    return replace(state, mode=Mode.ENDED), list(commands)
