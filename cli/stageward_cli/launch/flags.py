"""Reads torchrun's flags and its `PET_` variables. Each is honoured, or else is refused by name."""

import argparse
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

from stageward.addresses import Address
from stageward.errors import BadInput
from stageward.spec.overrides import with_overrides
from stageward.spec.script_job import ScriptJob
from stageward_worker.agent.script.console import STDERR, STDOUT, Console

_MASTER_PORT, _C10D_PORT = 29500, 29400
_MEETING_S = 600.0
_EXIT_BARRIER_S = 300.0
_VALUES = {
    "--nnodes": ("1", "How many nodes run this command."),
    "--nproc-per-node": ("1", "Ranks on each node: a number, gpu, cpu or auto."),
    "--node-rank": ("0", "This node's number, under the static backend."),
    "--master-addr": ("127.0.0.1", "The address of node 0."),
    "--master-port": ("", "A free port on it."),
    "--rdzv-backend": ("static", "static, or c10d, which numbers the nodes as they come."),
    "--rdzv-endpoint": ("", "HOST:PORT, in place of the master's address and port."),
    "--rdzv-id": ("", "The run's name, which is TORCHELASTIC_RUN_ID."),
    "--rdzv-conf": ("", "join_timeout=SECONDS, is_host=0 or 1."),
    "--local-addr": ("", "This node's address, as the others reach it."),
    "--max-restarts": ("0", "How often all ranks may be restarted."),
    "--role": ("default", "The value of ROLE_NAME."),
    "--log-dir": ("", "The folder for redirected output."),
    "--redirects": ("0", "Send to files: 1 for stdout, 2 for stderr, 3 for both, or RANK:N,..."),
    "--tee": ("0", "The same, but show it too, with the rank before each line."),
    "--log-line-prefix-template": (
        "",
        "What --tee puts before each line. It may have ${role_name}, ${local_rank}, ${rank} and ${hostname}.",
    ),
    "--local-ranks-filter": ("", "Show the output of only these local ranks."),
    "--signals-to-handle": ("SIGTERM,SIGINT,SIGHUP,SIGQUIT", "The signals to pass on, which stop the job."),
    "--shutdown-timeout": ("", "Seconds from such a signal until ranks are killed."),
    "--exit-barrier-timeout": (
        "",
        "Seconds that a node whose ranks have succeeded waits for a first node that is silent. While that one answers, "
        "it stays until the job ends, since a restart would need it.",
    ),
    "--monitor-interval": ("", "Has no effect, since an exit is noticed at once."),
    "--start-method": ("", "Has no effect on a script, as under torchrun."),
}
_SWITCHES = {
    "--standalone": "One node, and a free port.",
    "--module": "SCRIPT is a module, as for python -m.",
    "--no-python": "SCRIPT is any program.",
    "--run-path": "Has no effect: SCRIPT is run by its path anyway.",
}
_REFUSED = {
    "--virtual-local-rank": "Use LOCAL_RANK as the index of the rank's GPU.",
    "--numa-binding": "Bind within the script, or with --no-python numactl.",
    "--logs-specs": "Use --log-dir, --redirects and --tee.",
    "--event-log-handler": "The job's record has its incidents: use --json.",
    "--duplicate-stdout-filters": "Filter the files of --tee instead.",
    "--duplicate-stderr-filters": "Filter the files of --tee instead.",
}
_OLDER_VARIABLES = {
    "--log-line-prefix-template": "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE",
    "--shutdown-timeout": "TORCH_ELASTIC_SHUTDOWN_TIMEOUT",
    "--exit-barrier-timeout": "TORCH_ELASTIC_EXIT_BARRIER_TIMEOUT",
}
"""Each counts if neither its flag nor the flag's `PET_` variable is given."""
_IDLE_VARIABLES = {
    "TORCHELASTIC_ENABLE_FILE_TIMER": "No server ends a rank whose timer expires. Use --set timeouts.compute_s=N.",
    "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT": "To end a rank that keeps others waiting, use "
    "--set timeouts.compute_s=N.",
}
"""They turn on parts of torchrun's agent that ours does not have."""
_SHORT = {"--module": "-m", "--redirects": "-r", "--tee": "-t"}
_PATIENCES = ("join_timeout", "timeout", "read_timeout", "last_call_timeout", "close_timeout")


