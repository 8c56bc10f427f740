"""The folders that releases have left, and ways to put their contents where a test can use them."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import redis


class Release:
    def __init__(self, folder):
        self.folder = folder
        self.origin = Path("/tmp", f"stageward-{folder.name.replace('_', '-')}")
        """Where it was recorded, and so where the paths in it start."""

    def text(self, name, moved_to=None):
        return (self.folder / name).read_text().replace(str(self.origin), str(moved_to or self.origin))

    def read(self, name, moved_to=None):
        return json.loads(self.text(name, moved_to))

    def copy_into(self, folder):
        """Jobs run on a copy, so that they cannot change what was recorded."""
        return shutil.copytree(self.folder, folder / self.folder.name)

    def restore_sqlite(self, daemons, moved_to=None):
        """Puts the store where a coordinator with no flags kept it."""
        state = Path(daemons.environment["STAGEWARD_STATE"])
        state.mkdir(exist_ok=True)
        with closing(sqlite3.connect(state / f"store-{daemons.http.rpartition(':')[2]}.sqlite")) as database:
            database.executescript(self.text("store.sql", moved_to))

    def restore_redis(self, url, moved_to=None):
        """Puts the same records under the keys that a coordinator with `--redis` kept them under."""
        with closing(sqlite3.connect(":memory:")) as database, redis.Redis.from_url(url) as client:
            database.executescript(self.text("store.sql", moved_to))
            records = {f"{kind}:{id}": value for kind, id, value in database.execute("SELECT * FROM records")}
            client.hset("{stageward}:records", mapping=records)
            client.set("{stageward}:epoch", *database.execute("SELECT epoch FROM epochs").fetchone())


RELEASES = [Release(folder) for folder in sorted(Path(__file__).parent.glob("release_*"))]
assert RELEASES

every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.folder.name)


def every_release_and(argument, cases_of, in_every_run=None):
    """Runs a test for each of the cases that `cases_of` names in each release.

    If `in_every_run` lists the ids of some cases, only `make test-full` runs the others.
    """
    cases = []
    for release in RELEASES:
        for case in cases_of(release):
            id = f"{release.folder.name}-{case}"
            marks = [] if in_every_run is None or id in in_every_run else [pytest.mark.full]
            cases.append(pytest.param(release, case, id=id, marks=marks))
    return pytest.mark.parametrize(("release", argument), cases)
