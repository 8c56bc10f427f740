"""Lets `python -m stageward_cli` stand for the `stageward` command, which is how the drill starts its agents."""

from stageward_cli.main import main

main()
