"""These need one GPU, real or simulated, which the ranks share. That shows correctness, hangs and aborts, not speed."""

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def _gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or tests/simulated_gpu/run")


@pytest.fixture
def jobs(jobs):
    jobs.device = "cuda"
    return jobs
