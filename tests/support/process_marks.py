"""A pytest plugin that keeps `make check` to the tests that start no process.

A test gets the mark `processes` from its fixtures, or carries it itself. One that starts a process without it fails.
"""

import sys
import threading

import pytest

_FIXTURES = {"cluster", "daemons", "redis_server"}
_EVENTS = {"subprocess.Popen", "os.fork", "os.posix_spawn", "os.system"}
_started = []


def _note(event, arguments):
    if event in _EVENTS and threading.current_thread() is threading.main_thread():
        _started.append(arguments[:2])


sys.addaudithook(_note)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if _FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.processes)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    _started.clear()
    result = yield
    if _started and not item.get_closest_marker("processes"):
        pytest.fail(f"It started {_started[0]}, so mark it with pytest.mark.processes.")
    return result
