"""What the pages tell of an incident: its cause, its place, its stacks and its waits."""

import re
import shutil

import pytest
from playwright.sync_api import expect

from tests.support import erring_models
from tests.support.browser import HOSTILE, arrows, assert_sound, fact, section
from tests.support.harness import ROOT, wait_until
from tests.support.processes import TOKEN
from tests.support.scripts import CASES, marked, script_job

ON_CALL = ROOT / "tests/scripts/on_call.py"


def erring(name, **args):
    return {"python": f"{erring_models.__file__}:{name}", "args": args}


@pytest.mark.full
def test_a_stalled_line_is_boxed_and_not_that_of_the_scripts_own_thread(page, visit, jobs):
    id = jobs.client.submit(script_job(ON_CALL, "stall", watch_only=True))["id"]
    stalled_line = f"on_call.py:{marked('stall', ON_CALL)[1]} in load_batch"
    visit(f"/jobs/{id}")
    alert = page.locator("[data-alert]")
    expect(alert.locator(".own-line").first).to_contain_text(stalled_line)
    summary = alert.locator("p").first
    expect(summary).not_to_have_text(summary.text_content())  # The time for which it has stalled grows.

    page.get_by_role("button", name="Read the stacks now").click()
    stacks = section(page, "Stacks")
    expect(stacks.locator(".ranks")).to_have_text(["Rank 0", "Rank 1"])
    expect(stacks.locator(".own-line")).to_contain_text(["dist.all_reduce(batch)", stalled_line])
    expect(stacks).to_contain_text("poll_for_ever")
    assert_sound(page, "stacks")


@pytest.mark.full
def test_a_cycle_of_ten_ranks_closes(page, daemons, remote):
    daemons.coordinator()
    daemons.agents(a=10)
    id = remote.finish(remote.client.submit(script_job(CASES, "ring_of_sends", ranks=10))["id"]).record["id"]
    page.goto(f"{daemons.client.url}/jobs/{id}/incidents/0#token={TOKEN}")
    expect(page.locator(".waits .culprit")).to_have_count(10)
    assert arrows(page) == {(rank, (rank + 1) % 10) for rank in range(10)}
    expect(page.locator(".stack .ranks")).to_have_text("Ranks 0 to 9")
    assert_sound(page, "cycle")


def test_a_cycle_too_long_to_draw_closes_too_and_a_rank_behind_it_is_not_in_it(page, visit, jobs):
    """So many ranks would take minutes to start, so their waits are put into the answer about another incident."""
    id = jobs.client.submit({"script": {"command": ["false"], "no_python": True}, "max_recoveries": 0})["id"]
    pairs = [(40, 0), *((rank, (rank + 1) % 40) for rank in range(40))]
    waits = [{"rank": rank, "op": "send", "stream": "host", "on_rank": on, "on_op": "send"} for rank, on in pairs]
    incident = jobs.finish(id).incidents[0] | {"kind": "deadlock", "rank": None, "ranks": [], "waits": waits}
    page.route(f"**/api/v1/jobs/{id}/incidents/0", lambda route: route.fulfill(json=incident))
    visit(f"/jobs/{id}/incidents/0")
    expect(page.locator(".waits .culprit .title")).to_contain_text([f"Rank {rank}" for rank in range(14)])
    expect(page.locator(".waits .culprit")).to_have_count(14)
    expect(page.locator(".waits g").last).to_contain_text("26 more ranksRanks 14 to 39")
    assert arrows(page) == {*pairs[:14], (13, None), (None, 0)}


@pytest.mark.full
def test_corruption_and_a_spike_are_marked_on_the_loss_and_have_their_causes(page, visit, jobs, tmp_path):
    id = jobs.run(erring("Saturating", marker=str(tmp_path / "flipped")), steps=8).record["id"]
    visit(f"/jobs/{id}")
    marked_corruption = section(page, "Loss").get_by_role("link", name="Silent corruption in step 5")
    expect(marked_corruption).to_be_visible()
    assert_sound(page, "corrupted-job")
    marked_corruption.click()
    expect(page.get_by_text("Healed by running the step again")).to_be_visible()
    expect(section(page, "Cause")).to_contain_text("A faulty or slow device")
    expect(fact(page, "Layer")).to_have_text("0")
    expect(section(page, "What it cost").locator("dt")).to_have_text(["Steps lost"])
    expect(section(page, "Who waits for whom")).to_have_count(0)
    assert_sound(page, "corruption")

    visit(f"/jobs/{jobs.run(erring('BadRow'), steps=7).record['id']}")
    section(page, "Loss").get_by_role("link", name="Loss spike in step 5").click()
    expect(section(page, "Cause")).to_contain_text("The data")
    expect(fact(page, "Rows of the data")).to_have_text("36, 37")


