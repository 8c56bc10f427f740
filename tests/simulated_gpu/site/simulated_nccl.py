"""nccl4py asks cuda-core for a communicator's device, which would need the real driver."""

import sys
from types import SimpleNamespace

sys.modules["nccl.core.communicator"].Device = lambda index: SimpleNamespace(device_id=index)
