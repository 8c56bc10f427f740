"""Made-up reports of ranks, for tests of decisions that need no process."""

from stageward_coordinator.watchdog.diagnosis.rank_view import Observation, RankView
from stageward_proto import control_pb2 as pb

ORDER = 2, pb.Order.TRAIN


def rank(
    *streams, age_s=0.0, node_silent_s=0.0, silent_s=0.0, size=0, exit_code=None, detached=False, slack_s=0, **report
):
    """Each stream is "name started finished"."""
    positions = [
        pb.Position(**dict(zip(("stream", "started", "finished"), s.split(), strict=False)), age_s=age_s, bytes=size)
        for s in streams
    ]
    for position in positions:
        position.computes = "_" not in position.started
    usual = {
        "attempt": 2,
        "kind": pb.Order.TRAIN,
        "phase": "training",
        "step": 3,
        "round": 3,
        "phase_s": age_s,
        "steady_s": 999,
    }
    usual["result"] = pb.StepResult(seconds=0.05)
    state = pb.ProcessState(
        report=pb.Report(streams=positions, **usual | report), silent_s=silent_s, exit_code=exit_code
    )
    return state, node_silent_s, detached, slack_s


def views(ranks):
    """Each rank is on a node of its own."""
    return [RankView(number, Observation(f"n{number}", *seen), ORDER) for number, seen in enumerate(ranks)]
