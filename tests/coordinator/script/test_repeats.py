"""Which second fault of a script is a bug that ends the job, and which is worth another restart."""

import pytest

from stageward_coordinator.records import Incident
from stageward_coordinator.script.job import script_recovery_policy
from stageward_coordinator.script.repeats import signature_of
from stageward_coordinator.script.resumptions import Resumptions
from stageward_coordinator.watchdog.diagnosis.verdicts import Diagnosis
from stageward_coordinator.watchdog.jobs.events import Investigated
from stageward_coordinator.watchdog.jobs.recoveries import Recoveries
from stageward_proto import control_pb2 as pb
from tests.support.script_reports import collective, done, rank, view


def fault(error="ValueError: bad", kind="workload_error", step=50, resumed=40, line=7, job_step=0, ops=1):
    job = view(rank(collective()), rank(done(ops)))
    for each in job.ranks:
        each.report.step = step
        each.report.resumed_step = resumed
        each.report.script.place.line = line
    failure = None
    if kind == "workload_error":
        traceback = f'Traceback:\n  File "a.py"\n    dist.init_process_group("gloo")\n{error}'
        failure = pb.Failure(summary=error.splitlines()[-1], origin=f"a.py:{line}", traceback=traceback)
    incident = Incident(kind=kind, rank=1, node="b", step=step, finding="It broke.")
    signature = signature_of(job, Diagnosis(incident, failure=failure), job_step, Resumptions())
    return Investigated(Diagnosis(incident, failure=failure, signature=signature), None, on_node=(1,))


def second_decision(first, second):
    recoveries, _ = Recoveries(script_recovery_policy(9)).decide(first, 0)
    return recoveries.with_new_order().decide(second, 1)[1]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (fault(resumed=0), fault()),
        (fault(step=0, resumed=0), fault(step=0, resumed=0)),
        *((fault(kind=kind), fault(kind=kind)) for kind in ("deadlock", "collective_mismatch", "rank_left")),
    ],
)
def test_the_same_fault_at_the_same_step_is_a_bug_and_no_strike(first, second):
    decision = second_decision(first, second)
    assert (decision.remedy.action, decision.strikes, decision.bad_node) == ("fail", 0, None)
    assert "bug in the script" in decision.remedy.outcome


@pytest.mark.parametrize(
    "facts",
    [
        {"resumed": 0},
        {"kind": "deadlock", "step": 0, "resumed": 0},
        *({"kind": kind} for kind in ("rank_died", "stuck_compute", "stuck_transfer", "rank_frozen")),
        {"error": "FileNotFoundError: shard 7"},
        {"error": "OSError: [Errno 5] Input/output error\n\nRuntimeError: no batch"},
        {"error": "torch.distributed.DistNetworkError: failed"},
        {"error": "RuntimeError: CUDA error: uncorrectable ECC error encountered"},
        {"error": "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed."},
    ],
)
def test_what_may_come_from_outside_or_has_no_sure_step_is_restarted_again(facts):
    assert second_decision(fault(**facts), fault(**facts)).remedy.action == "restart"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (fault(), fault(step=51)),
        (fault(), fault(line=8)),
        (fault(kind="deadlock"), fault(kind="deadlock", line=8)),
        (fault(step=0, resumed=0), fault(step=0, resumed=0, job_step=900)),
        (fault(step=0, resumed=0), fault(step=0, resumed=0, ops=900)),
    ],
)
def test_a_fault_at_another_step_or_line_is_restarted_again(first, second):
    assert second_decision(first, second).remedy.action == "restart"