@pytest.mark.full
def test_a_step_that_always_raises_has_not_healed(page, visit, jobs):
    always = {"at": "forward", "do": "raise", "rank": 1, "step": 4, "times": 0}
    id = jobs.run(jobs.scripted(always)).record["id"]
    visit("/")
    expect(section(page, "Needs you")).to_contain_text(id)
    expect(section(page, "Healed itself").filter(has_text=id)).to_have_count(0)
    visit(f"/jobs/{id}")
    expect(page.locator(".own-line, .stack").first).to_be_visible()
    expect(page.locator("main")).not_to_contain_text("Recovered")
    assert_sound(page, "failed-job")


@pytest.mark.full
def test_the_chart_follows_a_script_that_begins_again(page, visit, jobs, tmp_path):
    id = jobs.client.submit(script_job(ON_CALL, "begin_again", tmp_path / "fail", ranks=1, restarts=1))["id"]
    visit(f"/jobs/{id}")
    chart = section(page, "Step time")

    def last_step_drawn():
        plot = chart.locator(".u-over")
        plot.hover(position={"x": plot.bounding_box()["width"] - 2, "y": 20})
        step = chart.locator(".u-value").first.text_content()
        return int(step) if step.isdigit() else 0

    expect(chart).to_be_visible()
    wait_until(lambda: last_step_drawn() > 25)
    (tmp_path / "fail").touch()
    wait_until(lambda: 0 < last_step_drawn() <= 5)
    section(page, "Incidents").get_by_role("link", name="on rank 0").click()
    expect(fact(page, "Steps lost")).to_have_text(re.compile(r"[1-9]\d|Not known"))


@pytest.mark.full
def test_the_last_log_lines_open_at_their_end_and_evidence_stays_text(page, visit, jobs):
    script = {"command": ["sh", "-c", "seq 100; sleep 1; false"], "no_python": True}
    id = jobs.client.submit({"script": script, "max_recoveries": 0})["id"]
    incident = jobs.finish(id).incidents[0]
    incident |= {"cause": "host_memory", "evidence": [HOSTILE], "module": "blocks.3.experts"}
    incident |= {"resumed_at": incident["detected_at"], "steps_lost": None}
    page.route(f"**/api/v1/jobs/{id}/incidents/0", lambda route: route.fulfill(json=incident))
    visit(f"/jobs/{id}/incidents/0")
    expect(section(page, "Cause").get_by_role("listitem")).to_have_text(HOSTILE)
    expect(fact(page, "Module")).to_have_text("blocks.3.experts")
    expect(fact(page, "Steps lost")).to_have_text("Not known")
    tail = section(page, "The culprit's last log lines").locator("pre")
    assert tail.evaluate("tail => tail.scrollTop > 0 && tail.scrollTop + tail.clientHeight >= tail.scrollHeight - 1")


GOES_ON_FROM_ITS_WEIGHTS = """
import os, sys, time, torch
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
has_restarted = os.path.exists(sys.argv[1])
if has_restarted:
    model.load_state_dict(torch.load(sys.argv[1]))
for _ in range(3 if has_restarted else 9):
    model(torch.ones(1)).backward()
    optimizer.step()
    time.sleep(0.1)
if not has_restarted:
    torch.save(model.state_dict(), sys.argv[1])
    os._exit(3)
time.sleep(600)
"""


@pytest.mark.full
def test_what_is_not_known_of_a_scripts_restart_is_not_claimed(page, visit, jobs, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(GOES_ON_FROM_ITS_WEIGHTS)
    id = jobs.client.submit(script_job(script, tmp_path / "weights.pt", ranks=1, restarts=1))["id"]
    visit(f"/jobs/{id}")
    expect(fact(page, "Step")).to_have_text("3 since its restart")
    section(page, "Incidents").get_by_role("link", name="on rank 0").click()
    expect(fact(page, "Steps lost")).to_have_text("Not known")
    expect(fact(page, "Time lost in all")).to_contain_text("at least")
    expect(page.get_by_text("↻ Running again")).to_be_visible()


@pytest.mark.full
def test_a_nan_has_its_place_and_a_deleted_checkpoint_is_not_offered(page, visit, jobs):
    nan = {"at": "forward", "do": "nan", "rank": 1, "step": 4}
    result = jobs.run(jobs.scripted(nan, layers=2), steps=5, waive=["corruption"], recompute=True)
    id = result.record["id"]
    visit(f"/jobs/{id}/incidents/0")
    expect(fact(page, "Layer")).to_have_text("1")
    expect(fact(page, "Micro-batch")).to_have_text(re.compile(r"\d"))
    visit(f"/jobs/{id}")
    expect(page.get_by_text("It recomputes its layers")).to_be_visible()
    expect(section(page, "Results")).to_contain_text("Checkpoint of step 5")
    shutil.rmtree(result.output / "checkpoints")
    visit(f"/jobs/{id}")
    expect(section(page, "Results")).to_contain_text("It has no checkpoint")
