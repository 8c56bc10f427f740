"""Real daemons for tests, each ended by its own handle."""

import itertools
import os
import random
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import redis

from stageward_cli.client import Away, Client
from tests.support.harness import wait_until

STAGEWARD = [sys.executable, "-m", "stageward_cli"]
TOKEN = "token-of-the-tests"


def stageward(*words, **options):
    return subprocess.run([*STAGEWARD, *map(str, words)], capture_output=True, text=True, timeout=200, **options)


def _ports():
    """These lie below those that the kernel hands out, and each of pytest's workers has its own."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % 16
    own = list(range(12_000 + worker * 1000, 13_000 + worker * 1000))
    random.SystemRandom().shuffle(own)
    return itertools.cycle(own)


_PORTS = _ports()


def free_port():
    """Nothing else takes it before the test listens on it."""
    while True:
        port = next(_PORTS)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def all_gone(processes):
    def gone(process):
        with suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(gone, processes))


def answers(call):
    """The call's result, or None while the coordinator is away."""
    with suppress(Away):
        return call()


class Daemons:
    def __init__(self, folder):
        self.folder, self.processes = folder, []
        self.http, self.grpc = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
        self.environment = os.environ | {
            "STAGEWARD_TOKEN": TOKEN,
            "STAGEWARD_ADDRESS": self.http,
            "STAGEWARD_STATE": str(folder / "state"),
        }
        self.client = Client(self.http, TOKEN)

    def start(self, *words, prefix=()):
        return self.spawn([*prefix, *STAGEWARD, *map(str, words)], self.environment, self.folder)

    def spawn(self, command, environment, folder):
        log = self.folder / f"daemon-{len(self.processes)}.log"
        with log.open("w") as file:
            process = subprocess.Popen(command, env=environment, stdout=file, stderr=file, cwd=folder)
        process.log = log
        self.processes.append(process)
        return process

    def coordinator(self, *flags):
        process = self.start("coordinator", "--http", self.http, "--grpc", self.grpc, *flags)
        wait_until(lambda: answers(self.client.nodes) is not None)
        return process

    def agents(self, *flags, **slots):
        agents = {
            name: self.start("worker", "--coordinator", self.grpc, "--name", name, "--slots", count, *flags)
            for name, count in slots.items()
        }
        self.until_ready(*slots)
        return agents

    def until_ready(self, *names):
        wait_until(lambda: {n["name"] for n in answers(self.client.nodes) or () if n["state"] == "ready"} >= set(names))

    def cli(self, *words):
        return stageward(*words, env=self.environment)

    def end_all(self):
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):
                if process.poll() is None:
                    for child in psutil.Process(process.pid).children(recursive=True):
                        child.resume()
            process.kill()
            process.wait()
            print(f"--- {process.args}\n{process.log.read_text()}")


class RedisServer:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def start(self):
        durable = ["--appendonly", "yes", "--appendfsync", "always", "--dir", self.folder]
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), *durable]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_until(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        with suppress(redis.RedisError), redis.Redis.from_url(self.url) as client:
            return client.ping()
