"""The errors that need no traceback."""


class BadInput(ValueError):
    """Input that Stageward refuses. The message names the cause and the cure."""


class Unreachable(ConnectionError):
    """The coordinator does not answer, or refuses the token."""
