"""Prints the launcher's own messages among the output of its ranks."""

from stageward_cli.client import Record
from stageward_cli.terminal import say
from stageward_worker.agent.script.console import Cursor


class Screen:
    """Standard error, on which each message begins a line of its own."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def say(self, text: str, style: str | None = None) -> None:
        with self._cursor.on_new_line():
            say(text, style)

    def end_line(self) -> None:
        with self._cursor.on_new_line():
            pass

    def tell_ending(self, record: Record) -> None:
        """Say why a job has not succeeded. The diagnosis comes last, as the stacks have other ranks' errors too."""
        reason = record["reason"]
        for incident in record["incidents"]:
            evidence = (incident["stack"] or "\n".join(incident["log_tail"])).strip()
            if incident["action"] == "fail" and evidence and reason.endswith(evidence):
                self.say(f"{evidence}\n")
                reason = reason.removesuffix(evidence).strip()
        self.say(reason, "red")
