import pytest

from tests.contract import CLAUSES, run_contract


@pytest.fixture(scope="module")
def outcomes():
    return run_contract("cpu")


@pytest.mark.parametrize("clause", CLAUSES)
def test_the_contract_holds(outcomes, clause):
    assert outcomes[clause] == ["", ""]


def test_the_cuda_back_end_imports_with_the_real_nccl4py():
    from stageward_worker.rank.backends import cuda, nccl

    assert cuda.Communicators is nccl.Communicators
    assert nccl.nccl.NCCLConfig(blocking=False).blocking is False
