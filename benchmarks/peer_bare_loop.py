"""One of two ranks in a 1F1B loop that is written by hand: the same compute and the same sends, and nothing else.

It sends over gloo, or with `BARE_SOCKETS` over a TCP connection of its own, as Stageward's CPU back end does.
"""

import json
import os
import socket
import sys
import time
from collections import deque
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.peer_pipelining import build_stage, connect, write_metrics
from stageward.spec.job import Job
from stageward_worker.workloads.loading import load_workload


def over_gloo(peer):
    under_way = deque(maxlen=8)  # gloo drops a message whose handle is dropped.
    return lambda tensor: under_way.append(dist.isend(tensor, peer)), lambda tensor: dist.recv(tensor, peer)


def over_a_socket(peer):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        dist.broadcast_object_list(address := [listener.getsockname()], 0)
        connection = listener.accept()[0] if peer else socket.create_connection(address[0])
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return lambda t: connection.sendall(t.numpy()), lambda t: connection.recv_into(t.numpy(), 0, socket.MSG_WAITALL)


def main(folder):
    job = Job.parse(json.loads((folder / "job.json").read_text()))
    rank, _, device = connect("cpu")
    workload, count = load_workload(job), job.pipeline.microbatches
    module = build_stage(job, workload, rank)
    optimizer = workload.optimizer(dict(module.named_parameters()))
    send, receive = (over_a_socket if os.environ.get("BARE_SOCKETS") else over_gloo)(1 - rank)

    def first_rank(step):
        outputs = deque()
        for index in range(count + 1):
            if index < count:
                outputs.append(module(workload.microbatch(step, index)[0]))
                send(outputs[-1].detach())
            if index:
                receive(gradient := torch.empty_like(outputs[0]))
                outputs.popleft().backward(gradient)

    def second_rank(step):
        total = 0
        for index in range(count):
            inputs, target = workload.microbatch(step, index)
            receive(hidden := torch.empty_like(inputs))
            loss, terms, _ = workload.loss(module(hidden.requires_grad_()), target)
            (loss := loss / (terms * count)).backward()
            send(hidden.grad)
            total += loss.detach()
        total.item()

    ends = [time.perf_counter()]
    for step in range(1, job.steps + 1):
        (second_rank if rank else first_rank)(step)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    write_metrics(folder, ends, device)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