@dataclass(frozen=True)
class RendezvousFlags:
    """How the nodes of a job find each other."""

    address: Address
    node_rank: int | None
    """None if the nodes are numbered as they come."""
    is_host: bool | None
    """None if that is whoever can listen on the address first."""
    patience_s: float


@dataclass(frozen=True)
class LaunchRequest:
    """All that the command line says."""

    job: ScriptJob
    console: Console
    rendezvous: RendezvousFlags | None
    """None for a job on one node."""
    local_address: str | None
    signals: tuple[signal.Signals, ...]
    as_json: bool
    exit_barrier_s: float
    """How long a node whose ranks have succeeded waits for a silent first node."""
    warnings: tuple[str, ...]
    """A sentence on each setting that has no effect."""


class CompletionWanted(Exception):
    """The command line asks for a shell's completion script, and not for a job."""

    def __init__(self, shell: str) -> None:
        self.shell = shell


class _Parser(argparse.ArgumentParser):
    """torchrun's is argparse's too, so the same abbreviations work."""

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message[:1].upper()}{message[1:]}. See `stageward launch --help`.")


def read_flags(words: Sequence[str]) -> LaunchRequest:
    given = _parse(words)
    for flag, instead in _REFUSED.items():
        if getattr(given, _name(flag)) not in (None, "", "0", "null", "default"):
            raise BadInput(f"{flag} (or PET_{_name(flag).upper()}): Stageward cannot honour this. {instead}")
    if given.module and given.no_python:
        raise BadInput("Give --module or --no-python, not both.")
    nodes, ranks = _nodes(given.nnodes), _ranks_per_node(given.nproc_per_node)
    rendezvous = _rendezvous(given, nodes)
    is_static = _is_static(given, nodes)
    console = Console(
        STDERR if given.json else STDOUT,
        _streams("--redirects", given.redirects, ranks),
        _streams("--tee", given.tee, ranks),
        [_number("--local-ranks-filter", rank) for rank in given.local_ranks_filter.split(",") if rank],
        given.log_line_prefix_template or Console.prefix,
    )
    shutdown = given.shutdown_timeout
    document = {
        "name": Path(given.script).name[:200] or None,
        "script": {
            "command": ["-m"] * given.module + [given.script, *given.arguments],
            "nodes": nodes,
            "ranks_per_node": ranks,
            "no_python": given.no_python,
            "role": given.role,
            "run_id": given.rdzv_id or None,
            "master_port": rendezvous.address.port or None if is_static else None,
            "shutdown_s": max(_number("--shutdown-timeout", shutdown), 0.001) if shutdown else None,
            "watch_only": given.watch_only,
        },
        "output": given.log_dir or None,
        "max_recoveries": _number("--max-restarts", given.max_restarts),
    }
    job = ScriptJob.parse(with_overrides(document, given.set)).anchored(os.getcwd(), os.path.exists)
    _check_command(job)
    if not job.output and any([*console.redirects.values(), *console.tee.values()]):
        job = job.model_copy(update={"output": tempfile.mkdtemp(prefix="stageward-logs-")})
    signals = tuple(_signal(name) for name in given.signals_to_handle.split(",") if name.strip())
    is_shared = job.script.nodes > 1
    barrier = given.exit_barrier_timeout
    return LaunchRequest(
        job=job,
        console=console,
        rendezvous=rendezvous if is_shared else None,
        local_address=given.local_addr or None,
        signals=signals,
        as_json=given.json,
        exit_barrier_s=_seconds("--exit-barrier-timeout", barrier) if barrier else _EXIT_BARRIER_S,
        warnings=tuple(_without_effect(given, is_static=is_static)),
    )


def count_gpus() -> int:
    """Ask torch, in a process of its own."""
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()[-1])


