"""Which of a rank's output becomes lines of the job's log."""

import pytest

from stageward_worker.agent.processes.rank_process import Lines

UP = "\x1b[A"


@pytest.mark.parametrize("block_bytes", [1, 1000])
@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("acc 52% | loss 0.3 |\nacc 53% | loss 0.2 |\n", ["acc 52% | loss 0.3 |", "acc 53% | loss 0.2 |"]),
        ("\r10%|# |\r50%|##|\ndone\r\n", ["50%|##|", "done"]),
        (f"\router\n\rinner 1{UP}\n\rinner 2{UP}\n\rinner 3\n", ["outer", "inner 3"]),
    ],
    ids=["lines that look like bars", "a bar", "a bar below another"],
)
def test_only_what_a_terminal_would_overwrite_is_left_out(output, expected, block_bytes):
    logged = []
    lines = Lines(logged.append)
    for start in range(0, len(output), block_bytes):
        lines.add(output.encode()[start : start + block_bytes])
    assert logged == expected
