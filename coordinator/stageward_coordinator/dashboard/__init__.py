"""Serves the dashboard. Its pages hold no data: they fetch it from the API, with the token in a header.

The pages are the plain JavaScript modules in `static`. This package imports nothing else of Stageward's.
"""

from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

_STATIC = Path(__file__).parent / "static"
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def add_dashboard(app: FastAPI) -> None:
    async def page() -> FileResponse:
        return FileResponse(_STATIC / "index.html", headers=_HEADERS)

    for path in ("/", "/jobs/{id}", "/jobs/{id}/incidents/{index}"):
        app.get(path, include_in_schema=False)(page)
    app.mount("/static", StaticFiles(directory=_STATIC))
