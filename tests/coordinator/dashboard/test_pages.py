"""Real Chromium against real jobs."""

import json
import os
import re
import signal

import pytest
from playwright.sync_api import expect

from stageward_coordinator.tokens import Tokens
from tests.support.browser import HOSTILE, arrows, assert_sound, fact, section
from tests.support.harness import PLANS, model
from tests.support.scripts import CASES, marked, run_script

LONG = HOSTILE + "W" * 150


def test_a_hang_stays_in_view_once_it_has_healed_and_the_pages_can_be_used_meanwhile(page, visit, cluster, jobs):
    visit("/")
    expect(section(page, "Open jobs")).to_be_visible()
    assert cluster.token not in page.url
    options = {"eval": {"every_steps": 2}, "checkpoint": {"every_steps": 4}, "data_parallel": {"ranks": 2}}
    paced = jobs.scripted({"at": "optimizer", "do": "sleep", "seconds": 0.2, "times": 0})
    id = jobs.submit(
        paced, name=LONG, steps=10**6, faults=[{"kind": "side_stream_recv", "rank": 3, "step": 3}], **options
    )
    healed = section(page, "Healed itself").get_by_role("row").filter(has_text=id)
    expect(healed).to_contain_text(re.compile(r"Stuck transfer on rank 3.*1RECV_F0.*Recovered.*Rerouted.*\d m?s"))

    row = section(page, "Open jobs").get_by_role("row").filter(has_text=id)
    row.locator("code").select_text()
    row.get_by_role("link", name=LONG).hover()
    link = row.get_by_role("link", name=LONG).element_handle()
    expect(row).not_to_have_text(row.text_content())  # Its progress has been drawn again.
    assert (page.evaluate("getSelection().toString()"), link.evaluate("link => link.isConnected")) == (id, True)
    assert_sound(page, "overview")

    healed.get_by_role("link", name="Stuck transfer").click()
    expect(page.get_by_text("Recovered. Nothing for you to do.")).to_be_visible()
    expect(page.locator(".waits .culprit")).to_contain_text("Rank 3")
    expect(page.get_by_text("executor.py").first).to_be_hidden()  # No line of the user's is in this stack.
    expect(section(page, "Who waits for whom")).to_be_in_viewport()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download report").click()
    report = json.loads(download.value.path().read_text())
    assert (report["incident"]["rank"], len(report["plan"]["ranks"])) == (3, 2)
    assert_sound(page, "incident")

    page.get_by_role("link", name=LONG).click()
    lanes = page.locator(".timeline").first.locator(".lane", has_text="default")
    expect(lanes).to_have_text([f"rank {rank} default" for rank in range(4)])
    expect(section(page, "Timeline of a step")).to_contain_text(re.compile(r"Forward.*Backward.*\d m?s"))
    expect(page.locator(".uplot")).to_have_count(4)
    for name in ("Evaluation loss", "Learning rate", "Time spent training"):
        expect(fact(page, name)).to_contain_text(re.compile(r"\d"))
    assert_sound(page, "job")
    page.set_viewport_size({"width": 340, "height": 720})
    assert lanes.first.evaluate("lane => lane.getBoundingClientRect().height") >= 11
    page.get_by_role("button", name="Stop").click()
    result = jobs.finish(id)
    on_disk = sorted(map(str, result.output.glob("checkpoints/*")), reverse=True)
    expect(section(page, "Results").locator("code")).to_have_text([str(result.output), *on_disk])

    page.get_by_role("link", name="Incidents", exact=True).click()
    listed = page.get_by_role("row").filter(has_text=id)
    page.get_by_label("Kind").select_option("stuck_transfer")
    page.get_by_label("Node").select_option(result.incidents[0]["node"])
    page.reload()
    expect(listed).to_have_count(1)
    assert_sound(page, "history")
    page.get_by_label("Until").fill("2020-01-01T00:00")
    expect(page.get_by_text("There is no such incident.")).to_be_visible()


def test_a_rank_that_hangs_again_is_not_called_recovered_and_a_stop_says_what_it_waits_for(page, visit, jobs):
    again = {"at": "forward", "do": "hang", "rank": 1, "life": 1}
    events = {"at": "forward", "do": "raise", "rank": 1, "step": 3}, again, again | {"life": 2}
    id = jobs.submit(jobs.scripted(*events), steps=10**6)
    os.kill(jobs.reached(1)["pid"], signal.SIGKILL)
    jobs.reached(2)
    visit(f"/jobs/{id}/incidents/0")
    expect(page.get_by_role("status").filter(has_text="No step has finished")).to_contain_text("Not yet recovered")
    expect(page.locator("main")).not_to_contain_text("Recovered")
    visit(f"/jobs/{id}")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("main .badge")).to_contain_text("Stopping")
    expect(page.get_by_role("status").filter(has_text="Stopping")).to_contain_text("It waits for")
    jobs.client.delete(id)
    expect(page.get_by_role("heading", name="Not found")).to_be_visible()