def _parse(words: Sequence[str]) -> argparse.Namespace:
    """The parser never sees the script's own arguments, which it could take for abbreviations of ours."""
    parser = launch_parser()
    parser.add_argument("script", metavar="SCRIPT", nargs="?", help="All that follows it is its own.")
    ours = []
    for place, word in enumerate(words):
        flag, equals, value = word.partition("=")
        ours.append(flag.replace("_", "-") + equals + value if flag.startswith("--") else word)
        if word.startswith("-"):
            continue
        given = _parse_own(parser, ours)
        if given.script is not None:
            rest = list(words[place + 1 :])
            given.arguments = rest[1:] if rest[:1] == ["--"] else rest
            return given
    _parse_own(parser, ours)
    raise BadInput("Give the SCRIPT to run. See `stageward launch --help`.")


def _parse_own(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    given = parser.parse_args(words)
    if given.print_completion is not None:
        raise CompletionWanted(given.print_completion)
    for flag, variable in _OLDER_VARIABLES.items():
        setattr(given, _name(flag), getattr(given, _name(flag)) or os.environ.get(variable, ""))
    return given


def launch_parser() -> argparse.ArgumentParser:
    """Return a parser of the flags that come before the script."""
    parser = _Parser(
        prog="stageward launch",
        usage="%(prog)s [--json] [--watch-only] [--set KEY=VALUE] [torchrun's flags] SCRIPT [ARGS]",
        description="Run a script as torchrun does, and name the cause if it hangs. Flags may have _ for -, and each "
        "has a variable such as PET_NNODES.",
    )
    parser.add_argument("--json", action="store_true", help="Print only the job's record on standard output.")
    help = "Tell of hangs, and never end or restart the script for one."
    parser.add_argument("--watch-only", action="store_true", help=help)
    help = "Override a key of the job, such as timeouts.compute_s=10."
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=help)
    help = "Print the script with which a shell such as bash or zsh completes stageward's commands, and exit."
    parser.add_argument("--print-completion", metavar="SHELL", help=help)

    def add(flag: str, **options: Any) -> None:
        parser.add_argument(*filter(None, [_SHORT.get(flag), flag]), **options)

    for flag, (default, help) in _VALUES.items():
        add(flag, default=_variable(flag) or default, metavar="X", help=help)
    for flag, help in _SWITCHES.items():
        is_set = bool(_number(f"PET_{_name(flag).upper()}", _variable(flag) or "0"))
        add(flag, action="store_true", default=is_set, help=help)
    for flag in _REFUSED:
        takes_value: dict[str, Any] = {"action": "store_const", "const": "1"} if "virtual" in flag else {}
        add(flag, default=_variable(flag), help=argparse.SUPPRESS, **takes_value)
    return parser


