"""What the watcher makes of stacks, of errors and of the names in Flight Recorder."""

import socket
import sys
import threading
import time
import traceback
import weakref
from collections import Counter

import pytest
import torch

from stageward.gc_pause import gc_paused
from stageward_worker.script import warm
from stageward_worker.script.watcher.calls import Calls
from stageward_worker.script.watcher.endings import link_error
from stageward_worker.script.watcher.frames import phase_of, stack_from
from stageward_worker.script.watcher.groups import Groups
from stageward_worker.script.watcher.recorders.flight import plain_name
from stageward_worker.script.watcher.threads import Threads


def test_forms_of_a_collective_that_match_on_the_wire_have_one_name():
    names = ["nccl:_reduce_scatter_base", "nccl:reduce_scatter_tensor_coalesced", "nccl2:reduce_scatter"]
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


def test_only_an_error_of_torchs_own_connections_is_a_link_error():
    assert link_error("RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer")
    assert link_error("DistBackendError: NCCL error in: x.cpp, remote process exited or there was a network error")
    assert link_error("RuntimeError: NCCL communicator was aborted after a previous error")
    assert not link_error("ConnectionResetError: [Errno 104] Connection reset by peer")
    assert not link_error("DistNetworkError: The server socket has failed to listen. EADDRINUSE")


def test_a_look_keeps_none_of_the_scripts_tensors():
    threads, is_looked_at = Threads(Calls(Groups(pytest.fail, pytest.fail))), threading.Event()

    def look():
        threads.look(at_all=True)
        is_looked_at.set()

    def forward():
        activation = torch.ones(1)
        (watcher := threading.Thread(target=look)).start()
        is_looked_at.wait()
        watcher.join()
        return weakref.ref(activation)

    with gc_paused():
        assert forward()() is None


def test_a_rank_that_polls_for_the_store_stands_still_at_its_caller(monkeypatch):
    """If it seemed to move, it would be blamed for keeping the others waiting while rank 0 is still starting."""
    monkeypatch.setattr(warm, "_STORE_PATIENCE_S", 0.5)
    monkeypatch.setattr(warm, "_STORE_RETRY_S", 0)
    create_store = warm._awaiting_the_store(lambda *_: None)

    def script():
        create_store(*deaf.getsockname(), 1)

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        thread = threading.Thread(target=script)
        thread.start()
        innermost = Counter()
        while frame := sys._current_frames().get(thread.ident):
            if any(each.f_code.co_name == "create_connection" for each, _ in traceback.walk_stack(frame)):
                innermost[stack_from(frame)[0].function] += 1
            time.sleep(0)
    assert innermost.keys() == {"script"}
