"""What a job leaves behind in the daemons once it has ended."""

import os
from contextlib import suppress
from pathlib import Path

from tests.support.harness import plain, wait_until


def holds_snapshots(agent):
    """Its other memory files hold a few numbers each."""
    total = 0
    for descriptor in Path(f"/proc/{agent.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            total += descriptor.stat().st_size if "memfd:stageward" in os.readlink(descriptor) else 0
    return total > 1024


def test_an_ended_job_leaves_no_snapshot_in_an_agent_and_no_secret_in_the_store(daemons, remote, tmp_path):
    daemons.coordinator("--store", tmp_path / "store")
    agents = daemons.agents(a=2, b=1).values()
    id = remote.submit(plain(secret="hunter2"), steps=10**6, env={"NCCL_KEY": "hunter3"})
    wait_until(lambda: all(map(holds_snapshots, agents)))
    assert b"hunter2" in (tmp_path / "store").read_bytes()
    remote.client.stop(id)
    remote.finish(id)
    wait_until(lambda: not any(map(holds_snapshots, agents)), timeout_s=20)
    wait_until(lambda: b"hunter" not in (tmp_path / "store").read_bytes(), timeout_s=20)
