"""The HTTP application."""

from collections.abc import Callable
from importlib.metadata import version

from fastapi import APIRouter, Depends, FastAPI

from stageward_coordinator.cluster import Cluster
from stageward_coordinator.rest import jobs, operations
from stageward_coordinator.rest.access import authorized
from stageward_coordinator.rest.errors import ErrorBody, handle_errors
from stageward_coordinator.tokens import Tokens


def make_app(tokens: Tokens, leading: Callable[[], Cluster | None]) -> FastAPI:
    app = FastAPI(title="Stageward", version=version("stageward"), docs_url=None, redoc_url=None, openapi_url=None)
    app.state.tokens, app.state.leading = tokens, leading
    handle_errors(app)

    errors = {"model": ErrorBody, "description": "What went wrong, and what to do about it."}
    api = APIRouter(prefix="/api/v1", dependencies=[Depends(authorized)], responses={"4XX": errors, 503: errors})
    for router in (jobs.router, operations.nodes, operations.alerts):
        api.include_router(router)
    app.include_router(api)

    @app.get("/healthz", tags=["Operations"])
    async def health() -> dict[str, str]:
        """Whether the process is alive. It needs no token, and tells nothing else."""
        return {"status": "ok"}

    return app
