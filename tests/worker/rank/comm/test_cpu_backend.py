from functools import cache, partial

import pytest

from stageward.errors import BadInput
from stageward_worker.rank.comm.host_group import interface_of
from tests.support.backend_contract import clauses, run_contract

outcomes = cache(partial(run_contract, "cpu"))


@pytest.mark.processes
@pytest.mark.parametrize(
    ("lockstep", "clause"),
    [
        pytest.param(mode, name, marks=[pytest.mark.full] * mode)
        for mode in (True, False)
        for name in clauses(lockstep=mode)
    ],
)
def test_the_contract_holds(lockstep, clause):
    """Jobs run outside lockstep, unless they set `allow_unsafe`."""
    assert outcomes(lockstep=lockstep)[clause] == ["", ""]


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.7", "localhost"])
def test_nccl_is_told_the_interface_of_the_nodes_address(host):
    assert interface_of(host) == "=lo"


def test_an_address_that_no_interface_has_is_refused_with_the_way_out():
    with pytest.raises(BadInput, match=r"its address 0\.0\.0\.0.*lo.*NCCL_SOCKET_IFNAME"):
        interface_of("0.0.0.0")
