"""How soon a standby takes over, and how soon an alert shows in a browser.

python -m benchmarks.service
"""

import signal
import tempfile
import time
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


def takeover_s(jobs, leader, standby):
    """From pausing the leader, the worst way for it to go, to the standby seeing the job advance."""
    id = jobs.submit(jobs.scripted(), steps=10**6)
    jobs.until(id, lambda record: record["step"] > 20)
    paused_at = time.time()
    leader.send_signal(signal.SIGSTOP)
    step = wait_until(lambda: answers(lambda: standby.job(id)))["step"]
    wait_until(lambda: standby.job(id)["step"] > step)
    return time.time() - paused_at


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        redis, daemons = RedisServer(folder := Path(name)), Daemons(folder)
        redis.start()
        try:
            leader = daemons.coordinator("--redis", redis.url)
            http, grpc = (f"127.0.0.1:{free_port()}" for _ in range(2))
            daemons.start("coordinator", "--http", http, "--grpc", grpc, "--redis", redis.url)
            daemons.grpc += f",{grpc}"
            daemons.agents(a=2)
            jobs = Jobs(daemons.client, folder)
            print(f"From detection to the alert on the page: at most {max(alert_delays(daemons, jobs)):.2f} s")
            print(f"Takeover: {takeover_s(jobs, leader, Client(http, TOKEN)):.1f} s")
        finally:
            for process in daemons.processes:
                process.kill()
            redis.kill()
            time.sleep(1)  # For the ranks to end, and stop writing into the folder.
