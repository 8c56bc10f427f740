"""The errors that a user can mend, which are shown as a message with no traceback."""


class BadInput(ValueError):
    """Input that Stageward refuses. The message names the cause and the cure."""


class Unreachable(ConnectionError):
    """The coordinator cannot be used: it does not answer, or the token is missing or refused."""
