import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.browser import launch

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture
def page(browser):
    with browser.new_context(ignore_https_errors=True) as context:
        page, surprises = context.new_page(), []
        page.on("pageerror", lambda error: surprises.append(error))
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else surprises.append(dialog))
        page.on("request", lambda request: "//127.0.0.1:" in request.url or surprises.append(request.url))
        yield page
    assert surprises == []


@pytest.fixture
def visit(page, cluster):
    return lambda path: page.goto(f"{cluster.client.url}{path}#token={cluster.token}")
