"""A program that was written against any release finds all that it called."""

from tests.compatibility import surface
from tests.compatibility.growth import broken_calls, broken_routes
from tests.compatibility.releases import every_release


@every_release
def test_the_routes_and_their_fields_have_only_grown(release):
    widened = {"POST /api/v1/jobs request.body.application/json.max_recoveries has another default"}
    assert set(broken_routes(release.read("openapi.json"), surface.openapi())) <= widened


@every_release
def test_the_commands_and_their_flags_have_only_grown(release):
    assert broken_calls(release.read("commands.json"), surface.commands()) == []


@every_release
def test_the_clients_methods_and_their_arguments_have_only_grown(release):
    assert broken_calls(release.read("client.json"), surface.methods()) == []