def _name(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _variable(flag: str) -> str | None:
    return os.environ.get(f"PET_{_name(flag).upper()}")


def _number(flag: str, text: str, least: int = 0) -> int:
    if not (text.strip().isdecimal() and len(text) < 20 and int(text) >= least):
        raise BadInput(f"{flag}: it should be a whole number from {least} up, not {text!r:.40}.")
    return int(text)


def _seconds(flag: str, text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise BadInput(f"{flag}: it should be a number of seconds from 0 up, not {text!r:.40}.")
    return seconds


def _is_static(given: argparse.Namespace, nodes: int) -> bool:
    """Whether the nodes have numbers and a fixed port. As under torchrun, one that names no port takes a free one."""
    has_port = bool(nodes > 1 or given.master_port or given.rdzv_endpoint)
    return given.rdzv_backend == "static" and has_port and not given.standalone


def _without_effect(given: argparse.Namespace, *, is_static: bool) -> Iterator[str]:
    if given.node_rank != "0" and not is_static:
        yield "--node-rank has no effect. It counts only under the static backend, where the nodes have a fixed port."
    for variable, instead in _IDLE_VARIABLES.items():
        if os.environ.get(variable, "0") not in ("", "0"):
            yield f"{variable} has no effect under Stageward. {instead}"


def _nodes(text: str) -> int:
    counts = {_number("--nnodes", part, 1) for part in text.split(":", 1)}
    if len(counts) > 1:
        raise BadInput(f"--nnodes: Stageward cannot honour a range such as {text}. A script keeps its size: give one.")
    return counts.pop()


def _ranks_per_node(text: str) -> int:
    if text not in ("gpu", "cpu", "auto"):
        return _number("--nproc-per-node", text, 1)
    gpus = 0 if text == "cpu" else count_gpus()
    if text == "gpu" and not gpus:
        raise BadInput("--nproc-per-node: it is gpu, but torch finds no GPU on this machine.")
    return gpus or len(os.sched_getaffinity(0))


def _rendezvous(given: argparse.Namespace, nodes: int) -> RendezvousFlags:
    if given.standalone and nodes > 1:
        raise BadInput("--standalone: it means one node, but --nnodes asks for more.")
    if given.rdzv_backend not in ("static", "c10d") and not given.standalone:
        raise BadInput(f"--rdzv-backend: Stageward cannot honour '{given.rdzv_backend}'. Use c10d or static.")
    is_static = _is_static(given, nodes)
    port = _number("--master-port", given.master_port) if given.master_port else _MASTER_PORT
    try:
        parts = urlsplit(f"//{given.rdzv_endpoint.strip()}")
        address = (
            Address(parts.hostname, (port if is_static else _C10D_PORT) if parts.port is None else parts.port)
            if parts.hostname
            else Address(given.master_addr.strip("[]"), port)
        )
    except ValueError:
        raise BadInput(f"--rdzv-endpoint: write HOST:PORT, not {given.rdzv_endpoint!r:.60}.") from None
    if address.port > 65535 or (nodes > 1 and not address.port):
        raise BadInput(f"--master-port or --rdzv-endpoint: the nodes cannot meet on port {address.port}.")
    options = dict(pair.strip().partition("=")[::2] for pair in given.rdzv_conf.split(",") if pair.strip())
    if unknown := options.keys() - {*_PATIENCES, "is_host"}:
        raise BadInput(f"--rdzv-conf: Stageward cannot honour {min(unknown)}. It takes join_timeout and is_host.")
    waits_s = [_number(f"--rdzv-conf {key}", options[key]) for key in _PATIENCES[:2] if key in options]
    node_rank = _number("--node-rank", given.node_rank) if is_static else None
    if node_rank and node_rank >= nodes:
        raise BadInput(f"--node-rank: it is {node_rank}, but with --nnodes {nodes} it has to be less than {nodes}.")
    is_host = options["is_host"].lower() in ("1", "true", "t", "yes", "y") if "is_host" in options else None
    return RendezvousFlags(
        address, node_rank, node_rank == 0 if is_static else is_host, max(waits_s, default=_MEETING_S)
    )


def _streams(flag: str, text: str, ranks: int) -> dict[int, int]:
    pairs = [part.split(":", 1) for part in text.split(",")] if ":" in text else [[str(r), text] for r in range(ranks)]
    if not all(len(pair) == 2 and pair[0].isdecimal() and pair[1] in ("0", "1", "2", "3") for pair in pairs):
        raise BadInput(f"{flag}: write 0, 1, 2 or 3, or pairs such as 0:1,1:3, not {text!r:.40}.")
    return {int(rank): int(bits) for rank, bits in pairs}


def _signal(name: str) -> signal.Signals:
    number = signal.Signals.__members__.get(name.strip().upper())
    if number is None or number in (signal.SIGKILL, signal.SIGSTOP):
        raise BadInput(f"--signals-to-handle: {name.strip()!r:.40} is no signal that can be handled.")
    return number


def _check_command(job: ScriptJob) -> None:
    script = job.script
    if script.file and not os.path.exists(script.file):
        raise BadInput(f"There is no file {script.file}. Check the path. For a module, give -m.")
    if script.is_program and not shutil.which(script.command[0], path=job.env.get("PATH")):
        raise BadInput(f"--no-python: there is no program {script.command[0]}, or it may not be executed.")
