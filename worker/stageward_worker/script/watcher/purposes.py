"""What a framework issues a collective for."""

from enum import StrEnum


class OpPurpose(StrEnum):
    """The values of `Origin.Purpose` in `script.proto`, which explains them."""

    OWN = "OWN"
    SETUP = "SETUP"
    DDP_BUFFERS = "DDP_BUFFERS"
    DDP_BUCKETS = "DDP_BUCKETS"
    DDP_GRADIENTS = "DDP_GRADIENTS"
    JOIN = "JOIN"
    GATHER_PARAMETERS = "GATHER_PARAMETERS"
    SHARDED_GRADIENTS = "SHARDED_GRADIENTS"
    GRADIENT_NORM = "GRADIENT_NORM"
    SHARDED_STEP = "SHARDED_STEP"
    FULL_STATE = "FULL_STATE"
    CHECKPOINT = "CHECKPOINT"
    DTENSOR = "DTENSOR"
    BATCH_NORM = "BATCH_NORM"
    SHARDED_FORWARD = "SHARDED_FORWARD"
    DDP_FORWARD = "DDP_FORWARD"
    BATCH = "BATCH"
