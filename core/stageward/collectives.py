"""The stream of each kind of collective. They are not ops of the plan, but have fixed places around it."""

from stageward.job import Job
from stageward.plan import DEFAULT_STREAM

TENSOR_FORWARD = "tensor forward"
TENSOR_BACKWARD = "tensor backward"
PARTIAL_SEND = "partial send"
GRADIENTS = "gradients"
PARAMETERS = "parameters"


def collective_streams(job: Job) -> dict[str, str]:
    """Only the kinds that the job has."""
    tensor, data = job.tensor_parallel, job.data_parallel
    streams = {}
    if tensor.ranks > 1:
        streams[TENSOR_FORWARD] = DEFAULT_STREAM
        streams[TENSOR_BACKWARD] = "tensor group" if tensor.backward_stream == "side" else DEFAULT_STREAM
        if tensor.partial_send and job.pipeline.ranks > 1:
            streams[PARTIAL_SEND] = DEFAULT_STREAM
    if data.ranks > 1:
        streams[GRADIENTS] = "data group" if data.overlap else DEFAULT_STREAM
        if data.sharding != "none":
            streams[PARAMETERS] = streams[GRADIENTS]
    return streams
