"""Tells a client what its token is good for."""

from fastapi import APIRouter, Request
from pydantic import BaseModel

from stageward_coordinator.tokens import Role

router = APIRouter(prefix="/session", tags=["Operations"])


class Session(BaseModel):
    """A token's role, and what it takes to attach a node."""

    role: Role
    grpc: str | None
    """The address on which this coordinator listens for agents."""
    tls: bool
    agent_token: str | None
    """Only an operator is told this."""


@router.get("")
async def get_session(request: Request) -> Session:
    """A standby answers this too."""
    state = request.app.state
    role = state.tokens.role_of(request.headers["authorization"])
    agent_token = state.tokens.by_role["agent"] if role == "operator" else None
    return Session(role=role, grpc=state.grpc and str(state.grpc), tls=state.tls, agent_token=agent_token)
