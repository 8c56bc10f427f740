"""A real coordinator starts on the store of every release."""

import httpx
import pytest
from safetensors.torch import load_file

from stageward.errors import BadInput
from stageward_cli.client import Client
from tests.compatibility.growth import lost_values
from tests.compatibility.releases import every_release
from tests.support.harness import Jobs, assert_close
from tests.support.processes import TOKEN

NOT_STORED = {"heartbeat_age_s", "stageward", "predicted"}
"""A coordinator works these out afresh: the age of a heartbeat, its own version, and the simulated timeline."""


@pytest.fixture(params=["sqlite", "redis"])
def start_on_store(request, daemons):
    def start(release, moved_to=None):
        if request.param == "sqlite":
            release.restore_sqlite(daemons, moved_to)
            daemons.coordinator()
        else:
            url = request.getfixturevalue("redis_server").url
            release.restore_redis(url, moved_to)
            daemons.coordinator("--redis", url)

    return start


@pytest.fixture
def http(daemons):
    headers = {"Authorization": f"Bearer {TOKEN}"}
    with httpx.Client(base_url=f"http://{daemons.http}/api/v1/", headers=headers, trust_env=False) as client:
        yield client


def stored_part(answer):
    """A coordinator that starts also judges anew why a queued job waits, and whether work is still slow."""
    if isinstance(answer, list):
        return list(map(stored_part, answer))
    if not isinstance(answer, dict):
        return answer
    afresh = NOT_STORED | ({"reason"} if answer.get("state") == "queued" else set())
    afresh |= {"state", "resolved_at"} if answer.get("kind") == "slow_compute" else set()
    afresh |= {"state"} if answer.get("draining") else set()  # Without its agent, it is now drained and not silent.
    return {key: stored_part(value) for key, value in answer.items() if key not in afresh}


@every_release
def test_every_stored_job_node_alert_and_log_is_answered_as_it_was(release, start_on_store, http):
    start_on_store(release)
    recorded = release.read("answers.json")
    for route, answer in recorded.items():
        if route.endswith("/report") and "script" in answer["job"]:
            del answer["job"]["script"]["command"][1:]  # A report no longer has the arguments, which may be secret.
    today = {route: http.get(route).raise_for_status().json() for route in recorded}
    assert lost_values(stored_part(recorded), today) == []


@every_release
@pytest.mark.parametrize("start_on_store", ["sqlite", pytest.param("redis", marks=pytest.mark.full)], indirect=True)
def test_jobs_that_were_queued_or_in_mid_training_go_on_once_there_is_an_agent(
    release, start_on_store, daemons, tmp_path
):
    folder = release.copy_into(tmp_path)
    start_on_store(release, moved_to=folder)
    daemons.agents(a=2)
    before = {record["name"]: record for record in release.read("answers.json")["jobs"]}
    results = {
        name: Jobs(daemons.client, folder).finish(before[name]["id"], timeout_s=90)
        for name in ("interrupted", "uploaded", "queued")
    }
    for result in results.values():
        assert_close(result.weights, load_file(folder / "weights/pipeline-as-pipeline.safetensors"), 1e-9)
        assert [line["step"] for line in result.metrics] == list(range(1, result.record["steps"] + 1))

    if "queued-script" in before:
        script = Jobs(daemons.client, folder).finish(before["queued-script"]["id"], timeout_s=90).record
        assert script["state"] == "succeeded", script["reason"]

    # Its ranks ended with their agent, so it went back to its checkpoint, which was one step old.
    (incident,) = results["interrupted"].incidents
    assert (incident["kind"], incident["node"], incident["steps_lost"]) == ("node_lost", "a", 1)
    earlier = release.read("answers.json")[f"jobs/{before['interrupted']['id']}/metrics"]
    assert lost_values(earlier, daemons.client.metrics(before["interrupted"]["id"])[: len(earlier)]) == []


@every_release
def test_a_submission_that_is_repeated_after_an_upgrade_gives_the_same_job(release, daemons, http):
    release.restore_sqlite(daemons)
    daemons.coordinator()
    submission = release.read("submission.json")
    answer = http.post("jobs", **submission["request"]).json()
    assert submission["id"] in (answer.get("id") or answer["error"]["message"]), answer


def test_a_client_is_still_set_up_by_the_variables_of_the_first_release(daemons, tmp_path, monkeypatch):
    """No flag stands for these, so the recorded command line does not hold them."""
    daemons.coordinator()
    (tmp_path / "token").write_text(TOKEN)
    monkeypatch.setenv("STAGEWARD_ADDRESS", daemons.http)
    ways = {"STAGEWARD_TOKEN": TOKEN, "STAGEWARD_TOKEN_FILE": tmp_path / "token", "STAGEWARD_STATE": tmp_path}
    for variable, value in ways.items():
        with monkeypatch.context() as patch:
            patch.setenv(variable, str(value))
            with Client() as client:
                assert client.jobs() == []
    monkeypatch.setenv("STAGEWARD_TLS_CA", str(tmp_path / "missing.pem"))
    with pytest.raises(BadInput, match="STAGEWARD_TLS_CA"):
        Client(token=TOKEN)
