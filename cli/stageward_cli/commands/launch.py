"""`stageward launch`, which runs a script in torchrun's place."""

import asyncio
import gc
import os
import signal
from typing import Any

import typer

from stageward_cli.client import Record
from stageward_cli.terminal import say, show_json

PASS_ALL_WORDS = {"ignore_unknown_options": True, "allow_extra_args": True, "allow_interspersed_args": False}
"""torchrun's flags are read as torchrun reads them, and not by Typer."""


def launch(context: typer.Context) -> None:
    """Run a script as torchrun does, and name the cause if it hangs."""
    signal.signal(signal.SIGQUIT, lambda *_: None)  # It asks for stacks, and there are none yet.
    from stageward_cli.launch.flags import read_flags
    from stageward_cli.launch.parser import CompletionWanted

    try:
        request = read_flags(context.args)
    except CompletionWanted as wanted:
        _print_completion(wanted.shell, context.find_root().command)
        return
    for warning in request.warnings:
        say(warning, "yellow")
    from stageward_cli.launch.node import LaunchedNode
    from stageward_cli.launch.screen import Screen

    gc.freeze()  # Scanning all that has been imported would take time from the ranks.
    node = LaunchedNode(request)
    screen = Screen(request.console.cursor)
    try:
        record = asyncio.run(node.run())
    except Exception:
        screen.end_line()  # The error is printed next.
        raise
    if record and record["state"] != "succeeded":
        screen.tell_ending(record)
    if record and request.as_json:
        show_json(record)
    if node.has_left:
        screen.say("This node has left the job, which goes on if enough others are there.", "yellow")
        if "SLURM_STEP_ID" in os.environ:  # srun fails if any task does, and may then kill all the others.
            return
    raise typer.Exit(128 + node.signal if node.signal else _exit_code(record or {}))


def _print_completion(shell: str, program: Any) -> None:
    from stageward_cli.launch.completion import completion_script

    print(completion_script(shell, program.commands))


def _exit_code(record: Record) -> int:
    """Return the exit code for an ended job. A script that has failed by itself passes its own code on."""
    if record["state"] == "succeeded":
        return 0
    if record["refused"]:
        return 2
    exit_code = 1
    for incident in record["incidents"]:
        if incident["action"] == "fail" and incident["exit_code"]:
            exit_code = max(exit_code, incident["exit_code"])
    return exit_code
