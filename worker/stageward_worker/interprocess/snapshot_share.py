"""What snapshots may cost, in a pipeline's ranks and in a script's."""

TIME_SHARE = 0.03
"""The share of the training's time that they may take."""
