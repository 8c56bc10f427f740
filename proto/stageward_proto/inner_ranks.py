"""What agents and the coordinator agree on about the ranks that a script starts itself."""

UNKNOWN_EXIT = 256
"""Stands for the exit code of one that has failed, which only its launcher has seen. No process can give it."""
