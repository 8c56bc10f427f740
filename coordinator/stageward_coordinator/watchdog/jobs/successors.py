"""Keeps an ended job's record true while a later job goes on in its output folder."""

from collections.abc import Iterable

from stageward_coordinator.watchdog.alerts.registry import Alerts
from stageward_coordinator.watchdog.jobs.job_alerts import JobAlerts
from stageward_coordinator.watchdog.jobs.left_checkpoints import forget_checkpoints
from stageward_coordinator.watchdog.jobs.stored import StoredJob


def follow_successors(active: Iterable[StoredJob], all_jobs: Iterable[StoredJob], alerts: Alerts) -> None:
    """`active` are the jobs whose ranks have just been at work. Those that have trained have looked at their folder."""
    successors = {
        job.record.output: job.record
        for job in active
        if job.record.checkpoints is not None and job.supervision.began_after is not None
    }
    for job in all_jobs:
        successor = successors.get(job.record.output)
        if successor is None or not job.record.ended or job.record.submitted_at >= successor.submitted_at:
            continue
        if job.record.stopped_unasked:
            JobAlerts(job.record, alerts).resolve("job_stopped")
        deleted = set(job.record.checkpoints or ()) - set(successor.checkpoints or ())
        if deleted:
            forget_checkpoints(job.record, deleted, f"job {successor.id} has gone on in {successor.output}")
            job.save()
