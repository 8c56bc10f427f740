"""What real webhooks get from a real coordinator, against the formats that Alertmanager and Slack publish."""

from typing import Annotated, Literal

from pydantic import AnyHttpUrl, AwareDatetime, BaseModel, Field

from tests.support.harness import model, wait_until
from tests.support.webhooks import Webhooks

Labels = dict[Annotated[str, Field(pattern=r"^[a-zA-Z_][a-zA-Z0-9_]*$")], Annotated[str, Field(strict=True)]]
Status = Literal["firing", "resolved"]


class Exact(BaseModel, extra="forbid"):
    pass


class AlertmanagerAlert(Exact):
    status: Status
    labels: Labels
    annotations: Labels
    startsAt: AwareDatetime
    endsAt: AwareDatetime
    generatorURL: AnyHttpUrl
    fingerprint: str


class AlertmanagerMessage(Exact):
    """https://prometheus.io/docs/alerting/latest/configuration/#webhook_config"""

    version: Literal["4"]
    groupKey: str
    truncatedAlerts: int
    status: Status
    receiver: str
    groupLabels: Labels
    commonLabels: Labels
    commonAnnotations: Labels
    externalURL: AnyHttpUrl
    alerts: list[AlertmanagerAlert]


class SlackText(Exact):
    type: Literal["plain_text", "mrkdwn"]
    text: Annotated[str, Field(min_length=1, max_length=3000)]
    emoji: bool = False


class SlackSection(Exact):
    type: Literal["section"]
    text: SlackText


class SlackMessage(Exact):
    """https://docs.slack.dev/reference/block-kit/blocks/section-block"""

    text: Annotated[str, Field(max_length=40_000)]
    blocks: Annotated[list[SlackSection], Field(max_length=50)]


def test_an_alert_that_fires_is_acknowledged_and_fires_again(daemons, remote):
    with Webhooks() as hooks:
        daemons.coordinator("--alert-webhook", f"{hooks.url}/hook", "--slack-webhook", f"{hooks.url}/slack")
        daemons.agents(a=1)
        id = remote.run(model("Mlp", **{"<&>" * 1200: 1}), 1, name="<!channel>").record["id"]
        for count, method in ((2, "POST"), (4, "DELETE")):
            wait_until(lambda count=count: len(hooks.taken) == count)
            remote.client.request(method, f"alerts/{id}-failed/acknowledge")
        wait_until(lambda: len(hooks.taken) == 6)
        hooks.shutdown()

    alerts = [AlertmanagerMessage(**body).alerts[0] for body in hooks.at("/hook")]
    assert [(each.status, each.endsAt > each.startsAt) for each in alerts] == [
        ("firing", False),
        ("resolved", True),
        ("firing", False),
    ]
    assert {(each.labels["alertname"], each.labels["severity"]) for each in alerts} == {
        ("StagewardJobFailed", "critical")
    }
    messages = [SlackMessage(**body) for body in hooks.at("/slack")]
    assert [each.text.partition(":")[0] for each in messages] == ["Needs you", "Resolved", "Needs you"]
    assert "<!channel>" not in str(hooks.at("/slack"))
