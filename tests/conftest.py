import gc
import os
import sys

import pytest
import torch

from stageward_cli.local import local_cluster
from stageward_cli.main import allow_many_sockets
from tests.support.harness import Jobs, wait_until
from tests.support.processes import Daemons, RedisServer

pytest_plugins = ["tests.simulated_gpu.findings", "tests.support.process_marks"]

torch.set_num_threads(1)
allow_many_sockets()


def pytest_addoption(parser):
    usual = "cuda" if torch.cuda.is_available() else "cpu"
    parser.addoption("--device", choices=("cpu", "cuda"), default=usual, help="The back end of the tests' jobs.")


def pytest_collection_finish():
    gc.freeze()  # Each collection of garbage would spend a second on what the tests have imported.


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory):
    """Tests neither read nor leave anything in the user's own state."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("STAGEWARD_")]:
            patch.delenv(name)
        from huggingface_hub import constants

        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("STAGEWARD_STATE", str(tmp_path_factory.mktemp("state")))
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # For equal bits on a real GPU.
        yield


@pytest.fixture(scope="session")
def cluster(_private_environment):
    """A real coordinator and agent, shared so that torch loads once."""
    with local_cluster(slots=8) as cluster:
        wait_until(cluster.client.nodes)
        yield cluster


@pytest.fixture
def jobs(cluster, tmp_path, pytestconfig):
    jobs = Jobs(cluster.client, tmp_path, pytestconfig.getoption("device"))
    yield jobs
    cluster.check()
    jobs.clean_up()


@pytest.fixture
def daemons(tmp_path):
    daemons = Daemons(tmp_path)
    yield daemons
    daemons.end_all()


@pytest.fixture
def redis_server(tmp_path):
    server = RedisServer(tmp_path)
    server.start()
    yield server
    server.kill()


@pytest.fixture
def remote(daemons, tmp_path):
    """Jobs on the test's own daemons."""
    (tmp_path / "remote").mkdir()
    return Jobs(daemons.client, tmp_path / "remote")


@pytest.fixture(autouse=True)
def _compiler_is_on():
    """Ranks that a test runs as threads switch it off and on for the whole process, and may leave it off."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.set_stance("default")
