"""The coordinator: it plans, watches and decides, and is never on the path of a step."""
