"""Starts the watcher in every Python below a script's rank, and then gives way to the `sitecustomize` that it hides.

That Python need not have Stageward installed, and may be too old for it. The script runs whatever happens here.
"""

import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _start_watcher() -> None:
    package = os.path.join(os.path.dirname(os.path.dirname(_HERE)), "__init__.py")
    spec = importlib.util.spec_from_file_location("stageward_worker", package)
    assert spec
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    importlib.import_module("stageward_worker.script.watcher.start").start()


try:
    _start_watcher()
except Exception as error:
    sys.stderr.write(f"Stageward cannot watch this process, which runs on all the same: {error!r}\n")

sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
_own = sys.modules.pop(__name__)
if importlib.util.find_spec("sitecustomize"):
    importlib.import_module("sitecustomize")
else:
    sys.modules[__name__] = _own
