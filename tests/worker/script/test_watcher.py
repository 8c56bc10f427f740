"""What the watcher makes of stacks and of Flight Recorder's entries. NCCL's are written as its source writes them."""

import sys

import pytest
import torch

from stageward_worker.script.watcher.calls import Call, Calls
from stageward_worker.script.watcher.endings import link_error
from stageward_worker.script.watcher.frames import phase_of, stack_from
from stageward_worker.script.watcher.ops import all_ops, plain_name
from stageward_worker.script.watcher.waits import ThreadState, find_waits


def entry(name, state, collective=0, p2p=0):
    return {
        "profiling_name": f"nccl:{name}",
        "process_group": ["0", "default_pg"],
        "collective_seq_id": collective,
        "p2p_seq_id": p2p,
        "is_p2p": bool(p2p),
        "state": state,
        "retired": False,
        "time_created_ns": 1,
        "time_discovered_started_ns": int(state != "scheduled"),
        "input_sizes": [[2, 3]],
        "input_dtypes": ["BFloat16"],
    }


@pytest.fixture
def calls():
    calls = Calls(pytest.fail)
    calls.groups = {"0": ([4, 5, 6], "")}
    return calls


class Probe:
    """Stands in for a tensor, and keeps its caller's stack."""

    def __getattr__(self, name):
        return lambda: stack_from(sys._getframe(1))


def waits(calls, entries, stack, *, is_asleep=False, call=None):
    ops, may_act = find_waits([ThreadState(stack, call, is_asleep, False)], calls, all_ops(calls, {"nccl": entries}))
    return [(op["name"], op["number"], op.get("peer")) for op in ops], may_act


COLLECTIVES = [entry("all_reduce", "completed", 1), entry("_all_gather_base", "started", 2)] + [
    entry("broadcast", "scheduled", number) for number in (3, 4)
]


def test_on_nccl_only_what_the_gpu_has_reached_is_under_way(calls):
    ops = [(op["name"], op["state"], op["bytes"]) for op in all_ops(calls, {"nccl": COLLECTIVES}) if "number" in op]
    assert ops == [("all_reduce", "DONE", 12), ("all_gather", "PENDING", 12), ("broadcast", "QUEUED", 12)]


def test_on_nccl_a_host_waits_when_it_needs_a_value_and_not_when_it_does_something_else(calls):
    gathering = [("all_gather", 2, None)]
    assert waits(calls, COLLECTIVES, Probe().item()) == (gathering, False)
    assert waits(calls, COLLECTIVES, Probe().matmul()) == (gathering, True)
    assert waits(calls, COLLECTIVES, Probe().sleep(), is_asleep=True) == ([], True)
    assert waits(calls, COLLECTIVES[:1], Probe().item())[0] == []
    calls.unwaited[work := Probe()] = Call("0", "allreduce")
    assert waits(calls, COLLECTIVES, work.item()) == (gathering, True)


def test_on_nccl_a_batch_of_transfers_is_as_far_as_its_coalesced_entry_and_peers_come_from_the_calls(calls):
    for method, peer, number in (("send", 2, 1), ("send", 2, 2), ("recv", 1, 1), ("recv", 1, 2)):
        form = torch.float32, (4,), 16
        calls.on_gpu["0"].append(Call("0", method, peer, number=number, form=form, on_gpu=True, is_issued=True))
    entries = [entry("send 0->1", "completed", p2p=1)]
    entries += [entry(name, "scheduled", p2p=2) for name in ("send 0->2", "recv 0<-1")]
    entries += [entry("coalesced", "started", p2p=2), entry("recv 0<-1", "scheduled", p2p=3)]
    assert waits(calls, entries, Probe().cpu()) == ([("send", 2, 6), ("recv", 1, 5)], False)


def test_on_nccl_a_first_collective_waits_inside_its_call_before_it_has_an_entry(calls):
    assert waits(calls, [], Probe().anything(), call=Call("0", "allreduce")) == ([("all_reduce", 1, None)], False)


def test_forms_of_a_collective_that_match_on_the_wire_have_one_name():
    names = ["nccl:_reduce_scatter_base", "nccl:reduce_scatter_tensor_coalesced", "gloo:reduce_scatter"]
    assert set(map(plain_name, names)) == {"reduce_scatter"}
    assert list(map(plain_name, ["nccl:all_reduce_barrier", "allgather", "alltoall_base", "nccl:coalesced"])) == [
        *("barrier", "all_gather", "all_to_all", "coalesced")
    ]


def phase_here():
    return phase_of(stack_from(sys._getframe(1))[:1])


@pytest.mark.parametrize(
    ("name", "phase"),
    [
        *((name, "evaluating") for name in ("evaluate", "run_validation", "test", "val_epoch", "generate")),
        *((name, "saving a checkpoint") for name in ("save", "_save_checkpoint", "write_ckpt", "checkpoint")),
        *((name, "training") for name in ("main", "train_and_evaluate", "test_hang", "load_checkpoint", "interval")),
    ],
)
def test_a_functions_name_tells_its_phase(name, phase):
    assert phase_of((stack_from(sys._getframe())[0]._replace(function=name),)) == phase


def test_without_names_only_what_is_sure_tells_the_phase():
    def save():
        return stack_from(sys._getframe())[:1]

    assert (phase_of(save()), phase_of(save(), by_names=False)) == ("saving a checkpoint", "training")


def test_a_block_without_gradients_is_a_phase_of_its_own():
    with torch.inference_mode():
        assert phase_here() == "evaluating"
    assert phase_here() == "training"


def test_only_an_error_of_torchs_own_connections_is_an_echo():
    assert link_error("RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer")
    assert link_error("DistBackendError: NCCL error in: x.cpp, remote process exited or there was a network error")
    assert not link_error("ConnectionResetError: [Errno 104] Connection reset by peer")
    assert not link_error("DistNetworkError: The server socket has failed to listen. EADDRINUSE")
