"""On the simulated GPU, torch's NCCL back end gives right results, waits where a real one does, and has no findings."""

import subprocess
import sys

import pytest

from tests.simulated_gpu.findings import SIMULATED
from tests.simulated_gpu.programs import ras, results, waits  # noqa: F401
from tests.simulated_gpu.programs.registry import PROGRAMS, RANKS
from tests.support.harness import ROOT

pytestmark = [pytest.mark.skipif(not SIMULATED, reason="needs tests/simulated_gpu/run"), pytest.mark.processes]


@pytest.mark.parametrize("start", ["eager", pytest.param("lazy", marks=pytest.mark.full)])
def test_every_program_passes_on_every_rank(start):
    """An eager start gives `init_process_group` a `device_id`, and groups are then split from the default one."""
    command = [sys.executable, "-m", "tests.simulated_gpu.programs", start, *PROGRAMS]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (ran.returncode, sorted(ran.stdout.split())) == (0, sorted(list(PROGRAMS) * RANKS)), ran.stderr
