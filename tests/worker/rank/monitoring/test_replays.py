"""The replay check allows for rounding that builds up, and for nothing more."""

import pytest

from stageward_proto import control_pb2 as pb
from stageward_worker.rank.monitoring.replays import ReplayCheck, ReplayDiffers, tolerance_for


def first_mismatch(losses, precision="bf16", norms=None, counts=None):
    """Replays steps whose loss, norm and count were all 1, and returns the first that is found to differ."""
    steps = range(1, len(losses) + 1)
    recorded = {step: {"tokens": 1, "loss": 1.0, "grad_norm": 1.0} for step in steps}
    check = ReplayCheck(recorded, tolerance_for("cpu", precision))
    ones = [1] * len(losses)
    for step, loss, norm, count in zip(steps, losses, norms or ones, counts or ones, strict=True):
        try:
            check.check(pb.Commit(step=step, loss=loss, grad_norm=norm, count=count))
        except ReplayDiffers:
            return step
    return None


@pytest.mark.parametrize(
    ("losses", "precision", "step"),
    [
        ([1.009, 1.2, 1000], "bf16", 2),
        ([1.009, 1.05, 1.1, 1.15], "bf16", 4),
        ([1.000001, 1.00002, 1.0005, 1.01, 1.25], "full", 5),
        ([1, 1, 1.0001], "full", 3),
        ([1.001] * 50 + [2], "bf16", 51),
        ([1.001, 0.99, 1.04, 0.95] * 20, "bf16", None),
    ],
)
def test_the_tolerance_grows_only_so_far(losses, precision, step):
    assert first_mismatch(losses, precision) == step


def test_a_spike_in_the_norm_counts_only_while_the_weights_are_close():
    assert first_mismatch([1.001] * 3, norms=[1, 1, 3]) == 3
    assert first_mismatch([1] * 30, norms=[1] * 29 + [3]) == 30
    assert first_mismatch([1.001] * 30, norms=[1] * 29 + [3]) is None


def test_rounding_never_excuses_another_count():
    assert first_mismatch([1.009] * 3, counts=[1, 1, 1.05]) == 3
