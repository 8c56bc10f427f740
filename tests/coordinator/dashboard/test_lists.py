"""Logs, alerts and jobs, which grow while a person reads them."""

import re
from datetime import datetime

import pytest
from playwright.sync_api import expect

from stageward_coordinator.tokens import Tokens
from tests.support.browser import section
from tests.support.harness import model
from tests.support.processes import TOKEN


def submit_shell(jobs, commands, name="shell"):
    script = {"command": ["sh", "-c", commands], "no_python": True}
    return jobs.client.submit({"name": name, "script": script, "max_recoveries": 0})["id"]


def test_a_busy_log_stays_while_it_is_read_and_a_search_finds_old_and_new_lines(page, visit, jobs, tmp_path):
    def burst(first, last):
        return f"until [ -e {tmp_path}/{first} ]; do sleep 0.05; done; seq -f 'acc 52%% | n %g | ok' {first} {last}; "

    def print_from(first):
        with page.expect_request(f"**/logs?after={first + 2999}"):
            (tmp_path / str(first)).touch()

    firsts = range(1, 12_000, 3000)
    visit(f"/jobs/{submit_shell(jobs, ''.join(burst(first, first + 2999) for first in firsts) + 'sleep 1000')}")
    log = page.locator(".log")
    search = page.get_by_label("Search the logs")
    print_from(1)
    expect(log.locator("span").last).to_contain_text("n 3000 |")
    expect(log.locator("span")).to_have_count(300)

    log.evaluate("log => log.scrollTo(0, 0)")
    expect(page.get_by_label("Follow")).not_to_be_checked()
    text = log.text_content()
    print_from(3001)
    expect(page.get_by_role("button", name="Go to the newer lines")).to_be_visible()
    print_from(6001)
    assert (log.text_content(), log.evaluate("log => log.scrollTop")) == (text, 0)

    search.fill("n 9000 |")
    expect(log).to_have_text("[rank 0] acc 52% | n 9000 | ok")
    search.fill("000 |")
    expect(log).to_contain_text(re.compile(r"n 3000 .*n 5000 .*n 9000 ", re.S))
    print_from(9001)
    expect(log).to_contain_text(re.compile(r"n 3000 .*n 5000 .*n 12000 ", re.S))


@pytest.mark.full
def test_no_alert_lands_under_the_pointer_and_none_hides_behind_acknowledged_ones(page, daemons, remote):
    daemons.coordinator()
    daemons.agents(a=4)
    ids = [submit_shell(remote, "false") for _ in range(12)]
    for id in ids:
        remote.finish(id)
    page.goto(f"{daemons.client.url}/#token={TOKEN}")
    buttons = section(page, "Needs you").get_by_role("button", name="Acknowledge")
    for left in (10, 10, 10, 9):
        expect(buttons).to_have_count(left)
        acknowledged = page.get_by_role("button", name="Undo").count()
        buttons.first.click()
        expect(page.get_by_role("button", name="Undo")).to_have_count(acknowledged + 1)

    aimed_at = page.locator("[data-alert]").nth(4)
    aimed_at.get_by_role("button").hover()
    newer = remote.finish(submit_shell(remote, "false")).record["id"]
    expect(page.locator("[data-alert]").last).to_contain_text(newer)
    remote.submit(model("Mlp", layers=9), 9)  # A job that has no room comes before all alerts.
    expect(section(page, "Needs you").locator(".notice").first).to_contain_text("cannot run without more nodes")
    page.mouse.down()
    page.mouse.up()
    expect(aimed_at).to_contain_text("Acknowledged")


def test_a_queued_job_is_offered_no_checkpoint_and_a_viewers_link_takes_no_rights_away(page, visit, cluster, jobs):
    id = jobs.submit(model("Mlp", layers=9), 9, name="too large")
    visit("/jobs")
    expect(page.get_by_role("row").filter(has_text=id)).to_be_visible()
    page.goto(f"{cluster.client.url}/jobs/{id}#token={Tokens(cluster.token).by_role['viewer']}")
    with page.expect_event("dialog") as question:
        page.get_by_role("button", name="Stop").click()
    assert question.value.message == "Take this job out of the queue?"
    expect(page.locator("main .badge")).to_contain_text("Stopped")

    page.get_by_role("link", name="Overview").click()
    expect(section(page, "Ended jobs").get_by_role("row").nth(1)).to_contain_text(re.compile(f"{id}.*on request"))
    expect(section(page, "Ended jobs").locator("[data-label=Ended]").first).to_contain_text(re.compile(r"\d:\d\d"))
    expect(section(page, "Open jobs")).to_contain_text(f"STAGEWARD_ADDRESS={cluster.client.url} stageward submit")


@pytest.mark.full
def test_until_a_minute_includes_that_minute(page, visit, jobs):
    record = jobs.finish(submit_shell(jobs, "false")).record
    detected_at = datetime.fromisoformat(record["incidents"][0]["detected_at"]).astimezone()
    visit(f"/incidents?job={record['id']}&until={detected_at:%Y-%m-%dT%H:%M}")
    expect(page.get_by_role("row").filter(has_text=record["id"])).to_be_visible()
