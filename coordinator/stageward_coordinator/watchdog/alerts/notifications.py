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

_FIRST_RETRY_S = 0.5
_LONGEST_RETRY_S = 60.0
_LONGEST_CALL_S = 30.0
_NO_ANSWER = 0
"""Stands for the status of a call that has failed."""
_GIVE_UP_AFTER = timedelta(hours=1)


def link_to(alert: Alert, dashboard: str) -> str:
    job_page = f"{dashboard}/jobs/{alert.job}"
    return job_page if alert.incident is None else f"{job_page}/incidents/{alert.incident}"


def alertmanager_message(alert: Alert, state: str, dashboard: str) -> dict[str, Any]:
    """Return what Alertmanager itself would send to a webhook, in version 4."""
    labels = {
        "alertname": f"Stageward{alert.kind.title().replace('_', '')}",
        "severity": alert.severity,
        "kind": alert.kind,
        "job_id": alert.job,
        "job_name": alert.job_name,
    }
    if alert.rank is not None:
        labels["rank"] = str(alert.rank)
    if alert.node is not None:
        labels["node"] = alert.node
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
    """Return a message for Slack. Users' text goes in as plain text, so it can mention no channel and make no link."""
    if state == "resolved":
        heading = "Resolved"
    elif alert.severity == "critical":
        heading = "Needs you"
    else:
        heading = "Firing"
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
    changed = alerts.listen()
    delay_s = _FIRST_RETRY_S
    while True:
        changed.clear()
        owed = next(_owed(alerts, destination.name), None)
        if owed is None:
            await changed.wait()
            continue
        alert, state = owed
        status = await _post(destination, alert, state, dashboard)
        if status in (_NO_ANSWER, 408, 429) or status >= 500:
            await asyncio.sleep(delay_s)
            delay_s = min(2 * delay_s, _LONGEST_RETRY_S)
            continue
        delay_s = _FIRST_RETRY_S
        alert.delivered.append(f"{destination.name}:{state}")
        if state == "resolved" and alert.state == "firing":  # It was reopened during the call.
            alert.delivered = [told for told in alert.delivered if not told.startswith(f"{destination.name}:")]
        alerts.save(alert)


async def _post(destination: Destination, alert: Alert, state: str, dashboard: str) -> int:
    """Send one message, and return the answer's status. The URL is a secret, so no error's text is logged."""
    try:
        # A client reads the proxy's settings and the certificates when it is made, which may fail or take long.
        async with await asyncio.to_thread(httpx.AsyncClient, timeout=10) as http, asyncio.timeout(_LONGEST_CALL_S):
            answer = await http.post(destination.url, json=destination.message(alert, state, dashboard))
    except Exception as error:  # No fault of a notifier may end the coordinator.
        log.warning("The %s did not take alert %s (%s).", destination.name, alert.id, type(error).__name__)
        return _NO_ANSWER
    if answer.status_code >= 300:
        log.warning("The %s did not take alert %s (%s).", destination.name, alert.id, answer.status_code)
    return answer.status_code


def _owed(alerts: Alerts, name: str) -> Iterator[tuple[Alert, str]]:
    """Yield the changes of state that this destination has not been told, and that are not too old to tell."""
    for alert in alerts.all.values():
        for state, since in (("firing", alert.reopened_at or alert.fired_at), ("resolved", alert.resolved_at)):
            if since and now() - since < _GIVE_UP_AFTER and f"{name}:{state}" not in alert.delivered:
                yield alert, state
