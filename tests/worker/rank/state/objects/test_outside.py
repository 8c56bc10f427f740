"""Outside state is found in the workload object and in the user's modules alike."""

import sys
from types import ModuleType, SimpleNamespace

from stageward_worker.rank.state.objects import Reach, may_read, save_outside_state


def test_a_file_called_workload_does_not_hide_the_workload_object(monkeypatch, tmp_path):
    module = ModuleType("workload")
    module.__file__ = str(tmp_path / "workload.py")
    module.TOTAL = 0
    monkeypatch.setitem(sys.modules, "workload", module)
    source = SimpleNamespace(calls=0)
    saved = save_outside_state(source)
    module.TOTAL += 1
    source.calls += 1
    changes = {str(change): change for change in saved.changes()}
    assert may_read(Reach(), changes["workload.TOTAL"], source)
    assert not may_read(Reach(), changes["self.calls"], source)
