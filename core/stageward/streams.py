"""The names of streams, and the kinds of collective that a job puts on them."""

from enum import StrEnum

DEFAULT_STREAM = "default"
"""The stream on which all compute runs. Every other one is a side stream."""
TENSOR_STREAM = "tensor group"
DATA_STREAM = "data group"


class CollectiveKind(StrEnum):
    """What a collective is for. Collectives are not ops of the plan, but have fixed places around it."""

    TENSOR_FORWARD = "tensor forward"
    TENSOR_BACKWARD = "tensor backward"
    PARTIAL_SEND = "partial send"
    GRADIENTS = "gradients"
    PARAMETERS = "parameters"
    OUTSIDE_STEP = "outside a step"
    """A collective of the probe or of the model's export, which counts towards no step's times."""
