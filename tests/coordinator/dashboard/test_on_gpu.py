"""The pages of jobs on NCCL, whose incidents, stacks and timelines come from the GPU, real or simulated."""

import re

import pytest
import torch
from playwright.sync_api import expect

from tests.support.browser import arrows, fact, section
from tests.support.harness import ROOT, model
from tests.support.scripts import CASES, marked, run_script

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, or tests/simulated_gpu/run")

ON_CALL = ROOT / "tests/scripts/on_call.py"
ON_NCCL = {"BACKEND": "nccl", "NCCL_SOCKET_IFNAME": "lo"}


def test_a_pipelines_stuck_transfer_with_its_stack_and_its_timeline(page, visit, jobs):
    fault = {"kind": "side_stream_recv", "rank": 1, "step": 3}
    id = jobs.run(model("Mlp"), steps=12, device="cuda", faults=[fault]).record["id"]
    visit(f"/jobs/{id}")
    measured = page.get_by_role("img", name="measured")
    expect(measured.locator(".lane", has_text="default")).to_have_text(["rank 0 default", "rank 1 default"])
    expect(measured.locator("rect.F")).to_have_count(8)
    expect(measured.locator("rect.B")).to_have_count(8)

    section(page, "Incidents").get_by_role("link", name="Stuck transfer on rank 1").click()
    expect(page.get_by_text("Recovered. Nothing for you to do.")).to_be_visible()
    expect(fact(page, "Op")).to_contain_text("1RECV_F0")
    expect(page.locator(".waits .culprit")).to_contain_text(re.compile("Rank 1.*1RECV_F0 stalled"))
    expect(page.locator(".stack")).to_contain_text(re.compile(r"Rank 1.*training/loop\.py", re.S))


def test_a_scripts_stall_beside_a_thread_of_its_own(page, visit, jobs):
    id = run_script(jobs, ON_CALL, "stall", env=ON_NCCL, compute_s=4).record["id"]
    visit(f"/jobs/{id}/incidents/0")
    expect(page.get_by_role("heading", level=1)).to_have_text("Stuck compute on rank 1")
    expect(page.locator(".own-line").first).to_contain_text(f"on_call.py:{marked('stall', ON_CALL)[1]} in load_batch")
    expect(page.locator(".own-line", has_text="poll_for_ever")).to_have_count(0)
    assert arrows(page) == {(0, 1)}


@pytest.mark.full
def test_a_scripts_deadlock(page, visit, jobs):
    id = run_script(jobs, CASES, "ring_of_sends", ranks=3, env=ON_NCCL).record["id"]
    visit(f"/jobs/{id}/incidents/0")
    expect(page.locator(".own-line").first).to_contain_text(re.compile(r"cases.py:\d+ in ring_of_sends"))
    expect(page.locator(".waits .culprit")).to_have_count(3)
    assert arrows(page) == {(0, 1), (1, 2), (2, 0)}
