"""The HTTP application: the API, its documentation, the probes for operators, and the dashboard."""

from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Response
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from stageward.addresses import Address
from stageward.spec.job import Job
from stageward.spec.script_job import ScriptJob
from stageward_coordinator.cluster import Cluster
from stageward_coordinator.dashboard import add_dashboard
from stageward_coordinator.rest import incidents, inspection, jobs, operations, session, stacks
from stageward_coordinator.rest.access import Leader, authorized
from stageward_coordinator.rest.errors import ErrorBody, handle_errors
from stageward_coordinator.rest.metrics import make_registry
from stageward_coordinator.tokens import Tokens


def make_app(
    tokens: Tokens, leading: Callable[[], Cluster | None], grpc: Address | None = None, *, tls: bool = False
) -> FastAPI:
    app = FastAPIOffline(title="Stageward", version=version("stageward"), redoc_url=None)
    app.state.tokens = tokens
    app.state.leading = leading
    app.state.grpc = grpc
    app.state.tls = tls
    handle_errors(app)
    _describe_job_files(app)

    errors = {"model": ErrorBody, "description": "What went wrong, and what to do about it."}
    api = APIRouter(prefix="/api/v1", dependencies=[Depends(authorized)], responses={"4XX": errors, 503: errors})
    for router in (
        jobs.router,
        inspection.router,
        stacks.router,
        incidents.router,
        operations.nodes,
        operations.alerts,
        session.router,
    ):
        api.include_router(router)
    app.include_router(api)
    registry = make_registry(leading)

    @app.get("/healthz", tags=["Operations"])
    async def health() -> dict[str, str]:
        """Whether the process is alive."""
        return {"status": "ok"}

    @app.get("/readyz", tags=["Operations"], responses={503: errors})
    async def readiness(cluster: Leader) -> dict[str, str]:
        """Whether this coordinator leads, with a lease that has not run out."""
        if cluster.lease_lapsed:
            raise HTTPException(503, "This coordinator's lease has run out, so another may be leading by now.")
        return {"status": "leading"}

    @app.get("/metrics", tags=["Operations"], response_class=Response)
    async def metrics() -> Response:
        """For Prometheus."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    add_dashboard(app)
    return app


def _describe_job_files(app: FastAPI) -> None:
    """Add the job files' schemas. FastAPI lacks them, as submission reads its own body to bound it and word errors."""
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        document = generate()
        for kind in (Job, ScriptJob):
            schema = kind.model_json_schema(ref_template="#/components/schemas/{model}")
            document["components"]["schemas"] |= schema.pop("$defs") | {kind.__name__: schema}
        return document

    app.openapi = cache(openapi)  # type: ignore[method-assign]
