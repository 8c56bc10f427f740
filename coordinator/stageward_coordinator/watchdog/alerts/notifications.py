"""Sends alerts to the operator's webhooks. Each has a task of its own, so that none can hold up a recovery."""

import asyncio
import html
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import httpx

from stageward_coordinator.records import Alert, now
from stageward_coordinator.watchdog.alerts.registry import Alerts

log = logging.getLogger(__name__)

_FIRST_RETRY_S, _LONGEST_RETRY_S, _LONGEST_CALL_S = 0.5, 60.0, 30.0
_GIVE_UP_AFTER = timedelta(hours=1)


def link_to(alert: Alert, dashboard: str) -> str:
    return f"{dashboard}/jobs/{alert.job}" + ("" if alert.incident is None else f"/incidents/{alert.incident}")


def alertmanager_message(alert: Alert, state: str, dashboard: str) -> dict[str, Any]:
    """What Alertmanager itself sends to a webhook, in version 4."""
    facts = {"alertname": f"Stageward{alert.kind.title().replace('_', '')}", "severity": alert.severity}
    facts |= {"kind": alert.kind, "job_id": alert.job, "job_name": alert.job_name}
    labels = facts | {key: str(value) for key in ("rank", "node") if (value := getattr(alert, key)) is not None}
    annotations = {"summary": alert.summary, "dashboard": link_to(alert, dashboard)}
    times = alert.model_dump(mode="json", include={"fired_at", "resolved_at"})
    entry = {
        "status": state,
        "labels": labels,
        "annotations": annotations,
        "startsAt": times["fired_at"],
        "endsAt": times["resolved_at"] if state == "resolved" else "0001-01-01T00:00:00Z",
        "generatorURL": link_to(alert, dashboard),
        "fingerprint": alert.id,
    }
    return {
        "version": "4",
        "groupKey": alert.id,
        "truncatedAlerts": 0,
        "status": state,
        "receiver": "stageward",
        "groupLabels": {"alertname": labels["alertname"]},
        "commonLabels": labels,
        "commonAnnotations": annotations,
        "externalURL": dashboard,
        "alerts": [entry],
    }


def slack_message(alert: Alert, state: str, dashboard: str) -> dict[str, Any]:
    """Users' text goes in as plain text, where it can neither mention a channel nor make a link."""
    heading = "Resolved" if state == "resolved" else "Needs you" if alert.severity == "critical" else "Firing"
    text = f"{heading}: {alert.job_name}. {alert.summary}"[:2900]
    link = f"<{link_to(alert, dashboard)}|Open in Stageward>"
    return {
        "text": f"{html.escape(text, quote=False)} {link}",
        "blocks": [
            {
                "type": "section",
                "text": {"type": "plain_text", "text": html.escape(text, quote=False)[:3000], "emoji": False},
            },
            {"type": "section", "text": {"type": "mrkdwn", "text": link}},
        ],
    }


@dataclass(frozen=True)
class Destination:
    """A webhook that gets every alert, with the function that puts an alert into its format."""

    name: str
    url: str
    message: Callable[[Alert, str, str], dict[str, Any]]


async def notify(alerts: Alerts, destinations: Sequence[Destination], dashboard: str) -> None:
    """Deliver each firing and each resolution to every destination, until this is cancelled."""
    async with asyncio.TaskGroup() as tasks:
        for destination in destinations:
            tasks.create_task(_serve(alerts, destination, dashboard))
        await asyncio.Event().wait()


async def _serve(alerts: Alerts, destination: Destination, dashboard: str) -> None:
    changed, delay_s = alerts.listen(), _FIRST_RETRY_S
    while True:
        changed.clear()
        if (owed := next(_owed(alerts, destination.name), None)) is None:
            await changed.wait()
            continue
        alert, state = owed
        try:
            # A client reads the proxy's settings and the certificates when it is made, which may fail or take long.
            async with await asyncio.to_thread(httpx.AsyncClient, timeout=10) as http, asyncio.timeout(_LONGEST_CALL_S):
                answer = await http.post(destination.url, json=destination.message(alert, state, dashboard))
            status, trouble = answer.status_code, str(answer.status_code)
        except Exception as error:  # No fault of a notifier may end the coordinator.
            status, trouble = 0, type(error).__name__
        if status >= 300 or not status:  # The URL is a secret, so neither it nor the error's text is logged.
            log.warning("The %s did not take alert %s (%s).", destination.name, alert.id, trouble)
        if status in (0, 408, 429) or status >= 500:
            await asyncio.sleep(delay_s)
            delay_s = min(2 * delay_s, _LONGEST_RETRY_S)
        else:
            delay_s = _FIRST_RETRY_S
            alert.delivered.append(f"{destination.name}:{state}")
            if (state, alert.state) == ("resolved", "firing"):  # It was reopened during the call.
                alert.delivered = [told for told in alert.delivered if not told.startswith(f"{destination.name}:")]
            alerts.save(alert)


def _owed(alerts: Alerts, name: str) -> Iterator[tuple[Alert, str]]:
    """The changes of state that this destination has not been told, and that are not too old to tell."""
    for alert in alerts.all.values():
        for state, since in (("firing", alert.reopened_at or alert.fired_at), ("resolved", alert.resolved_at)):
            if since and now() - since < _GIVE_UP_AFTER and f"{name}:{state}" not in alert.delivered:
                yield alert, state
