import pytest
import torch

from stageward_worker.rank.monitoring.host_syncs import HostSyncCheck


@pytest.mark.parametrize(
    ("code", "syncs"),
    [
        ("x.sum().item()", True),
        ("1 if (x > 0).all() else 0", True),
        ("x[x > 0]", True),
        ("x.cpu()", True),
        ("x.to('cpu')", True),
        ("f'{x.mean():.2f}'", True),
        ("torch.tensor([1.0], device=x.device)", True),
        ("torch.arange(3).to(x.device)", True),
        ("torch.arange(3).to(x.device, non_blocking=True)", False),
        ("torch.arange(3, device=x.device) + x.to(torch.float64).to(x.device)", False),
        ("1 if torch.rand(()) < 0.5 else 0", False),
        ("x.where(x > 0, 0).view(x.shape[0], -1)[1:]", False),
    ],
)
def test_what_would_make_the_host_wait_is_found_on_the_cpu(code, syncs):
    x = torch.ones(3)
    with HostSyncCheck() as check:
        eval(compile(code, "train.py", "eval"), {"x": x, "torch": torch})
    assert list(check.warnings) == [("train.py", 1)] * syncs
