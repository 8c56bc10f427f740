"""The agent's side of a plain script's ranks: starting them as torchrun would, their output, and their reports."""
