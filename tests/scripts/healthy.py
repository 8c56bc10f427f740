"""Plain scripts that torchrun finishes, however much they look like hangs. The first argument names the function."""

import asyncio
import os
import subprocess
import sys
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
PAUSE_S = 4


def suspend(pid, seconds):
    subprocess.run(["sh", "-c", f"kill -STOP {pid}; sleep {seconds}; kill -CONT {pid}"], check=True)


def is_suspended():
    dist.barrier()
    if rank == 1:
        suspend(os.getpid(), 3)
    dist.barrier()


def answer_rank_0():
    dist.recv(torch.ones(1), 0)
    dist.send(torch.ones(1), 0)


def sends_from_an_event_loop():
    if rank == 1:
        answer_rank_0()
        return
    loop = asyncio.new_event_loop()
    loop.call_later(PAUSE_S, dist.send, torch.ones(1), 1)
    threading.Thread(target=loop.run_forever, daemon=True).start()
    dist.recv(torch.ones(1), 1)


def sends_from_an_installed_package():
    if rank == 1:
        answer_rank_0()
        return
    source = (
        "import time, torch\ndef run(seconds):\n    time.sleep(seconds)\n    torch.distributed.send(torch.ones(1), 1)"
    )
    package = {}
    exec(compile(source, "/lib/site-packages/courier.py", "exec"), package)
    threading.Thread(target=package["run"], args=[PAUSE_S]).start()
    dist.recv(torch.ones(1), 1)


def sends_from_a_callback():
    pair = dist.new_group([0, 2])
    if rank == 1:
        answer_rank_0()
        return
    if rank == 2:
        time.sleep(PAUSE_S)
    future = dist.all_reduce(torch.ones(1), group=pair, async_op=True).get_future()
    if rank == 0:
        future.then(lambda _: dist.send(torch.ones(1), 1))
        dist.recv(torch.ones(1), 1)
    future.wait()


def receives_out_of_order():
    """The large message goes to the receive from any rank, though it has the number of the small one's."""
    if rank == 0:
        dist.send(torch.ones(400), 1)
        time.sleep(PAUSE_S)
        dist.send(torch.ones(4), 1)
    else:
        large = dist.irecv(torch.ones(400))
        time.sleep(0.5)
        dist.recv(torch.ones(4), 0)
        large.wait()


def makes_groups_of_its_own():
    """Two pairs, which torch.distributed does not know of, and which have the same name."""
    store = dist.PrefixStore(f"pair-{rank // 2}", dist.distributed_c10d._get_default_store())
    pair = dist.ProcessGroupGloo(store, rank % 2, 2)
    time.sleep(2 * PAUSE_S * (rank % 2))
    pair.allreduce([torch.ones(4 if rank < 2 else 400)]).wait()


def outlasts_its_groups_time_out():
    """A group's time-out limits waits, and here nobody waits for longer than its own call allows."""
    brief = dist.new_group(timeout=timedelta(seconds=2))
    dist.barrier()
    time.sleep(3 * PAUSE_S * rank)
    options = dist.AllreduceOptions()
    options.timeout = timedelta(minutes=5)
    brief.allreduce([torch.ones(1)], options).wait()


def keeps_a_caught_error():
    """pytest does that for a test that is expected to fail. The process then takes a while to exit."""

    class Lingering:
        def __del__(self, sleep=time.sleep):
            sleep(2)

    try:
        raise ValueError("expected")
    except ValueError as error:
        sys.last_value = error
    sys.lingering = Lingering()


def works_until_told():
    """Rank 1 works until the file that the second argument names is there."""
    dist.barrier()
    print("ready", flush=True)
    while rank == 1 and not os.path.exists(sys.argv[2]):
        time.sleep(0.1)
    dist.barrier()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    globals()[sys.argv[1]]()
    dist.barrier()
    dist.destroy_process_group()
