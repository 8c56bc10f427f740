"""`stageward launch` against torchrun, on the same plain script: the cost of watching, a restart, and naming a culprit.

python -m benchmarks.scripts [--rounds N] [cost] [restart] [culprit]

Step times vary more between rounds than between the launchers, so processor time is the better measure of what
watching costs. torchrun names no culprit, because `torchfrtrace` fails on gloo's dumps.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from benchmarks.harness import ROOT
from benchmarks.recovery import kill_and_time

OURS, PEER = ["stageward_cli", "launch", "--json"], ["torch.distributed.run", "--local-addr=127.0.0.1"]


@contextmanager
def launched(launcher, work, *flags, ranks=2):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    # The peer's own store keeps the keys of earlier attempts, on which gloo trips at a restart.
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    where = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", f"--nproc-per-node={ranks}"]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", *launcher, *where, *flags, ROOT / "benchmarks/plain_script.py", work, folder]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            try:
                yield process, Path(folder)
            finally:
                process.terminate()


def measured(launcher, work):
    with launched(launcher, work) as (process, folder):
        assert process.wait() == 0
        return json.loads((folder / "result-0.json").read_text())


def cost(rounds):
    for work in ("ddp", "fsdp", "pipelined"):
        ours, theirs = [], []
        for round in range(rounds):
            for launcher, results in [(OURS, ours), (PEER, theirs)][:: -1 if round % 2 else 1]:
                results.append(measured(launcher, work))
        ratios = sorted(mine["step_s"] / peers["step_s"] for mine, peers in zip(ours, theirs, strict=True))

        def median(results, key):
            return statistics.median(result[key] for result in results)

        print(
            f"{work}: a step of {median(theirs, 'step_s') * 1000:.1f} ms takes {statistics.median(ratios):.3f} of "
            f"torchrun's time ({ratios[0]:.3f} to {ratios[-1]:.3f}). Of one core, the watcher's thread uses "
            f"{median(ours, 'threads'):.2%}, and the launcher {median(ours, 'launcher'):.2%} against torchrun's "
            f"{median(theirs, 'launcher'):.2%}. The hooks take {median(ours, 'hooks'):.2%} of a step."
        )


def restart(rounds):
    def seconds(launcher):
        with launched(launcher, "note_steps", "--max-restarts=1") as (_, folder):
            return kill_and_time(folder)

    ours, theirs = map(statistics.median, zip(*((seconds(OURS), seconds(PEER)) for _ in range(rounds)), strict=True))
    print(f"SIGKILL to the next finished step: {ours:.2f} s, torchrun {theirs:.2f} s, {theirs / ours:.1f} times sooner")


def culprit(rounds):
    def began(folder):
        return max(float(path.read_text()) for path in folder.glob("began-*"))

    ours, theirs = [], []
    for _ in range(rounds):
        with launched(OURS, "mismatch", ranks=3) as (process, folder):
            (incident,) = json.loads(process.stdout.read())["incidents"]
            assert incident["rank"] == 1
            ours.append(datetime.fromisoformat(incident["detected_at"]).timestamp() - began(folder))
        with launched(PEER, "mismatch", ranks=3) as (process, folder):
            process.wait()
            analysis = [Path(sys.executable).with_name("torchfrtrace"), folder / "dumps", "--prefix", "rank_"]
            said = subprocess.run(analysis, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
            theirs.append(time.time() - began(folder))
    print(
        f"From a mismatch to its culprit: {statistics.median(ours):.1f} s. torchrun, with its group's time-out cut to "
        f"10 s, and then torchfrtrace: {statistics.median(theirs):.1f} s. That ended by saying:\n{said[-600:]}"
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cost, restart, culprit)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments.rounds)
