"""The error that stands for a user's mistake."""


class BadInput(ValueError):
    """Input that Stageward refuses. The message names the cause and the cure, and needs no traceback."""
