"""`stageward doctor`, which checks that this node can run ranks and reach the coordinator."""

import asyncio
import os
import shutil
import subprocess
import sys
from typing import Annotated

import typer

from stageward.addresses import Address
from stageward.errors import BadInput, Unreachable
from stageward_cli import settings
from stageward_cli.client import Client
from stageward_cli.terminal import AsJson, show_json, show_table
from stageward_worker.agent.checks import CheckRow, check_devices

_LEAST_SHARED_MEMORY = 1 << 30


def doctor(
    coordinator: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Also try this gRPC address.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check this node: torch, GPUs, NCCL and its abort, shared memory, stacks, and the way to the coordinator."""
    findings = [*check_devices(), _check_shared_memory(), _check_stacks()]
    findings.append(_check_grpc(coordinator) if coordinator else _check_rest())
    if as_json:
        show_json([dict(zip(("check", "status", "detail"), finding, strict=True)) for finding in findings])
    else:
        show_table(("CHECK", "STATUS", "DETAIL"), findings)
    failed = [check for check, status, _ in findings if status == "failed"]
    if failed:
        raise typer.Exit(3 if failed == ["coordinator"] else 1)


def _check_shared_memory() -> CheckRow:
    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    detail = f"/dev/shm has {free >> 20} MiB free."
    if free < _LEAST_SHARED_MEMORY:
        return "shared memory", "warning", f"{detail} NCCL uses it within a node; give it 1 GiB."
    return "shared memory", "ok", detail


def _check_stacks() -> CheckRow:
    from stageward_worker.agent.stacks.py_spy import read_with_py_spy
    from stageward_worker.agent.stacks.threads import NoStack

    # The child calls prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY), so that py-spy, which is not its parent, may read it.
    waiting = "import ctypes, sys; ctypes.CDLL(None).prctl(0x59616D61, -1); print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", waiting], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout
        child.stdout.readline()
        try:
            asyncio.run(read_with_py_spy(child.pid))
        except NoStack as cause:
            return "stacks", "warning", f"{cause} Without ptrace, a rank that is suspended shows no stack."
    return "stacks", "ok", "py-spy can read a child process."


def _check_rest() -> CheckRow:
    try:
        with Client() as client:
            return "coordinator", "ok", f"{client.url} answers, and knows {len(client.nodes())} nodes."
    except (Unreachable, BadInput) as error:
        is_expected_to_run = bool(os.environ.get("STAGEWARD_ADDRESS"))
        return "coordinator", "failed" if is_expected_to_run else "warning", str(error)


def _check_grpc(coordinator: str) -> CheckRow:
    from stageward_worker.agent.link.stream import Link

    addresses = [Address.parse(part) for part in coordinator.split(",")]
    try:
        leader = asyncio.run(Link(addresses, settings.find_token(), settings.find_authority()).find_leader())
    except Unreachable as error:
        return "coordinator", "failed", str(error)
    return "coordinator", "ok", f"{leader} leads, and takes the token."
