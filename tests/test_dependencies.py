"""The dependencies fit each supported CUDA build of torch. Only the packages' metadata is fetched."""

import subprocess
import sys

import pytest
from packaging.version import Version

from tests.support.harness import ROOT
from tests.support.matrices import sampled

pytestmark = pytest.mark.processes


@pytest.mark.parametrize("torch", sampled(["2.11.0", "2.13.0"], every=2))
def test_they_resolve_beside_torch_and_the_oldest_cuda_bindings_that_it_takes(tmp_path, torch):
    (tmp_path / "beside.in").write_text(f"torch=={torch}\ncuda-bindings==13.0.3\n")
    target = ["--python-version=3.12", "--python-platform=x86_64-manylinux_2_28"]
    sources = ["--extra=huggingface", ROOT / "pyproject.toml", tmp_path / "beside.in"]
    command = [sys.executable, "-m", "uv", "pip", "compile", "--no-header", "--no-annotate", *target, *sources]
    pins = dict(line.split("==") for line in subprocess.check_output(command, text=True).splitlines())
    assert "nvidia-nccl-cu13" in pins
    # Later ones resolve too, since only an extra of theirs names the bindings that they need, and then fail to import.
    assert Version(pins["cuda-core"]) < Version("1.3")
