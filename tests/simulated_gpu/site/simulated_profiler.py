"""Stands in for `torch.profiler.profile`, which needs CUPTI. Its trace has every call, in order, and no times."""

import ctypes
import json
from pathlib import Path

_driver = ctypes.PyDLL("libsim_driver.so")
_driver.sim_stop_trace.restype = ctypes.c_char_p


class Profile:
    def __init__(self, **_):
        self._lines = []

    def start(self):
        _driver.sim_start_trace()

    def stop(self):
        self._lines = _driver.sim_stop_trace().decode().splitlines()

    def export_chrome_trace(self, path):
        """Beside the events, the file lists every communicator that the process has made, with its config."""
        events = []
        communicators = []
        for number, line in enumerate(self._lines):
            category, stream, thread, name = line.split("\t")
            if category == "communicator":
                communicators.append(json.loads(name))
                continue
            arguments = {"stream": int(stream), "correlation": number}
            events.append({"cat": category, "name": name, "tid": int(thread), "args": arguments})
        Path(path).write_text(json.dumps({"traceEvents": events, "communicators": communicators}))
