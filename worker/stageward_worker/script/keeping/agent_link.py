"""A rank's end of the socket on which its agent keeps its state. Each question and each answer is a line of JSON."""

import json
import os
import socket
from contextlib import suppress
from typing import Any


class AgentLink:
    """Asks on a new connection each time, so that no forked process inherits one."""

    def __init__(self, address: str) -> None:
        self._address = address

    def ask(self, question: str, **details: object) -> dict[str, Any]:
        """Return the answer, or raise `OSError` with the agent's reason."""
        line = json.dumps({"question": question, "pid": os.getpid()} | details).encode() + b"\n"
        with socket.socket(socket.AF_UNIX) as agent, agent.makefile("rb") as answers:
            agent.connect(self._address)
            agent.sendall(line, socket.MSG_NOSIGNAL)
            answer: dict[str, Any] = json.loads(answers.readline() or '{"error": "the agent has not answered"}')
        if "error" in answer:
            raise OSError(answer["error"])
        return answer

    def tell(self, news: str, **details: object) -> None:
        """Send something without which training can go on."""
        with suppress(OSError):
            self.ask(news, **details)

    def warn(self, text: str) -> None:
        """Add a warning to the job's record. The launcher prints each once, however many ranks have sent it."""
        self.tell("warn", text=text)
