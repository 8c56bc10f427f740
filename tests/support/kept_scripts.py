"""Launches the scripts of `tests/scripts/kept.py`, beside the same script undisturbed under torchrun."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

from tests.support.harness import ROOT
from tests.support.processes import STAGEWARD

SCRIPT = ROOT / "tests/scripts/kept.py"


class Launched(NamedTuple):
    record: dict
    output: str

    @property
    def weights(self):
        return re.findall(r"weights (\w{64})", self.output)


class KeptScripts:
    def __init__(self, folder, **environment):
        self.folder = folder
        self.environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | environment

    def undisturbed(self, script, ranks=2):
        folder = self.folder / "undisturbed"
        folder.mkdir()
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
        ran = subprocess.run(
            [*command, SCRIPT, script], cwd=folder, env=self.environment, capture_output=True, text=True
        )
        assert ran.returncode == 0, ran.stderr
        return Launched({}, ran.stdout).weights

    @contextmanager
    def start(self, script, *flags, ranks=2, faults=None, **environment):
        command = [*STAGEWARD, "launch", "--json", f"--nproc-per-node={ranks}", *flags, SCRIPT, script]
        environment = self.environment | {"FAULTS": json.dumps(faults or {})} | environment
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=self.folder, env=environment, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    def finish(self, process):
        record, output = process.communicate()
        print(output)
        return Launched(json.loads(record or "{}"), output)

    def launch(self, *words, **options):
        with self.start(*words, **options) as process:
            return self.finish(process)

    def steps_begun_again(self, rank=0):
        """Return the first step of each attempt after the first, or of each launch."""
        steps = [int(line) for line in (self.folder / f"steps-{rank}").read_text().split()]
        return [step for earlier, step in pairwise(steps) if step <= earlier]

    def on_disk(self):
        return sorted(self.folder.glob(".stageward/kept/*/step-*"))
