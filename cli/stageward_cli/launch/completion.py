"""The script with which a shell completes `stageward`, as `--print-completion` gives one for torchrun."""

import argparse
from collections.abc import Mapping
from typing import Any

from stageward.errors import BadInput
from stageward_cli.launch.parser import launch_parser
from stageward_worker.extras import require


def completion_script(shell: str, commands: Mapping[str, Any]) -> str:
    """Return the script for all of Typer's `commands`, given by name, since a shell has one script for a program."""
    require("shtab", "--print-completion", "completion")
    import shtab

    if shell not in shtab.SUPPORTED_SHELLS:
        raise BadInput(f"--print-completion: give one of {', '.join(shtab.SUPPORTED_SHELLS)}, not {shell!r:.40}.")
    program = argparse.ArgumentParser(prog="stageward")
    choices = program.add_subparsers()
    for name, command in commands.items():
        flags = launch_parser() if name == "launch" else _flags_of(command)
        parser = choices.add_parser(name, parents=[flags], add_help=False, help=command.get_short_help_str())
        arguments: Any = parser.add_argument("arguments", nargs="*")
        arguments.complete = shtab.FILE
    return shtab.complete(program, shell)


def _flags_of(command: Any) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--help", action="help")
    for parameter in command.params:
        if parameter.param_type_name == "option" and not parameter.hidden:
            action = "store_true" if parameter.is_flag else "store"
            help = (parameter.help or "").replace("%", "%%")
            parser.add_argument(*parameter.opts, *parameter.secondary_opts, action=action, help=help)
    return parser
