"""The part of `stageward doctor` that needs torch. It adds a line of JSON for each check to the file named.

Like the fork server, this one never starts CUDA itself: it forks the processes that do.
"""

import json
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist
from torch.torch_version import TorchVersion

from stageward.errors import BadInput
from stageward.streams import DEFAULT_STREAM
from stageward_proto import control_pb2 as pb
from stageward_worker import private_torch
from stageward_worker.rank.comm.backends.base import Backend, Task
from stageward_worker.rank.comm.cancellation import Cancellation
from stageward_worker.rank.comm.devices import choose_device, configure_nccl, open_backend
from stageward_worker.rank.comm.host_group import HostGroup, Rendezvous
from stageward_worker.rank.monitoring.progress import Progress

_FORK = multiprocessing.get_context("fork")
_HOST = "127.0.0.1"
_ANSWER_TIMEOUT_S = 40
_TICKS = 30
_TICK_CYCLES = 200_000_000  # About a tenth of a second.
_MAX_LAUNCHES = 100_000
_BLOCKED_S = 0.3

# The checks of a hang in their order, each with what it means if it gets no answer.
_HANG_CHECKS = {
    "NCCL": "Two ranks could not connect. Run this again with NCCL_DEBUG=WARN.",
    "counters": "A rank froze along with the driver, so a hung transfer would be taken for hung compute.",
    "abort": "NCCL's abort did not return, so each reroute would have to replace ranks.",
}


def main() -> None:
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Counts GPUs without starting CUDA.
    _check_torch()
    if not torch.cuda.is_available():
        cause = "it finds none" if torch.version.cuda else "this build of torch has no CUDA"
        _tell("GPUs", "warning", f"Jobs run on the CPU, as {cause}.")
        _tell("NCCL", "warning", "Not checked without a GPU.")
    elif _check_gpus():
        _check_a_hang()


def _tell(check: str, status: str, detail: str) -> None:
    with open(sys.argv[1], "a") as findings:  # Standard output is no good for this, as NCCL prints there too.
        print(json.dumps([check, status, detail]), file=findings)


def _check_torch() -> None:
    has_gloo = dist.is_available() and dist.is_gloo_available()
    if not (TorchVersion(torch.__version__) >= "2.11" and has_gloo):
        _tell("torch", "failed", f"{torch.__version__}; it takes 2.11 or later, with gloo.")
        return
    with _forked(_try_private_parts, 1) as (child,):
        _tell("torch", *_answer(child, f"{torch.__version__} hung or died while its private parts were tried."))


def _try_private_parts(_: int, parent: Connection) -> None:
    try:
        private_torch.try_all()
    except BadInput as refusal:
        parent.send(("failed", str(refusal)))
        return
    warnings = private_torch.warnings_about_torch()
    if warnings:
        parent.send(("warning", " ".join(warnings)))
    else:
        parent.send(("ok", f"{torch.__version__}."))


def _check_gpus() -> bool:
    count = torch.cuda.device_count()
    with _forked(_run_a_kernel, count) as children:
        answers = [_answer(child, "It hung or died. Look at nvidia-smi.") for child in children]
    for index, (status, detail) in enumerate(answers):
        if status != "ok":
            _tell("fork", status, f"A forked rank could not run a kernel on GPU {index}. {detail}")
            return False
    _, gpu_name = answers[0]
    _tell("GPUs", "ok", f"{count} x {gpu_name}; a kernel ran on each.")
    _tell("fork", "ok", "A rank that is forked with torch loaded can start CUDA.")
    return True


def _run_a_kernel(index: int, parent: Connection) -> None:
    torch.ones(1, device=choose_device("cuda", index)).add_(1).item()
    parent.send(("ok", torch.cuda.get_device_name()))


def _check_a_hang() -> None:
    """Rank 1 waits for a message that rank 0 never sends, and launches kernels behind it until the driver blocks."""
    private_torch.sleep_kernels.try_out()
    if not private_torch.sleep_kernels.holds:
        _tell("NCCL", "warning", private_torch.sleep_kernels.complaint())
        return
    addresses = _FORK.SimpleQueue()
    abort = _FORK.Event()

    def run_rank(rank: int, parent: Connection) -> None:
        if rank == 0:
            rendezvous = Rendezvous(_HOST)  # It serves for as long as this variable holds it.
            address = rendezvous.address
            addresses.put(address)
        else:
            address = addresses.get()
        cancellation = Cancellation()
        backend = _connect(rank, address, cancellation)
        wire = backend.wire("the link", 0, 1)
        if rank == 1:
            parent.send(("ok", "Two ranks connected, and a message went from one to the other."))
            _hang(backend, cancellation, wire.receive, abort.set, parent)
        else:
            abort.wait()
            cancellation.cancel()

    with _forked(run_rank, 2) as (_, receiver):
        _tell_answers(receiver, _HANG_CHECKS)


