"""Gives `cuda.bindings` the one function of the real driver that the back end calls itself."""

import ctypes
import sys

import torch
from simulated_driver import holding_gil, releasing_gil

driver = sys.modules["cuda.bindings.driver"]


def write_value(stream, address, value, flags):
    if not holding_gil.sim_has_stream_writes():
        return (driver.CUresult.CUDA_ERROR_NOT_SUPPORTED,)
    try:
        releasing_gil.sim_write_value(stream, ctypes.c_void_p(address), value)
    except torch.AcceleratorError:
        return (driver.CUresult.CUDA_ERROR_ASSERT,)
    return (driver.CUresult.CUDA_SUCCESS,)


driver.cuStreamWriteValue32 = write_value
