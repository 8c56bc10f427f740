"""Real Chromium against real jobs."""

import json
import os
import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

from stageward_coordinator.tokens import Tokens
from tests.support.harness import model
from tests.support.processes import TOKEN
from tests.support.scripts import CASES, marked, run_script

HOSTILE = "<img src=x onerror=alert(1)>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        page, surprises = context.new_page(), []
        page.on("pageerror", lambda error: surprises.append(error))
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else surprises.append(dialog))
        page.on("request", lambda request: "//127.0.0.1:" in request.url or surprises.append(request.url))
        yield page
    assert surprises == []


def test_an_alert_appears_with_no_reload_names_the_rank_and_resolves(page, cluster, jobs):
    page.goto(f"{cluster.client.url}/#token={cluster.token}")
    expect(page.get_by_role("heading", name="Open alerts")).to_be_visible()
    assert cluster.token not in page.url
    held = {"at": "recovery", "do": "hang", "rank": 1}  # Keeps the alert open until it has been seen.
    id = jobs.submit(
        jobs.scripted({"at": "forward", "do": "raise", "rank": 1, "step": 3}, held), name=HOSTILE, steps=10**6
    )
    alert = page.locator(f"[data-alert='{id}-incident-0']")
    expect(alert).to_contain_text("Workload error in step 3: rank 1")
    expect(alert).to_contain_text(HOSTILE)
    os.kill(jobs.reached(1)["pid"], signal.SIGKILL)
    expect(alert).to_have_count(0)

    page.goto(f"{cluster.client.url}/jobs/{id}/incidents/0")
    expect(page.get_by_role("heading", level=1)).to_have_text("Workload error on rank 1")
    expect(page.get_by_text("Recovered. Nothing for you to do.")).to_be_visible()
    expect(page.locator(".waits .culprit")).to_contain_text("Rank 1")
    expect(page.locator("pre").first).to_contain_text("The drill raised this on purpose.")
    page.get_by_role("button", name="Acknowledge").press("Enter")
    expect(page.get_by_text("Acknowledged")).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download report").click()
    report = json.loads(download.value.path().read_text())
    assert (report["incident"]["rank"], len(report["plan"]["ranks"])) == (1, 2)

    page.get_by_role("link", name=HOSTILE).click()
    expect(page.locator(".timeline")).to_have_count(2)
    expect(page.locator(".uplot:visible")).to_have_count(3)
    expect(page.locator(".rank-map .notice")).to_have_count(2)
    page.set_viewport_size({"width": 360, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 360")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("main .badge")).to_contain_text("Stopped")
    expect(page.locator("main img")).to_have_count(0)


def test_signing_in_takes_the_token_once_and_a_viewer_can_only_look(page, cluster, jobs, tmp_path):
    id = jobs.submit(model("Talkative", folder=str(tmp_path)), steps=10**6)
    page.goto(f"{cluster.client.url}/jobs/{id}")
    field = page.locator("input[type=password]")
    for token in ("wrong", Tokens(cluster.token).by_role["viewer"]):
        field.fill(token)
        field.press("Enter")
        expect(
            page.get_by_text("That token was refused." if token == "wrong" else "Timeline of a step")
        ).to_be_visible()
    page.reload()
    expect(page.locator("pre")).to_contain_text(HOSTILE)
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_text("token does not allow this")).to_be_visible()
    expect(page.locator("main img")).to_have_count(0)
    assert page.context.cookies() == []
    page.get_by_role("button", name="Sign out").click()
    expect(field).to_be_visible()


def test_stale_data_does_not_look_live_and_the_page_outlasts_a_restart(page, daemons):
    coordinator = daemons.coordinator()
    page.goto(f"http://{daemons.http}/#token={TOKEN}")
    expect(page.get_by_text("No jobs yet.")).to_be_visible()
    coordinator.kill()
    expect(page.get_by_role("alert")).to_contain_text("What you see is from")
    expect(page.locator("main.stale")).to_be_visible()
    daemons.coordinator()
    daemons.client.submit({"name": "later", "steps": 1, "workload": model("Mlp"), "pipeline": {"ranks": 1}})
    expect(page.get_by_role("link", name="later")).to_be_visible()
    expect(page.locator("main.stale")).to_have_count(0)


def test_a_scripts_pages_show_its_own_lines_and_nothing_of_plans(page, cluster, jobs):
    id = run_script(jobs, CASES, "ring_of_sends").record["id"]
    page.goto(f"{cluster.client.url}/jobs/{id}#token={cluster.token}")
    expect(page.get_by_role("heading", name="Step time")).to_be_visible()
    expect(page.get_by_role("heading", name="Loss")).to_have_count(0)
    page.get_by_role("link", name="Deadlock").first.click()
    expect(page.locator(".waits .culprit")).to_have_count(2)
    expect(page.locator("pre").first).to_contain_text(f"cases.py:{marked('ring')[1]}  waiting in send #1 to rank 1")
    expect(page.get_by_text("Ranks 0 and 1:")).to_contain_text("in ring_of_sends")
    with page.expect_download():
        page.get_by_role("button", name="Download report").click()
