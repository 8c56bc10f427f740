"""Keeps the alerts. An alert's id says what it is about, so it fires only once, however often it is raised."""

import asyncio
from collections import Counter
from collections.abc import Container

from stageward_coordinator.records import Alert, now
from stageward_coordinator.store.write_behind import WriteBehind

_KEPT_RESOLVED = 1000


class Alerts:
    """All alerts that the coordinator keeps, firing or resolved. Every change is stored, and wakes the listeners."""

    def __init__(self, writer: WriteBehind) -> None:
        self._writer = writer
        self.all = dict(sorted(writer.take("alert", Alert).items(), key=lambda item: item[1].fired_at))
        """Every alert by its id, oldest first."""
        self.incident_counts: Counter[str] = Counter()
        self._listeners: list[asyncio.Event] = []

    def listen(self) -> asyncio.Event:
        """Return an event that is set whenever an alert changes."""
        changed = asyncio.Event()
        self._listeners.append(changed)
        return changed

    def fire(self, alert: Alert) -> None:
        if alert.id not in self.all:
            self.all[alert.id] = alert
            if alert.incident is not None:
                self.incident_counts[alert.kind] += 1
            self.save(alert)
            resolved = [old for old in self.all.values() if old.state == "resolved"]
            self._remove(resolved[:-_KEPT_RESOLVED])

    def firing(self, job: str) -> list[Alert]:
        return [alert for alert in self.all.values() if alert.job == job and alert.state == "firing"]

    def resolve_quarantines(self, quarantined: Container[str | None]) -> None:
        """Resolve the alerts about quarantines, except for those of the nodes that are still `quarantined`."""
        for alert in self.all.values():
            if alert.kind == "node_quarantined" and alert.node not in quarantined:
                self.resolve(alert)

    def resolve(self, alert: Alert) -> None:
        if alert.state == "firing":
            alert.state = "resolved"
            alert.resolved_at = now()
            self.save(alert)

    def acknowledge(self, alert: Alert) -> None:
        """Mark an alert as seen. That also resolves one whose cause cannot end, such as that of a failed job."""
        alert.acknowledged_at = alert.acknowledged_at or now()
        self.save(alert)
        if _cannot_end(alert):
            self.resolve(alert)

    def unacknowledge(self, alert: Alert) -> None:
        if alert.acknowledged_at and _cannot_end(alert):
            alert.state = "firing"
            alert.resolved_at = None
            alert.reopened_at = now()
            # A destination that has been told of its end has to be told that it fires again.
            was_told_of_its_end = {told.rpartition(":")[0] for told in alert.delivered if told.endswith(":resolved")}
            alert.delivered = [told for told in alert.delivered if told.rpartition(":")[0] not in was_told_of_its_end]
        alert.acknowledged_at = None
        self.save(alert)

    def forget_job(self, job: str) -> None:
        self._remove([alert for alert in self.all.values() if alert.job == job])

    def save(self, alert: Alert) -> None:
        if alert.id in self.all:
            self._writer.put("alert", alert.id, alert)
            for changed in self._listeners:
                changed.set()

    def _remove(self, alerts: list[Alert]) -> None:
        for alert in alerts:
            del self.all[alert.id]
            self._writer.put("alert", alert.id, None)


def _cannot_end(alert: Alert) -> bool:
    return alert.severity == "critical" or alert.outlasts_job or alert.kind == "checkpoint_damaged"
