"""What every route depends on: a token that is good enough, and a coordinator that leads."""

from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPBearer

from stageward_coordinator.cluster import Cluster
from stageward_coordinator.store import StoreAway
from stageward_coordinator.watchdog.jobs.stored import StoredJob

_bearer = HTTPBearer(auto_error=False)


async def authorized(request: Request, _: Annotated[object, Depends(_bearer)]) -> None:
    role = request.app.state.tokens.role_of(request.headers.get("authorization", ""))
    if role is None:
        message = "The token is missing or wrong. Send it as 'Authorization: Bearer TOKEN'."
        raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
    if role == "agent" or (role == "viewer" and request.method != "GET"):
        raise HTTPException(403, f"The {role}s' token does not allow this. Use the operator's.")


async def _leader(request: Request) -> Cluster:
    cluster: Cluster | None = request.app.state.leading()
    if cluster is None:
        raise HTTPException(503, "This coordinator is a standby, or is waiting for its store. Try the leader.")
    if request.method != "GET" and cluster.writer.last_error:
        raise StoreAway(cluster.writer.last_error)
    return cluster


Leader = Annotated[Cluster, Depends(_leader)]


async def _job(id: str, cluster: Leader) -> StoredJob:
    if id not in cluster.jobs:
        raise HTTPException(404, f"There is no job {id!r:.60}. `stageward list` shows them all.")
    return cluster.jobs[id]


TheJob = Annotated[StoredJob, Depends(_job)]


async def read_body(request: Request, limit: int) -> bytes:
    too_large = HTTPException(413, f"The body is larger than the limit of {limit >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for block in request.stream():
        body += block
        if len(body) > limit:
            raise too_large
    return bytes(body)
