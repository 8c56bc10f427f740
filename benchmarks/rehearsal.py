"""What the rehearsal adds to the demo's start, and the probe's peak memory against that of training.

python -m benchmarks.rehearsal [--rounds N]

No job can skip the rehearsal. So the peer is a commit from before it, run in turns with this checkout.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import ROOT

WITHOUT_REHEARSAL = "4479d77"
SOURCE_ROOTS = "core", "proto", "coordinator", "worker", "cli"
RUN = """
import json, sys, time
began = time.monotonic()
import yaml
from stageward_cli.local import local_cluster
job = yaml.safe_load(open("demo.yaml")) | {"steps": 1, "faults": [], "output": sys.argv[1]}
with local_cluster(2) as cluster:
    id = cluster.client.submit(job)["id"]
    while not (lines := cluster.client.metrics(id)):
        assert cluster.client.job(id)["state"] != "failed"
        time.sleep(0.1)
    start_s = time.monotonic() - began - lines[0]["seconds"]
    cluster.client.wait(id)
    print(json.dumps([start_s, lines[0]["peak_memory_mb"]]))
"""


def run(source):
    """Return the seconds from the command to the start of step 1, and the peak memory of a rank up to its end."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(source / root) for root in SOURCE_ROOTS)}
    with tempfile.TemporaryDirectory() as output:
        command = [sys.executable, "-c", RUN, output]
        return json.loads(subprocess.check_output(command, cwd=ROOT / "examples", env=environment))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", WITHOUT_REHEARSAL, *SOURCE_ROOTS], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        pairs = [(run(ROOT), run(Path(earlier))) for _ in range(1 + rounds)][1:]  # The first round fills the caches.
    for column, (what, unit) in enumerate([("start", "s"), ("peak memory", "MiB")]):
        ours, theirs = ([pair[side][column] for pair in pairs] for side in (0, 1))
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        print(
            f"{what}: {statistics.median(ratios):.3f} of that without ({min(ratios):.3f} to {max(ratios):.3f}), "
            f"{statistics.median(ours):.1f} against {statistics.median(theirs):.1f} {unit}"
        )
