"""A program that was written against any release finds all that it called."""

import re

from tests.compatibility import surface
from tests.compatibility.growth import broken_calls, broken_routes
from tests.compatibility.releases import every_release

_JOB = "POST /api/v1/jobs request.body.application/json"
_SCRIPT_LIMITS = "startup_s", "compute_s", "eval_s", "checkpoint_s", "node_s", "transfer_s"
ANNOUNCED = {
    f"{_JOB}.max_recoveries has another default",
    f"{_JOB}.timeouts has another default",
    *(f"{_JOB}.timeouts.{limit} has another default" for limit in _SCRIPT_LIMITS),
    "stageward preview: --row has another default",
}
"""The changes that were made on purpose. `test_files.py` holds a pipeline job's time limits to their defaults."""
MAY_BE_NULL = re.compile(r"incidents.*\.steps_lost may have another type$")
"""One more, in every answer that has an incident."""


@every_release
def test_the_routes_and_their_fields_have_only_grown(release):
    broken = broken_routes(release.read("openapi.json"), surface.openapi())
    assert {change for change in broken if not MAY_BE_NULL.search(change)} <= ANNOUNCED


@every_release
def test_the_commands_and_their_flags_have_only_grown(release):
    assert set(broken_calls(release.read("commands.json"), surface.commands())) <= ANNOUNCED


@every_release
def test_the_clients_methods_and_their_arguments_have_only_grown(release):
    assert broken_calls(release.read("client.json"), surface.methods()) == []
