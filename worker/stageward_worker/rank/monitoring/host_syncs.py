"""Finds the lines of a workload that make the host wait for the device, which ends every overlap.

It goes by what the code asks for and not by what happens, so it works on the CPU too. Tensors count as on the
device unless the workload made them without naming one, or only from such tensors.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from stageward_worker.private_torch import tree_leaves

_READS = {
    *("item", "tolist", "numpy", "cpu", "equal", "allclose", "is_nonzero", "__array__", "__contains__"),
    *("__bool__", "__int__", "__float__", "__complex__", "__index__", "__repr__", "__format__"),
}
_SIZED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
_TORCH = f"{Path(torch.__file__).parent}/"
_MOST = 20


class HostSyncCheck(TorchFunctionMode):
    """While entered, sees every torch call, and keeps one warning for each line that would make the host wait."""

    def __init__(self) -> None:
        super().__init__()
        self.warnings: dict[tuple[str, int], str] = {}
        self._on_host = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling():  # The compiler traces this method too, and cannot follow the rest of it.
            return func(*args, **(kwargs or {}))
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        result = func(*args, **kwargs)
        tensors = [value for value in tree_leaves((args, dict(kwargs))) if isinstance(value, torch.Tensor)]
        on_device = [tensor for tensor in tensors if tensor not in self._on_host]
        target, blocking = _target(name, args, kwargs), not kwargs.get("non_blocking")
        from_host = (not on_device and name in ("tensor", "as_tensor")) or (
            name in ("to", "cuda") and args[0] in self._on_host
        )
        if on_device and blocking and (name in _READS or (target == "host" and name == "to")):
            self._warn(f"{name.strip('_')}() reads a tensor's values")
        elif on_device and _sized_by_values(name, args, kwargs):
            self._warn("the result's size depends on a tensor's values")
        elif blocking and ((from_host and target == "device") or name == "new_tensor"):
            self._warn("a blocking copy to the device")
        if target == "host" or (target is None and not on_device):
            for value in tree_leaves(result):
                # On the CPU, a copy to the host hands back the same tensor, which still stands for one on the device.
                if isinstance(value, torch.Tensor) and not any(value is tensor for tensor in on_device):
                    self._on_host[value] = None
        elif target == "device" and isinstance(result, torch.Tensor):
            self._on_host.pop(result, None)
        return result

    def _warn(self, cause: str) -> None:
        frame: Any = sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith((_TORCH, __file__)):
            frame = frame.f_back
        file, line = frame.f_code.co_filename, frame.f_lineno
        if len(self.warnings) < _MOST:
            self.warnings.setdefault(
                (file, line),
                f"Host synchronisation at {file}:{line}: {cause}. On a GPU the host waits for the device there, so "
                "communication cannot overlap compute. Keep the value in a tensor, or move this into microbatch().",
            )


def _target(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """Return where a call puts its result: "host", "device", or None if it does not say.

    Only `.cpu()` and the string "cpu" mean the host. A `torch.device` or a tensor counts as the device even on the CPU,
    since it is usually taken from another tensor.
    """
    if name in ("cpu", "cuda"):
        return "host" if name == "cpu" else "device"
    named = [kwargs.get("device"), *(args[1:2] if name == "to" else ())]
    device = next((value for value in named if isinstance(value, str | torch.device | torch.Tensor)), None)
    return None if device is None else "host" if isinstance(device, str) and device == "cpu" else "device"


def _sized_by_values(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if name == "__getitem__":
        return any(isinstance(index, torch.Tensor) and index.dtype == torch.bool for index in tree_leaves(args[1]))
    return name in _SIZED_BY_VALUES or (name == "where" and len(args) + len(kwargs) == 1)
