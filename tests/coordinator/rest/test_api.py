import base64
import re
import subprocess
import sys

import grpc
import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from stageward_coordinator.tokens import Tokens
from stageward_proto import control_pb2 as pb
from tests.support.harness import model
from tests.support.processes import TOKEN


@pytest.fixture
def http(cluster):
    with httpx.Client(base_url=cluster.client.url, headers={"Authorization": f"Bearer {cluster.token}"}) as client:
        yield client


def test_every_route_needs_a_token_that_is_good_enough(cluster, http):
    tokens = Tokens(cluster.token).by_role
    paths = http.get("/openapi.json").json()["paths"]
    assert {path for path in paths if not path.startswith("/api/")} == {"/healthz", "/readyz", "/metrics"}
    routes = [
        (method.upper(), re.sub("{.*?}", "0", path)) for path in paths for method in paths[path] if "/api/" in path
    ]
    assert len(routes) > 15
    for method, path in routes:
        answers = [
            httpx.request(method, f"{cluster.client.url}{path}", headers=token and {"Authorization": f"Bearer {token}"})
            for token in (None, "wrong", tokens["agent"], tokens["viewer"])
        ]
        assert [answer.status_code for answer in answers[:3]] == [401, 401, 403]
        assert answers[3].status_code in ((200, 404) if method == "GET" else (403,))
        assert answers[0].json()["error"].keys() == {"code", "message"}


@pytest.mark.parametrize(
    "method", list(pb.DESCRIPTOR.services_by_name["Control"].methods), ids=lambda method: method.name
)
def test_every_rpc_needs_an_agents_token(cluster, method):
    with grpc.insecure_channel(str(cluster.grpc)) as channel:
        for token in ("", "wrong", Tokens(cluster.token).by_role["viewer"]):
            call = channel.stream_stream(f"/stageward.v1.Control/{method.name}")
            with pytest.raises(grpc.RpcError) as refusal:
                next(call(iter([b""]), metadata=[("authorization", f"Bearer {token}")]))
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_submission_is_idempotent_and_jobs_page_and_can_be_deleted(jobs, http):
    document, key = jobs.document(model("Mlp"), steps=1), {"Idempotency-Key": "once"}
    (node,) = jobs.client.nodes()
    jobs.client.drain(node["name"])
    first, again = (http.post("/api/v1/jobs", json=document, headers=key).json() for _ in range(2))
    assert first["id"] == again["id"]
    assert http.post("/api/v1/jobs", json=document | {"steps": 2}, headers=key).status_code == 409
    assert http.delete(f"/api/v1/jobs/{first['id']}").json()["error"]["code"] == "conflict"
    jobs.client.drain(node["name"], undo=True)
    jobs.ids.append(first["id"])
    second = jobs.run(model("Mlp"), steps=1).record
    page = http.get("/api/v1/jobs?limit=1")
    assert [page.json()[0]["id"], http.get(page.links["next"]["url"]).json()[0]["id"]] == [second["id"], first["id"]]
    result = jobs.finish(first["id"])
    jobs.client.delete(first["id"])
    assert (http.get(f"/api/v1/jobs/{first['id']}").status_code, len(result.weights)) == (404, 16)


def test_jobs_run_side_by_side_and_queue_in_order_and_say_why(jobs, http):
    too_large = jobs.submit(model("Mlp", layers=9), 9)
    running = [jobs.submit(model("Mlp"), ranks, steps=10**6) for ranks in (2, 1)]
    wide, narrow = jobs.submit(model("Mlp"), 6), jobs.submit(model("Mlp"), 1)
    for id in running:
        jobs.until(id, lambda record: record["step"])
    assert [jobs.client.job(id)["reason"] for id in (too_large, wide, narrow)] == [
        "Waiting for nodes: it needs 9 slots, and the cluster has 8.",
        "Waiting for 6 slots; 5 are free.",
        f"Waiting behind job {wide}.",
    ]
    assert [jobs.client.job(id)["waiting_for"] for id in (too_large, wide, narrow, running[0])] == [
        "nodes",
        "slots",
        "earlier_job",
        None,
    ]
    samples = {
        (s.name, *s.labels.values()): s.value
        for f in text_string_to_metric_families(httpx.get(f"{http.base_url}/metrics").text)
        for s in f.samples
    }
    assert (samples["stageward_jobs", "running"], samples["stageward_jobs", "queued"]) == (2, 3)
    assert samples["stageward_job_step_seconds", running[0]] > 0

    (node,) = jobs.client.nodes()
    jobs.client.drain(node["name"])
    jobs.client.stop(running[0])
    jobs.until(wide, lambda record: jobs.client.job(running[0])["state"] == "stopped" and "has 0" in record["reason"])
    jobs.client.drain(node["name"], undo=True)
    assert jobs.finish(narrow).record["state"] == "succeeded"


@pytest.mark.parametrize("name", ["../x.py", "/tmp/x.py", "a/../../x.py", "a//b", "", "a\0b", "train.py/x"])
def test_an_upload_cannot_name_anything_outside_its_folder(jobs, http, name):
    files = dict.fromkeys(("train.py", name), base64.b64encode(b"pass").decode())
    answer = http.post("/api/v1/jobs", json=jobs.document({"python": "train.py:A"}, files=files))
    assert (answer.status_code, answer.json()["error"]["message"][:6]) == (400, "files:")


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b" " * (25 << 20), 413, "limit of 24 MiB"),
        (b"[" * 100_000, 400, "not valid JSON"),
        (b'{"a":' * 40 + b"1" + b"}" * 40, 400, "32 levels"),
        (b'{"name": "\\ud800"}', 400, "not valid Unicode"),
        (b"\xff", 400, "not valid JSON"),
    ],
    ids=["large", "deep", "nested", "surrogate", "binary"],
)
def test_a_body_past_a_limit_is_refused(http, body, status, cause):
    answer = http.post("/api/v1/jobs", content=body)
    assert (answer.status_code, cause in answer.json()["error"]["message"]) == (status, True)


def test_the_api_docs_need_no_other_host(http):
    sources = re.findall(r'(?:src|href)="([^"]+)"', http.get("/docs").text)
    assert sources
    assert all(source.startswith("/") and http.get(source).status_code == 200 for source in sources)


@pytest.mark.full
def test_generated_requests_meet_no_server_error(daemons, tmp_path):
    """On a coordinator with no nodes, so that no generated job runs."""
    daemons.coordinator()
    daemons.client.submit({"steps": 1, "workload": model("Mlp"), "pipeline": {"ranks": 1}})
    options = (
        f"--checks not_a_server_error --max-examples 15 --seed 0 --phases coverage,fuzzing --url http://{daemons.http}"
    )
    command = [f"{sys.prefix}/bin/schemathesis", "run", f"http://{daemons.http}/openapi.json", *options.split()]
    result = subprocess.run(
        [*command, "-H", f"Authorization: Bearer {TOKEN}"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout


def test_a_job_for_gpus_says_that_no_node_has_one(jobs):
    if jobs.client.nodes()[0]["gpus"]:
        pytest.skip("this machine has a GPU")
    record = jobs.client.job(jobs.submit(model("Mlp"), device="cuda"))
    assert (record["state"], record["waiting_for"], "'device: cuda'" in record["reason"]) == ("queued", "gpus", True)
    assert record["reason"].endswith("no node has a GPU.")