def test_the_users_own_line_comes_first_and_the_advice_fits(page, visit, jobs):
    id = jobs.run(model("Sleepy"), max_recoveries=0, timeouts={"compute_s": 3}).record["id"]
    visit("/")
    page.locator(f"[data-alert^='{id}']").get_by_role("link").click()
    expect(page.locator(".own-line")).to_contain_text(re.compile(r"models.py:\d+ in .*microbatch.*Event\(\).wait\(\)"))
    expect(page.locator(".own-line")).to_be_in_viewport()
    expect(page.get_by_text("executor.py")).to_be_hidden()
    expect(page.get_by_text("go on from the checkpoint of step 2")).to_be_visible()
    assert_sound(page, "stack")


def test_jobs_that_fail_while_starting_raise_alerts_of_which_a_double_click_takes_one(page, visit, jobs):
    ids = [jobs.run(model("Missing"), name="twin").record["id"] for _ in range(2)]
    visit("/")
    older, newer = (section(page, "Needs you").locator(f"[data-alert^='{id}']") for id in ids)
    expect(newer).to_contain_text(re.compile(f"Job failed in twin.*no class Missing.*{ids[1]}"))
    newer.get_by_role("button").hover()
    page.mouse.down()
    page.mouse.up()
    expect(newer).to_contain_text("Acknowledged")
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    expect(older.get_by_role("button")).to_have_text("Acknowledge")
    assert [jobs.client.alerts(job=id)[0]["state"] for id in ids] == ["firing", "resolved"]
    newer.get_by_role("button", name="Undo").press("Enter")
    expect(newer.get_by_role("button")).to_have_text("Acknowledge")
    assert jobs.client.alerts(job=ids[1])[0]["state"] == "firing"
    newer.get_by_role("link").click()
    expect(page.get_by_text("It had not begun to train, so nothing is lost.")).to_be_visible()


def test_a_deadlock_shows_the_terminals_chain_and_what_its_ranks_printed(page, visit, jobs, tmp_path):
    plan = {"plan": str(PLANS / "needs_concurrency-1f1b-both-send-first.json"), "allow_unsafe": True}
    result = jobs.run(model("Talkative", folder=str(tmp_path)), pipeline=plan, faults=[{"kind": "one_queue"}])
    visit(f"/jobs/{result.record['id']}/incidents/0")
    assert "queued behind" in result.incidents[0]["finding"]
    for line in result.incidents[0]["finding"].splitlines():
        expect(page.locator("main")).to_contain_text(line)
    expect(section(page, "The ranks' last log lines")).to_contain_text(f"[rank 1] environment of 1 {HOSTILE}")
    assert_sound(page, "deadlock")


def test_logs_open_at_their_end_without_colours_and_old_bars_and_can_be_searched_and_saved(page, visit, jobs):
    visit(f"/jobs/{jobs.run(model('Chatty'), steps=1).record['id']}")
    log, lines = page.locator(".log"), page.locator(".log span")
    log.scroll_into_view_if_needed()
    expect(lines.last).to_be_in_viewport()
    page.get_by_label("Rank", exact=True).select_option("1")
    expect(lines.last).to_have_text("[rank 1] loading: 100%|##| done")
    expect(lines.nth(-2)).to_have_text("[rank 1] line 1199")
    page.get_by_label("Search the logs").fill("LINE 00")
    expect(lines).to_have_count(100)
    with page.expect_download() as download:
        page.get_by_role("button", name="Download the logs").click()
    saved = download.value.path().read_text()
    assert (saved.count("] line "), "\x1b" in saved) == (1200, False)
    assert "[rank 0]" not in saved


def test_signing_in_a_viewer_and_a_stale_link(page, cluster, jobs):
    id = jobs.submit(model("Mlp", layers=9), 9)
    page.goto(f"{cluster.client.url}/jobs/{id}")
    field = page.get_by_label("Token")
    field.fill("wrong")
    field.press("Enter")
    expect(page.get_by_text("That token was refused.")).to_be_visible()
    assert_sound(page, "sign-in")
    field.fill(Tokens(cluster.token).by_role["viewer"])
    field.press("Enter")
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()
    page.goto(f"{cluster.client.url}/#token=stale")
    expect(section(page, "Needs you")).to_contain_text(id)
    expect(page.get_by_role("banner")).to_contain_text("Read-only")
    assert page.context.cookies() == []
    page.get_by_role("button", name="Sign out").click()
    expect(field).to_be_visible()


@pytest.mark.parametrize("path", ["/nowhere", "/jobs/0/incidents/x/y", "/jobs/0"])
def test_a_wrong_address_gets_a_page(page, visit, path):
    visit(path)
    expect(page.get_by_role("heading", name="Not found")).to_be_visible()


def test_a_scripts_pages_show_its_own_lines_and_nothing_of_plans(page, visit, jobs):
    visit(f"/jobs/{run_script(jobs, CASES, 'ring_of_sends').record['id']}")
    expect(section(page, "Incidents")).to_be_visible()
    expect(section(page, "Loss").or_(section(page, "Timeline of a step"))).to_have_count(0)
    page.get_by_role("link", name="Deadlock").first.click()
    expect(page.locator(".waits .culprit")).to_have_count(2)
    assert arrows(page) == {(0, 1), (1, 0)}
    expect(page.locator("pre").first).to_contain_text(f"cases.py:{marked('ring')[1]}  waiting in send #1 to rank 1")
    expect(page.locator(".stack")).to_contain_text(f"Ranks 0 and 1cases.py:{marked('ring')[1]} in ring_of_sends")
    assert_sound(page, "script")
