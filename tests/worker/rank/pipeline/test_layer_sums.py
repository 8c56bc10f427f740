import pytest
import torch

from stageward_worker.rank.pipeline.non_finite import LayerSums
from stageward_worker.rank.profiling.meter import Meter


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("factor", [2.0, torch.nan])
def test_on_the_cpu_a_finite_microbatch_leaves_no_tensor_behind(dtype, factor):
    sums, inputs = LayerSums(), torch.ones(3, dtype=dtype, requires_grad=True)
    with Meter() as meter:
        sums.follow(0, 0, [inputs], output := inputs * factor)
        torch.autograd.grad(output.abs().sum(), inputs)
        del output
    assert (meter.live == 0) == (factor == 2)
