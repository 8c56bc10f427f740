"""Lets a reverse proxy put the coordinator under a path, whether or not it takes that path off its requests."""

from starlette.types import ASGIApp, Receive, Scope, Send


class UnderPrefix:
    """Makes every request look as if it had come with the prefix, so that links in answers have it too."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app = app
        self._prefix = prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if not f"{path}/".startswith(f"{self._prefix}/"):
            path = self._prefix + path
        await self._app(scope | {"path": path, "root_path": self._prefix}, receive, send)  # type: ignore[operator]
