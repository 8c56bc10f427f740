"""Real Chromium, and what every page has to pass."""

import os
import shutil
from pathlib import Path

from axe_playwright_python.sync_playwright import Axe

HOSTILE = "<img src=x onerror=alert(1)>"
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_ARROW_ENDS = """picture => {
    const top = picture.getBoundingClientRect().top;
    function end({ x, y }) {
        const box = [...picture.querySelectorAll("g")].find((box) => box.getBoundingClientRect().bottom > top + y);
        const rank = /^Rank (\\d+)/.exec(box.textContent);
        return { point: [Math.round(x / 20), Math.round(y)], rank: rank && Number(rank[1]) };
    }
    return [...picture.querySelectorAll(".arrow")].map((arrow) => ({
        tail: end(arrow.getPointAtLength(0)),
        head: end(arrow.getPointAtLength(arrow.getTotalLength())),
    }));
}"""


def launch(playwright):
    return playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)


def assert_sound(page, name):
    """The page is accessible in both themes, fits a phone, and has made no markup of users' text.

    With `SCREENSHOTS` set to a folder, this leaves pictures there.
    """
    for scheme, width in (("light", 1280), ("dark", 1280), ("light", 340)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 720})
        page.wait_for_function("width => document.documentElement.scrollWidth <= width", arg=width, timeout=10_000)
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{scheme}-{width}.png"), full_page=True)
        if width > 340:
            findings = Axe().run(page)
            assert findings.violations_count == 0, findings.generate_report()
    page.set_viewport_size({"width": 1280, "height": 720})
    assert page.locator("main img").count() == 0


def section(page, title):
    return page.get_by_role("region", name=title, exact=True)


def arrows(page):
    """Each arrow of the waits, as the ranks beside its tail and its head. A box of several ranks gives None."""
    page.locator(".waits .arrow").first.wait_for(state="attached")
    drawn = page.locator(".waits").evaluate(_ARROW_ENDS)
    tails = {tuple(arrow["tail"]["point"]) for arrow in drawn}
    assert not tails & {tuple(arrow["head"]["point"]) for arrow in drawn}, "A head hides a tail."
    return {(arrow["tail"]["rank"], arrow["head"]["rank"]) for arrow in drawn}


def fact(page, name):
    return page.locator(f"dt:text-is('{name}') + dd")
