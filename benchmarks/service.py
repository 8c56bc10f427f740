"""How soon a standby takes over, and how soon an alert shows in a browser.

python -m benchmarks.service
"""

import signal
import tempfile
import time
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

from playwright.sync_api import sync_playwright

from stageward_cli.client import Client
from tests.support.browser import launch
from tests.support.harness import Jobs, wait_until
from tests.support.processes import TOKEN, Daemons, RedisServer, answers, free_port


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
        delay_s = max(alert_delays(daemons, Jobs(daemons.client, daemons.folder)))
        print(f"From detection to the alert on the page: at most {delay_s:.2f} s")
    for ending in (signal.SIGSTOP, signal.SIGKILL, signal.SIGTERM):
        print(f"Takeover after {ending.name}:", ", ".join(f"{takeover_s(ending):.1f} s" for _ in range(3)))
