"""The hook by which the watcher learns that a script has imported a module."""

import importlib
import sys

from stageward_worker.script.watcher.private_torch import after_import


def test_two_hooks_on_one_module_each_run_once(tmp_path, monkeypatch):
    (tmp_path / "awaited_twice.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    finders = list(sys.meta_path)
    seen = []
    for _ in range(2):
        after_import("awaited_twice", lambda: seen.append(sys.modules["awaited_twice"].VALUE))
    importlib.import_module("awaited_twice")
    del sys.modules["awaited_twice"]
    assert (seen, sys.meta_path) == ([7, 7], finders)