def _connect(rank: int, rendezvous: str, cancellation: Cancellation) -> Backend:
    configure_nccl(_HOST)
    if torch.cuda.device_count() == 1:
        os.environ["NCCL_HOSTID"] = f"checkup-{rank}"  # NCCL refuses two ranks of one host on the same GPU.
    order = pb.Order(rendezvous=rendezvous)
    progress = Progress(order)
    hosts = HostGroup(rank, 2, _HOST, order, progress, cancellation)
    return open_backend(choose_device("cuda", rank), hosts, progress, cancellation, lockstep=False)


def _hang(
    backend: Backend,
    cancellation: Cancellation,
    receive: Callable[[Any], None],
    abort_peer: Callable[[], None],
    parent: Connection,
) -> None:
    """Hang a receive, block the driver behind it, and answer the `counters` and `abort` checks.

    The ticks are sleep kernels on another stream. If a second thread sees them finish while the count of launches
    stands still, then progress can be read while the driver is blocked.
    """
    data = torch.zeros(1, device=backend.device).add_(1)
    ticks = [backend.aside("ticks", private_torch.sleep_kernel(_TICK_CYCLES), lambda _: None) for _ in range(_TICKS)]
    launches = 0
    aborted_at = 0.0

    def has_finished(tick: Task) -> bool:
        _, finished = tick.query()
        return finished

    def watch() -> None:
        nonlocal aborted_at
        launches_seen = -1
        while launches != launches_seen:
            launches_seen = launches
            time.sleep(_BLOCKED_S)
        had_ticks_left = not has_finished(ticks[-1])
        while not has_finished(ticks[-1]):
            time.sleep(_BLOCKED_S)
        stayed_blocked = launches == launches_seen and launches_seen < _MAX_LAUNCHES
        if stayed_blocked and had_ticks_left:
            parent.send(("ok", "A stream's progress could be read while a launch was blocked in the driver."))
        else:
            parent.send(("warning", "Not checked, as the driver did not stay blocked."))
        aborted_at = time.monotonic()
        abort_peer()
        cancellation.cancel()

    backend.launch(DEFAULT_STREAM, lambda: receive(data))
    watcher = threading.Thread(target=watch)
    watcher.start()
    while launches < _MAX_LAUNCHES and not cancellation.cancelled:
        data.add_(1)
        launches += 1
    watcher.join()
    torch.cuda.synchronize()
    data.add_(1).item()
    parent.send(("ok", f"A hung receive was aborted in {time.monotonic() - aborted_at:.2f} s, and the GPU works on."))


def _tell_answers(child: Connection, checks: Mapping[str, str]) -> None:
    for check, detail_if_silent in checks.items():
        status, detail = _answer(child, detail_if_silent)
        _tell(check, status, detail)
        if status == "failed":
            return


def _answer(child: Connection, detail_if_silent: str) -> tuple[str, str]:
    """Return a child's next status and detail. If it dies or does not answer, the status is "failed"."""
    with suppress(EOFError):
        if wait([child], _ANSWER_TIMEOUT_S):
            status, detail = child.recv()
            return status, detail
    return "failed", detail_if_silent


@contextmanager
def _forked(work: Callable[[int, Connection], None], count: int) -> Iterator[list[Connection]]:
    """Run `work` in `count` forked processes, and kill them on exit.

    Each gets its index, and a pipe for its answers. An exception is sent as a failed answer.
    """

    def run(index: int, parent: Connection) -> None:
        try:
            work(index, parent)
        except Exception as error:
            parent.send(("failed", f"{type(error).__name__}: {error}".partition("\n")[0]))
        threading.Event().wait()  # Stay alive, as the other processes may still need this one.

    processes = []
    pipes = []
    try:
        for index in range(count):
            reader, writer = _FORK.Pipe(duplex=False)
            with writer:
                process = _FORK.Process(target=run, args=(index, writer))
                process.start()
            processes.append(process)
            pipes.append(reader)
        yield pipes
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    main()
