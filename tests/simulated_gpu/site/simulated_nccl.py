"""Has the real nccl4py use the simulated `libnccl`."""

import ctypes
import sys
from types import SimpleNamespace

from simulated_driver import LIBRARIES

ctypes.CDLL(LIBRARIES / "libnccl.so.2", ctypes.RTLD_GLOBAL)  # nccl4py takes a library that is already loaded.

# It asks cuda-core for a communicator's device, which would need the real driver.
sys.modules["nccl.core.communicator"].Device = lambda index: SimpleNamespace(device_id=index)
