"""Turns every kind of error into an answer of the same shape. Only a wrong address outside the API gets a page."""

from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from stageward.errors import BadInput
from stageward_coordinator.cluster import Conflict
from stageward_coordinator.dashboard import page_for, route_path
from stageward_coordinator.store import StoreAway

_CODES = {400: "bad_input", 413: "too_large", 503: "unavailable"}


class Problem(BaseModel):
    """A code for programs, and a message that tells a person the cause and the cure."""

    code: str
    message: str


class ErrorBody(BaseModel):
    """The body of every answer that is an error."""

    error: Problem


def error_response(status: int, message: str, headers: dict[str, str] | None = None) -> Response:
    code = _CODES.get(status) or HTTPStatus(status).name.lower()
    problem = Problem(code=code, message=message.encode(errors="backslashreplace").decode())
    headers = dict(headers or {})
    if status == 503:
        headers["Retry-After"] = "1"
    return Response(ErrorBody(error=problem).model_dump_json(), status, headers, "application/json")


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(HTTPException)
    async def http(request: Request, error: HTTPException) -> Response:
        if (request.method, error.status_code) == ("GET", 404) and not route_path(request).startswith("/api/"):
            return page_for(request, 404)
        return error_response(error.status_code, error.detail, dict(error.headers or {}))

    @app.exception_handler(BadInput)
    async def bad_input(_: Request, error: BadInput) -> Response:
        return error_response(409 if isinstance(error, Conflict) else 400, str(error))

    @app.exception_handler(RequestValidationError)
    async def bad_parameter(_: Request, error: RequestValidationError) -> Response:
        return error_response(400, "\n".join(f"{problem['loc'][-1]}: {problem['msg']}." for problem in error.errors()))

    @app.exception_handler(StoreAway)
    async def store_away(_: Request, error: StoreAway) -> Response:
        return error_response(503, f"The store is away, so this was not recorded. Try again. ({error})")
