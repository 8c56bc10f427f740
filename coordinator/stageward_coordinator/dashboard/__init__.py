"""Serves the dashboard. Its pages hold no data: they fetch it from the API, with the token in a header.

The pages are the JavaScript modules in `static`, which need no build step. This package imports nothing else of
Stageward's.
"""

from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles

_STATIC = Path(__file__).parent / "static"
_PAGE = (_STATIC / "index.html").read_text()
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def page_for(request: Request, status: int = 200) -> HTMLResponse:
    """Return the one page that every address gets. Its links are relative, so a proxy may put it under any prefix."""
    to_root = "../" * (route_path(request).count("/") - 1)
    return HTMLResponse(_PAGE.replace('"static/', f'"{to_root}static/'), status, _HEADERS)


def route_path(request: Request) -> str:
    """Return the request's path without any prefix."""
    return str(request.scope["path"].removeprefix(request.scope.get("root_path", "")))


def add_dashboard(app: FastAPI) -> None:
    async def page(request: Request) -> HTMLResponse:
        return page_for(request)

    for path in ("/", "/jobs", "/incidents", "/jobs/{id}", "/jobs/{id}/incidents/{index}"):
        app.get(path, include_in_schema=False)(page)
    app.mount("/static", StaticFiles(directory=_STATIC))
