"""The docs name files and sections, which must not move away from under them."""

import re

import pytest

from tests.support.harness import ROOT

PAGES = [ROOT / "README.md", ROOT / "tests/simulated_gpu/README.md", *sorted(ROOT.glob("docs/*.md"))]


def sections(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    text = page.read_text()
    named = dict(re.findall(r"^\[(\w+)\]: (\S+)", text, re.MULTILINE))
    assert set(re.findall(r"\]\[(\w+)\]", text)) == named.keys()
    for link in [*re.findall(r"\]\((?!https?:)([^)]+)\)", text), *named.values()]:
        file, _, section = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not section or section in sections(target), link


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"](docs/{page.name})" not in readme] == []
