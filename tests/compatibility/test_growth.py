"""The comparisons do tell growth from a break. Each case makes one change to what the first release recorded."""

from functools import reduce
from operator import getitem
from typing import Annotated

import pytest
import typer

from tests.compatibility import surface
from tests.compatibility.growth import broken_calls, broken_routes, lost_values
from tests.compatibility.releases import RELEASES

GONE = object()
TEXT = {"type": "string"}
LIST_JOBS = ("paths", "/api/v1/jobs", "get")


def schema(name, *keys):
    return "components", "schemas", name, *keys


def field(name, key, *keys):
    return schema(name, "properties", key, *keys)


def routes_broken_by(*edits):
    """An edit is a path into the document, and then the value to put there, or a function of the value there."""
    old, new = (RELEASES[0].read("openapi.json") for _ in range(2))
    for (*path, key), value in edits:
        parent = reduce(getitem, path, new)
        if value is GONE:
            del parent[key]
        else:
            parent[key] = value(parent[key]) if callable(value) else value
    return broken_routes(old, new)


def plus(item):
    return lambda items: [*items, item]


@pytest.mark.parametrize(
    ("path", "value", "complaint"),
    [
        (LIST_JOBS, GONE, "GET /api/v1/jobs is gone"),
        ((*LIST_JOBS, "responses", "200"), GONE, "answer.200 is gone"),
        ((*LIST_JOBS, "parameters", 0), GONE, "query:state is gone"),
        ((*LIST_JOBS, "parameters", 0, "required"), True, "query:state is newly required"),
        ((*LIST_JOBS, "parameters", 0, "schema", "default"), "running", "query:state has another default"),
        ((*LIST_JOBS, "parameters", 1, "schema", "maximum"), 999, "query:limit has a tighter bound"),
        (("paths", "/healthz", "get", "security"), [{"HTTPBearer": []}], "needs other credentials"),
        (field("Pipeline", "chunks"), GONE, "pipeline.chunks is gone"),
        (field("Pipeline", "chunks", "default"), 3, "pipeline.chunks has another default"),
        (field("Pipeline", "chunks", "type"), "string", "pipeline.chunks can no longer be integer"),
        (field("Pipeline", "chunks", "gt"), 1, "pipeline.chunks has a tighter bound"),
        (field("Pipeline", "chunks", "readOnly"), True, "pipeline.chunks is newly read-only"),
        (field("Pipeline", "schedule", "enum"), ["auto"], "pipeline.schedule can no longer be string"),
        (field("Job", "name", "pattern"), "^[a-z]*$", "name has another pattern"),
        (field("Job", "output", "anyOf", 0, "maxLength"), 100, "output has a tighter bound"),
        (field("Fault", "kind", "enum"), ["one_queue"], "faults[].kind can no longer be 'side_stream_recv'"),
        (field("Workload", "args", "additionalProperties"), False, "args takes no other keys"),
        (schema("JsonValue"), TEXT, "args[] can no longer be anything"),
        (schema("Job", "required"), plus("owner"), "owner is newly required"),
        (field("Incident", "node"), GONE, "incidents[].node is gone"),
        (field("Incident", "action", "enum"), ["reroute", "restart", "fail"], "action can no longer be 'none'"),
        (field("JobRecord", "steps", "type"), "number", "steps may have another type"),
        (field("JobRecord", "id"), {"anyOf": [TEXT, {"type": "null"}]}, "id may have another type"),
        (field("Timeline", "measured", "items", "prefixItems", 0), TEXT, "measured[].0 can no longer be integer"),
        (schema("LogLine", "required"), ["number", "rank"], "text may be left out"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_change_to_the_routes_that_could_break_a_program_is_named(path, value, complaint):
    assert any(complaint in line for line in routes_broken_by((path, value)))


def test_routes_may_gain_fields_and_values_loosen_their_bounds_and_change_their_prose():
    edits = [
        (("paths", "/api/v1/queues"), {"get": {"responses": {}}}),
        ((*LIST_JOBS, "summary"), "Other words"),
        ((*LIST_JOBS, "parameters"), plus({"name": "owner", "in": "query", "schema": TEXT})),
        (field("Job", "owner"), TEXT),
        (field("Job", "name", "title"), "Other words"),
        (field("Job", "device", "enum"), plus("tpu")),
        (field("Job", "steps"), {"type": "integer", "minimum": 1}),
        (field("Job", "seed"), lambda old: {"anyOf": [old, TEXT], "default": 0}),
        (field("Job", "checkpoint", "default", "compress"), False),
        (field("JobRecord", "owner"), TEXT | {"readOnly": True}),
        (field("JobRecord", "state", "enum"), plus("paused")),
        (schema("JobRecord", "required"), lambda names: [*names, "owner", "state"]),
        (schema("JobRecord", "description"), "Other words"),
    ]
    assert routes_broken_by(*edits) == []


def command(**parameters):
    """Describes a program whose one command takes these parameters, each given as its annotation and its default."""

    def logs(id, rank, follow): ...

    usual = {
        "id": (Annotated[str, typer.Argument()], "newest"),
        "rank": (Annotated[int, typer.Option("--rank", "-r", min=0, envvar="RANK")], 0),
        "follow": (Annotated[bool, typer.Option("--follow/--detach")], True),
    }
    logs.__annotations__ = {name: hint for name, (hint, _) in (usual | parameters).items()}
    logs.__defaults__ = tuple(default for _, default in (usual | parameters).values())
    program = typer.Typer(add_completion=False)
    program.callback()(lambda: None)
    program.command()(logs)
    return surface.commands(program)


def rank(*spellings, kind=int, default=0, **options):
    option = typer.Option(*(spellings or ("--rank", "-r")), **{"min": 0, "envvar": "RANK"} | options)
    return {"rank": (Annotated[kind, option], default)}


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (rank("--rank"), "-r is gone"),
        (rank(default=1), "--rank has another default"),
        (rank(default=...), "--rank is newly required"),
        (rank(kind=float), "--rank has lost the types ['int']"),
        (rank(max=7), "--rank has a tighter bound"),
        (rank(envvar="STAGEWARD_RANK"), "--rank has lost the variables ['RANK']"),
        ({"follow": (Annotated[bool, typer.Option("--detach/--follow")], True)}, "--detach means the opposite"),
        ({"id": (Annotated[str, typer.Option()], "newest")}, "argument 0 is gone"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_change_to_a_command_that_could_break_a_script_is_named(change, complaint):
    assert f"stageward logs: {complaint}" in broken_calls(command(), command(**change))


def test_a_flag_may_gain_spellings_and_variables_loosen_its_bounds_and_change_its_help():
    grown = rank("--rank", "-r", "--of", min=None, envvar=["RANK", "OF"], help="Other words.")
    assert broken_calls(command(), command(**grown)) == []


def method(logs=lambda self, id, rank=0, *, after=0: None):
    return surface.methods(type("Client", (), {"logs": logs}))


@pytest.mark.parametrize(
    ("logs", "complaint"),
    [
        (None, "logs is gone"),
        (lambda self, job, rank=0, *, after=0: None, "logs: id is gone"),
        (lambda self, id, *, rank=0, after=0: None, "logs: argument 1 is gone"),
        (lambda self, id, after=0, rank=0: None, "logs: rank has moved"),
        (lambda self, id, rank=0, *, after=1: None, "logs: after has another default"),
        (lambda self, id, rank=0, *, after=0, owner: None, "logs: owner is newly required"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_change_to_a_method_that_could_break_a_program_is_named(logs, complaint):
    assert complaint in broken_calls(method(), method(logs))


def test_a_method_may_gain_optional_arguments_and_defaults():
    assert broken_calls(method(), method(lambda self, id="newest", rank=0, after=0, *, owner=None: None)) == []


def test_a_record_may_gain_fields_but_neither_lose_nor_change_one():
    old = {"steps": [{"loss": 1.0}], "refused": False}
    assert lost_values(old, {"steps": [{"loss": 1.0, "rate": 2}], "refused": False, "owner": "a"}) == []
    assert lost_values(old, {"steps": [{}], "refused": 0}) == [".steps[0].loss is gone", ".refused was False, and is 0"]
    assert lost_values(old, old | {"steps": []}) == [".steps was [{'loss': 1.0}], and is []"]
