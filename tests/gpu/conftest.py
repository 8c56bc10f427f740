"""These need one GPU, which the ranks share. That shows correctness, hangs and aborts, and nothing about speed."""

import os

import pytest
import torch

from stageward_cli.local import local_cluster
from tests.harness import Jobs


@pytest.fixture(scope="session", autouse=True)
def _gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def gpu_cluster(_gpu, _private_environment):
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with local_cluster(slots=8 + torch.cuda.device_count()) as cluster:
        yield cluster


@pytest.fixture
def jobs(gpu_cluster, tmp_path):
    jobs = Jobs(gpu_cluster.client, tmp_path, device="cuda")
    yield jobs
    jobs.clean_up()
