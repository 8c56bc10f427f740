"""What a job's alerts say as time passes, and once the job has ended."""

import asyncio
from types import SimpleNamespace

import pytest

from stageward_coordinator.records import Incident, JobRecord
from stageward_coordinator.watchdog.alerts.registry import Alerts
from stageward_coordinator.watchdog.jobs.job_alerts import JobAlerts
from stageward_proto import control_pb2 as pb


@pytest.fixture
def alerts():
    return Alerts(SimpleNamespace(take=lambda *_: {}, put=lambda *_: None))


@pytest.fixture
def record():
    return JobRecord(id="j", name="j", steps=9, ranks=1, output="out")


@pytest.mark.parametrize("kind", [pb.StorageProblem.CHECKPOINT, pb.StorageProblem.OUTPUT])
def test_a_failed_write_of_a_job_that_has_stopped_promises_nothing_and_can_be_ended(alerts, record, kind):
    report = pb.Report(storage_problems=[pb.StorageProblem(kind=kind, text="The disk is full.")])
    job_alerts = JobAlerts(record, alerts)
    job_alerts.storage_problems(SimpleNamespace(unusual=[SimpleNamespace(report=report, rank=0, node="a")]))
    record.state = "stopped"
    job_alerts.end()
    job_alerts.settle_warnings()  # As the next coordinator does.
    (alert,) = alerts.firing("j")
    assert alert.summary == "The disk is full. The job has ended since, so it is not tried again."
    alerts.acknowledge(alert)
    assert alerts.firing("j") == []


def test_the_time_in_an_alert_about_slow_work_grows(alerts, record):
    for seconds in (3, 40):
        work = Incident(kind="stuck_compute", rank=0, finding=f"Slow for {seconds} s.", stack="A stack.")
        asyncio.run(JobAlerts(record, alerts).slow_work(1, [work], read_stack=None))
    assert [alert.summary for alert in alerts.firing("j")] == ["Slow for 40 s."]
