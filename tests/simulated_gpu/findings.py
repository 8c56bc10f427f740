"""A pytest plugin: whatever the simulated GPU finds fails the test that caused it."""

import os
import tempfile
from pathlib import Path

import pytest

SIMULATED = "SIM_LIBRARIES" in os.environ
_LOG = pytest.StashKey["Findings"]()


class Findings:
    """The file that every process of this pytest worker appends to."""

    def __init__(self, path, copy_to):
        self._file, self._copy_to = path.open("a+"), copy_to

    def take(self):
        """The lines that are new. A test that expects some takes them itself."""
        lines = self._file.readlines()
        if lines and self._copy_to:
            with open(self._copy_to, "a") as copy:
                copy.writelines(lines)
        return lines


def pytest_sessionstart(session):
    folder = tempfile.TemporaryDirectory(prefix="findings-")
    session.config.add_cleanup(folder.cleanup)
    path = Path(folder.name, "findings.txt")
    # Kept under another name, so that workers find the user's file and not that of the process which starts them.
    users_file = os.environ.setdefault("SIM_FINDINGS_OF_USER", os.environ.get("SIM_FINDINGS", ""))
    session.config.stash[_LOG] = Findings(path, users_file)
    os.environ["SIM_FINDINGS"] = str(path)


@pytest.fixture(scope="session")
def findings(request):
    return request.config.stash[_LOG]


def _fail_on_findings(item):
    try:
        return (yield)
    finally:
        if lines := item.config.stash[_LOG].take():
            pytest.fail(f"The simulated GPU found:\n{''.join(lines)}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    return (yield from _fail_on_findings(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    return (yield from _fail_on_findings(item))
