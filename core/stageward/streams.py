"""The names of streams, and the kinds of collective that a job puts on them."""

from enum import StrEnum

DEFAULT_STREAM = "default"
"""The stream on which all compute runs. Every other one is a side stream."""
TENSOR_STREAM = "tensor group"
DATA_STREAM = "data group"

DEFAULT_MAX_CTAS = 4
"""How many multiprocessors a channel's transfers may take, unless the job says otherwise.

A receive that is posted early spins on them until its message comes, and NCCL's own limit of 32 is a quarter of an
H100. This default follows from NCCL's source, and not from a measurement.
"""


class CollectiveKind(StrEnum):
    """What a collective is for. Collectives are not ops of the plan, but have fixed places around it.

    Every replica runs the same list of ops and starts its collectives at the same places, so a safe plan stays safe.
    """

    TENSOR_FORWARD = "tensor forward"
    TENSOR_BACKWARD = "tensor backward"
    PARTIAL_SEND = "partial send"
    GRADIENTS = "gradients"
    PARAMETERS = "parameters"
    OUTSIDE_STEP = "outside a step"
    """A collective of the probe or of the model's export, which counts towards no step's times."""
