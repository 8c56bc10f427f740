"""Feeds one of our parsers seeded mutations of good input, in a process with little memory and time for each.

python -m tests.core.fuzz ROUNDS
"""

import json
import os
import random
import resource
import signal
import socket
import struct
import sys
import tempfile
from contextlib import suppress
from multiprocessing.connection import Connection

from stageward.errors import BadInput
from stageward.plans.ops import parse_op
from stageward.plans.schedule_csv import parse_schedule_csv
from stageward.spec.overrides import with_overrides
from stageward.spec.script_job import parse_job
from stageward_cli.launch.flags import read_flags
from stageward_worker.snapshots.transfer import PeerConnection

JOB = {"steps": 1, "workload": {"python": "a.py:A"}, "pipeline": {"ranks": 2}}
HARD = [*"\0\n\r\t ,;:=.-[]{}()&*!%@\"'\\#|>٣²é\ufeff\udc80", "9" * 30, "9" * 5000, "1e999", "nan", "-1", "[" * 3000]
HARD += ["a." * 2000, "&a [*a]", "!!binary ", "!!set ", "!!int ", "!!bool ", "2026-13-45", "0x", "${", "<<: ", "? "]


def frame(text):
    """A snapshot's message, as the other end hears it. Its refusal is an `OSError`."""
    ours, theirs = socket.socketpair()
    connection, data = object.__new__(PeerConnection), text.encode(errors="surrogateescape")
    with theirs:
        theirs.sendall(data if len(data) % 5 == 0 else struct.pack("!i", len(data)) + data)
    with Connection(ours.detach()) as connection._messages, suppress(OSError):
        connection.hear()


PARSERS = [
    (parse_op, ["0F0", "12SEND_B3", "3W11"]),
    (
        lambda text: parse_schedule_csv(text.encode(errors="surrogateescape")),
        ["0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n", "0F0;(0F1;0B0)OVERLAP_F_B;0I1;0W1\r\n"],
    ),
    (
        lambda text: parse_job(with_overrides(JOB, [text])),
        ["timeouts.compute_s=10", "env.A=b", "faults=[{kind: one_queue, rank: 1}]", "workload.args.a.b=[1, 2]"],
    ),
    (
        lambda text: read_flags(text.split(" ")),
        [
            "--nproc-per-node 2 --max-restarts=3 --tee 0:1,1:2 --local-ranks-filter 0,1 --set name=a train.py -x",
            "--nnodes 2:2 --node-rank 1 --master-addr 127.0.0.1 --master-port 1234 --monitor-interval 0.1 -m a.b",
            "--nnodes=2 --rdzv-backend c10d --rdzv-endpoint [::1]:1 --rdzv-conf a=1,join_timeout=5 --rdzv-id x t.py",
        ],
    ),
    (frame, [json.dumps(["job", 1, 2, 3, 4, 5]), "true"]),
]


def mutated(text, pick):
    for _ in range(pick.randint(1, 3)):
        start = pick.randint(0, len(text))
        end = min(len(text), start + pick.choice((0, 0, 1, 4)))
        text = (
            text[:start]
            + pick.choice([pick.choice(HARD), pick.choice(HARD), "", text[end // 2 : end] * 3])
            + text[end:]
        )
    return text


def too_slow(*_):
    raise RuntimeError("It took more than two seconds of processor time.")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    signal.signal(signal.SIGPROF, too_slow)
    failures = {}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        open("train.py", "w").close()
        for seed in range(int(sys.argv[1])):
            for number, (parse, examples) in enumerate(PARSERS):
                text = mutated((pick := random.Random(seed)).choice(examples), pick)
                signal.setitimer(signal.ITIMER_PROF, 2)
                try:
                    parse(text)
                except BadInput:
                    pass
                except (Exception, SystemExit) as error:
                    failures.setdefault((number, type(error), str(error)[:20]), f"{text!r:.150}: {error!r:.150}")
    signal.setitimer(signal.ITIMER_PROF, 0)
    sys.exit("\n".join(failures.values()) or None)
