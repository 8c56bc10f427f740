"""Stands in for `torch.profiler.profile`. Its trace has every call of the process, in order, and no times."""

import json
from pathlib import Path

from simulated_driver import holding_gil


class Profile:
    def __init__(self, **_):
        self._lines = []

    def start(self):
        holding_gil.sim_start_trace()

    def stop(self):
        self._lines = holding_gil.sim_stop_trace().decode().splitlines()

    def export_chrome_trace(self, path):
        events = []
        for number, line in enumerate(self._lines):
            category, stream, thread, name = line.split("\t")
            arguments = {"stream": int(stream), "correlation": number}
            events.append({"cat": category, "name": name, "tid": int(thread), "args": arguments})
        Path(path).write_text(json.dumps({"traceEvents": events}))
