"""How soon a hang is named, an alert shows in a browser, and a standby takes over.

python -m benchmarks.service
"""

import signal
import statistics
import tempfile
import time
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

from playwright.sync_api import sync_playwright

from stageward_cli.client import Client
from tests.support.browser import launch
from tests.support.harness import PLANS, Jobs, wait_until
from tests.support.processes import TOKEN, Daemons, RedisServer, answers, free_port

BOTH_SEND_FIRST = {"plan": str(PLANS / "needs_concurrency-1f1b-both-send-first.json"), "allow_unsafe": True}
HANGS = {
    "A deadlock": ({"kind": "one_queue"}, {"pipeline": BOTH_SEND_FIRST}),
    "A stuck receive": ({"kind": "side_stream_recv", "rank": 1}, {}),
}


def alert_delays(daemons, jobs):
    """Each job fails at its first incident, so its alert stays."""
    with sync_playwright() as playwright:
        page = launch(playwright).new_page()
        page.goto(f"http://{daemons.http}/#token={TOKEN}")
        page.wait_for_selector("h1")
        for _ in range(10):
            id = jobs.submit(jobs.scripted({"at": "forward", "do": "kill", "rank": 1, "step": 3}), max_recoveries=0)
            shown = f"() => document.querySelector('[data-alert^=\"{id}\"]') && Date.now()"
            shown_at = page.wait_for_function(shown).json_value() / 1000
            yield shown_at - datetime.fromisoformat(jobs.finish(id).incidents[0]["detected_at"]).timestamp()


def naming_delays(jobs, fault, **options):
    """From the start of a step in which small messages hang, to its incident."""
    for _ in range(10):
        workload = jobs.scripted({"at": "data", "do": "mark", "rank": 0, "step": 50})
        incident = jobs.run(workload, steps=51, faults=[fault | {"step": 50}], **options).incidents[0]
        yield datetime.fromisoformat(incident["detected_at"]).timestamp() - jobs.reached(0)["time"]
        jobs.clean_up()


def takeover_s(ending):
    """From sending the leader a signal, to the standby seeing the job advance."""
    with ExitStack() as stack:
        daemons, leader, standby = start(stack)
        jobs = Jobs(daemons.client, daemons.folder)
        id = jobs.submit(jobs.scripted(), steps=10**6)
        jobs.until(id, lambda record: record["step"] > 20)
        ended_at = time.time()
        leader.send_signal(ending)
        step = wait_until(lambda: answers(lambda: standby.job(id)))["step"]
        wait_until(lambda: standby.job(id)["step"] > step)
        return time.time() - ended_at


def start(stack):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    stack.callback(time.sleep, 1)  # For the ranks to end, and stop writing into the folder.
    redis, daemons = RedisServer(folder), Daemons(folder)
    redis.start()
    stack.callback(redis.kill)
    stack.callback(lambda: [process.kill() for process in daemons.processes])
    leader = daemons.coordinator("--redis", redis.url)
    http, grpc = (f"127.0.0.1:{free_port()}" for _ in range(2))
    daemons.start("coordinator", "--http", http, "--grpc", grpc, "--redis", redis.url)
    daemons.grpc += f",{grpc}"
    daemons.agents(a=2)
    return daemons, leader, Client(http, TOKEN)


if __name__ == "__main__":
    with ExitStack() as stack:
        daemons, *_ = start(stack)
        jobs = Jobs(daemons.client, daemons.folder)
        for name, (fault, options) in HANGS.items():
            delays = list(naming_delays(jobs, fault, **options))
            print(f"{name} is named after {statistics.median(delays):.2f} s, and at most {max(delays):.2f} s")
        delay_s = max(alert_delays(daemons, jobs))
        print(f"From detection to the alert on the page: at most {delay_s:.2f} s")
    for ending in (signal.SIGSTOP, signal.SIGKILL, signal.SIGTERM):
        print(f"Takeover after {ending.name}:", ", ".join(f"{takeover_s(ending):.1f} s" for _ in range(3)))
