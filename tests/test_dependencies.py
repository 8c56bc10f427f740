"""The declared dependencies: they fit each supported build of torch, and their oldest and newest versions work."""

import os
import subprocess
import sys
import tomllib
from importlib.metadata import version

import pytest
from packaging.version import Version

from tests.support.harness import ROOT
from tests.support.matrices import sampled

pytestmark = pytest.mark.processes
NEWEST_PYTHON = "3.14"


@pytest.mark.parametrize("torch", sampled(["2.11.0", "2.13.0"], every=2))
def test_they_resolve_beside_torch_and_the_oldest_cuda_bindings_that_it_takes(tmp_path, torch):
    """Only the packages' metadata is fetched."""
    (tmp_path / "beside.in").write_text(f"torch=={torch}\ncuda-bindings==13.0.3\n")
    target = ["--python-version=3.12", "--python-platform=x86_64-manylinux_2_28"]
    sources = ["--extra=huggingface", ROOT / "pyproject.toml", tmp_path / "beside.in"]
    command = [sys.executable, "-m", "uv", "pip", "compile", "--no-header", "--no-annotate", *target, *sources]
    pins = dict(line.split("==") for line in subprocess.check_output(command, text=True).splitlines())
    assert "nvidia-nccl-cu13" in pins
    # Later ones resolve too, since only an extra of theirs names the bindings that they need, and then fail to import.
    assert Version(pins["cuda-core"]) < Version("1.3")


def uv(*words):
    subprocess.run([sys.executable, "-m", "uv", *words], check=True)


def assert_the_demo_works(venv, folder):
    def stageward(*words):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.run(
            [venv / "bin/stageward", *words], cwd=folder, env=environment, capture_output=True, text=True
        )

    for words in (["--help"], ["coordinator", "--help"], ["plan", "--ranks", "2", "--microbatches", "4"]):
        assert (shown := stageward(*words)).returncode == 0, shown.stderr
    assert (demo := stageward("run", ROOT / "examples/demo.yaml", "--set", f"output={folder}/out")).returncode == 0, (
        demo.stderr
    )
    assert "Rerouted the receives" in demo.stdout + demo.stderr
    assert "Collective mismatch" in stageward("launch", "--nproc-per-node", "3", ROOT / "examples/hangs.py").stderr


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_the_lowest_declared_versions_run_the_demo(tmp_path):
    """torch alone stays at the version that the other tests have, as its oldest build for the CPU is not on PyPI."""
    subprocess.run([sys.executable, "-m", "venv", venv := tmp_path / "venv"], check=True)
    subprocess.run([venv / "bin/pip", "install", "-qq", f"torch=={Version(version('torch')).public}"], check=True)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = [*project["dependencies"], *project["optional-dependencies"]["huggingface"]]
    lowest = [each.replace(">=", "==") for each in declared if not each.startswith("torch")]
    subprocess.run([venv / "bin/pip", "install", "-qq", "--only-binary=:all:", *lowest, ROOT], check=True)
    assert_the_demo_works(venv, tmp_path)


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_the_newest_python_runs_the_demo(tmp_path):
    """uv fetches that Python if none is on the path, and several GB for torch."""
    uv("venv", "--python", NEWEST_PYTHON, venv := tmp_path / "venv")
    uv("pip", "install", "--python", venv, f"{ROOT}[huggingface]")
    assert_the_demo_works(venv, tmp_path)
