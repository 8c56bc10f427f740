"""The process from which a script's ranks are started. It imports nothing large until it is asked to.

A rank starts cold, as the very command that torchrun would run. Once the agent knows that it makes no difference, a
restart is instead forked warm, from a second server that has imported what the script needs.
"""

import filecmp
import json
import os
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from stageward_worker.interprocess import forking
from stageward_worker.interprocess.entry_points import WATCHER_ADDRESS, WATCHER_PID
from stageward_worker.script import warm
from stageward_worker.script.watcher.nesting import RANK_PLACE

_SITE = str(Path(__file__).with_name("site"))
_NOT_FOUND = 127


def main() -> None:
    _, descriptors = forking.serve(0, warm.preload)  # From here on, this process is a new rank.
    description, *standard_streams = descriptors
    for number, descriptor in enumerate(standard_streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    with open(description, "rb") as file:
        rank = json.load(file)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ.update(rank["environment"] | {WATCHER_PID: str(os.getpid())})
    os.environ[RANK_PLACE] = f"{os.environ['RANK']} {os.environ['WORLD_SIZE']}"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_SITE, os.environ.get("PYTHONPATH")]))
    with suppress(OSError):
        os.makedirs(os.path.dirname(os.environ["TORCHELASTIC_ERROR_FILE"]), exist_ok=True)
    try:
        command = _enter_folder(rank)
        python = os.environ.get("PYTHON_EXEC", sys.executable)
        if rank["is_program"]:
            _execute(command)
        if not (python == sys.executable and warm.can_run(command, rank["paths"])):
            _execute([python, "-u", *command])
    except OSError as error:
        _refuse(f"script.command: node {rank['node']} cannot run {rank['command'][0]}: {error.strerror}.")
    warm.run(command)


def _enter_folder(rank: dict[str, Any]) -> list[str]:
    """Change to the rank's working folder, and return its command.

    That runs the uploaded script only if this node does not have the same one itself.
    """
    command = list(rank["command"])
    uploads = rank["code_folder"]
    os.chdir(rank["folder"] if os.path.isdir(rank["folder"]) or not uploads else uploads)
    file = rank["file"]
    if file:
        copy = _uploaded_copy(file, uploads)
        if copy and not (os.path.isfile(file) and filecmp.cmp(file, copy, shallow=False)):
            command[0] = copy
        os.stat(command[0])  # A missing script has to raise here, so that the job is refused.
    return command


def _uploaded_copy(file: str, uploads: str) -> str | None:
    if not uploads:
        return None
    for name in (file, os.path.basename(file)):
        path = os.path.join(uploads, name)
        if path.startswith(uploads) and os.path.isfile(path):
            return path
    return None


def _execute(command: list[str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and that would outlast the call.
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], command)


def _refuse(reason: str) -> NoReturn:
    message = {"report": {"failure": {"summary": reason, "refusal": True}}, "pid": os.getpid(), "is_last": True}
    with socket.socket(socket.AF_UNIX) as agent:
        agent.connect(os.environ[WATCHER_ADDRESS])
        agent.sendall(json.dumps(message).encode() + b"\n")
        # The agent hangs up once it has read that. If it saw the exit first, it would report a rank that has died.
        agent.shutdown(socket.SHUT_WR)
        while agent.recv(1):
            pass
    os._exit(_NOT_FOUND)


if __name__ == "__main__":
    main()
