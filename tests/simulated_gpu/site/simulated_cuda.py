"""Replaces the parts of `torch.cuda` that a CPU build lacks."""

import ctypes
import itertools
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from simulated_driver import LIBRARIES, holding_gil, releasing_gil
from simulated_profiler import Profile

_CYCLES_PER_MICROSECOND = 2000
_CUDA = 1  # c10::DeviceType
_stream_pool = itertools.cycle(range(1, 33))  # Torch's wraps round too.


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self._handle, self._timed = ctypes.c_void_p(holding_gil.sim_create_event()), enable_timing

    def __del__(self, destroy=holding_gil.sim_destroy_event):
        destroy(self._handle)

    def record(self, stream=None):
        stream = stream or current_stream()
        releasing_gil.sim_record(self._handle, stream.device_index, stream.stream_id)

    def wait(self, stream=None):
        releasing_gil.sim_wait(self._handle, (stream or current_stream()).stream_id)

    def query(self):
        holding_gil.sim_query(self._handle, ctypes.byref(is_over := ctypes.c_bool()))
        return is_over.value

    def synchronize(self):
        releasing_gil.sim_synchronize_event(self._handle)

    def elapsed_time(self, end):
        began_s = self._fired_at_s()
        return 1000 * (end._fired_at_s() - began_s)

    def _fired_at_s(self):
        holding_gil.sim_time_of(self._handle, ctypes.byref(seconds := ctypes.c_double()))
        if not (self._timed and seconds.value):
            raise RuntimeError("Both events must be recorded, timed and completed before calculating elapsed time.")
        return seconds.value


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, stream_id=None):
        stream_id = next(_stream_pool) if stream_id is None else stream_id
        return super().__new__(cls, stream_id=stream_id, device_index=_index(device), device_type=_CUDA)

    @property
    def cuda_stream(self):
        return self.stream_id

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, other):
        self.wait_event(other.record_event())


def current_device():
    return holding_gil.sim_current_device()


def set_device(device):
    if not 0 <= _index(device) < holding_gil.sim_device_count():
        raise torch.AcceleratorError("CUDA error: invalid device ordinal")
    holding_gil.sim_exchange_device(_index(device))


def current_stream(device=None):
    return Stream(device, stream_id=holding_gil.sim_current_stream())


class Device:
    def __init__(self, target):
        self.idx = _index(target)

    def __enter__(self):
        self._before = holding_gil.sim_exchange_device(self.idx)

    def __exit__(self, *_):
        holding_gil.sim_exchange_device(self._before)


@contextmanager
def stream(target):
    before = holding_gil.sim_exchange_stream(target.stream_id)
    try:
        with Device(target.device):
            yield
    finally:
        holding_gil.sim_exchange_stream(before)


def _install():
    ctypes.CDLL(LIBRARIES / "libnccl.so.2", ctypes.RTLD_GLOBAL)  # nccl4py takes a library that is already loaded.
    aten = ctypes.CDLL(LIBRARIES / "libsim_aten.so")
    aten.sim_install()
    generators = tuple(torch.Generator(f"cuda:{index}") for index in range(holding_gil.sim_device_count()))
    for generator in generators:
        aten.sim_set_default_generator(ctypes.c_void_p(generator._cdata))
    replacements = {
        "Event": Event,
        "Stream": Stream,
        "_initialized": True,  # Torch's own start-up would look for the real driver.
        "_sleep": lambda cycles: releasing_gil.sim_sleep(cycles // _CYCLES_PER_MICROSECOND),
        "current_device": current_device,
        "current_stream": current_stream,
        "default_generators": generators,
        "default_stream": lambda device=None: Stream(device, stream_id=0),
        "device": Device,
        "device_count": lambda: holding_gil.sim_device_count(),
        "get_device_capability": lambda device=None: (8, 0),
        "get_device_name": lambda device=None: "simulated GPU",
        "get_device_properties": lambda device=None: SimpleNamespace(memory_clock_rate=0, memory_bus_width=0),
        "is_available": lambda: holding_gil.sim_device_count() > 0,
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: False,
        "max_memory_allocated": lambda device=None: holding_gil.sim_peak_bytes(),
        "set_device": set_device,
        "stream": stream,
        "synchronize": lambda device=None: releasing_gil.sim_synchronize_device(_index(device)),
    }
    vars(torch.cuda).update(replacements)
    vars(torch.cuda.random).update(current_device=current_device, device_count=torch.cuda.device_count)
    torch.profiler.profile = Profile
    histc = torch.histc  # Unlike the CPU's, CUDA's takes whole numbers too.
    torch.histc = lambda x, *args, **more: histc(x if x.is_floating_point() else x.double(), *args, **more).to(x.dtype)


_install()
