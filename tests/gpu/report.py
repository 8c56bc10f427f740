"""Runs the doctor, the demo, the drill and `tests/gpu` on this machine's GPU, and writes a short report.

python -m tests.gpu.report [--minutes 9] [--folder out/gpu-report]
"""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import time
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from tests.simulated_gpu.findings import SIMULATED
from tests.support.processes import STAGEWARD

PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-warnings"]
_GRACE_S = 15


def versions():
    import nccl.bindings.nccl

    def installed(name):
        try:
            return f"{name} {version(name)}"
        except PackageNotFoundError:
            return f"no {name}"

    return [
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" + ", and no hardware" * SIMULATED,
        f"Python {platform.python_version()}, torch {torch.__version__}, CUDA {torch.version.cuda}, "
        f"NCCL {nccl.bindings.nccl.get_version()}",
        ", ".join(map(installed, ("nccl4py", "cuda-core", "cuda-bindings", "transformers"))),
    ]


def doctor_lines(output):
    return [f"{finding['check']}: {finding['status']}. {finding['detail']}" for finding in json.loads(output)]


def drill_lines(output):
    score = json.loads(output)
    return [", ".join(f"{key} {value}" for key, value in score.items() if not isinstance(value, list | dict))]


def demo_lines(output):
    return [line for line in output.splitlines() if line.strip(" .")][-12:]


def pytest_lines(output):
    *lines, totals = output.splitlines()
    return [*(line for line in lines if line.startswith(("FAILED", "ERROR"))), totals]


def parts():
    """Each has a name, a command, what the report keeps of its output, and its share of the time that is left."""
    workers = min(4, max(2, len(os.sched_getaffinity(0)) // 4))
    return [
        ("The doctor", [*STAGEWARD, "doctor", "--json"], doctor_lines, 0.25),
        ("The demo", [*PYTEST, "-s", "-m", "full", "tests/gpu/test_demo.py"], demo_lines, 0.5),
        ("The drill", [*STAGEWARD, "drill", "--device", "cuda", "--faults", "6", "--json"], drill_lines, 0.4),
        ("The tests", [*PYTEST, "-n", str(workers), "tests/gpu"], pytest_lines, 1),
    ]


def run(command, log, limit_s):
    """The verdict, and the standard output. A command that overruns is interrupted, so that it can still sum up."""
    with log.open("w") as errors:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, start_new_session=True)
    verdict, output = None, ""
    for wait_s, then in ((limit_s - _GRACE_S, signal.SIGINT), (_GRACE_S, signal.SIGKILL)):
        try:
            output, _ = process.communicate(timeout=wait_s)
            break
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
            os.killpg(process.pid, then)
    with log.open("a") as file:
        file.write(output)
    return verdict or ("FAILED" if process.returncode else "passed"), output


def main(folder, minutes):
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU. With none, run: tests/simulated_gpu/run make test-gpu")
    deadline, verdicts = time.monotonic() + 60 * minutes, []
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "report.txt").open("w") as report:

        def section(title, lines):
            for file in (report, sys.stdout):
                print(title, *lines, sep="\n  ", file=file, flush=True)

        section("Versions", versions())
        for name, command, summary, share in parts():
            began, log = time.monotonic(), folder / f"{name.split()[-1]}.log"
            verdict, output = run(command, log, share * (deadline - began))
            try:
                lines = summary(output)
            except ValueError:
                lines = log.read_text().splitlines()[-5:]
            section(f"{name}: {verdict}, in {time.monotonic() - began:.0f} s", lines)
            verdicts.append(verdict)
    print(f"This report and the logs are in {folder}.")
    sys.exit(set(verdicts) != {"passed"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("out/gpu-report"))
    parser.add_argument("--minutes", type=float, default=9)
    main(**vars(parser.parse_args()))
