"""The C functions of `driver/python_api.cpp`.

Call them through `holding_gil` where torch keeps the GIL for the same call, and through `releasing_gil` elsewhere.
That difference decides whether a blocked driver freezes one thread or the whole process.
"""

import ctypes
import os
from pathlib import Path

import torch

LIBRARIES = Path(os.environ["SIM_LIBRARIES"])
_MAY_FAIL = ("record", "wait", "query", "time_of", "synchronize_event", "synchronize_device", "sleep", "write_value")


def _raise_if_failed(message, *_):
    if message:
        raise torch.AcceleratorError(message.decode())


def _load(kind):
    library = kind(LIBRARIES / "libsim_driver.so")
    library.sim_create_event.restype = ctypes.c_void_p
    library.sim_peak_bytes.restype = ctypes.c_size_t
    library.sim_stop_trace.restype = ctypes.c_char_p
    for name in _MAY_FAIL:
        function = getattr(library, f"sim_{name}")
        function.restype, function.errcheck = ctypes.c_char_p, _raise_if_failed
    return library


holding_gil, releasing_gil = _load(ctypes.PyDLL), _load(ctypes.CDLL)
