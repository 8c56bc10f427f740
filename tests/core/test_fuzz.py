import subprocess
import sys

import pytest

from tests.support.harness import ROOT


@pytest.mark.processes
@pytest.mark.timeout(900)
@pytest.mark.parametrize("rounds", [500, pytest.param(20_000, marks=pytest.mark.full)])
def test_each_input_to_our_parsers_gives_a_result_or_a_refusal(rounds):
    command = [sys.executable, "-m", "tests.core.fuzz", str(rounds)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.stderr, result.returncode) == ("", 0)
