"""Finds the lines of a workload that make the host wait for the device, which ends every overlap.

It goes by what the code asks for and not by what happens, so it works on the CPU too. Tensors count as on the
device unless the workload made them without naming one, or only from such tensors.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from stageward_worker.private_torch import tree_leaves
from stageward_worker.tensors.placeholders import users_frame

_READS = {
    *("item", "tolist", "numpy", "cpu", "equal", "allclose", "is_nonzero", "__array__", "__contains__"),
    *("__bool__", "__int__", "__float__", "__complex__", "__index__", "__repr__", "__format__"),
}
_SIZED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
_MAX_WARNINGS = 20

_Target = Literal["host", "device"] | None
"""Where a call puts its result, or None if the call does not say."""


class HostSyncCheck(TorchFunctionMode):
    """While entered, sees every torch call, and keeps one warning for each line that would make the host wait."""

    def __init__(self) -> None:
        super().__init__()
        self.warnings: dict[tuple[str, int], str] = {}
        self._on_host = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # The compiler traces this method too, and cannot follow the rest of it.
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        tensors = [value for value in tree_leaves((args, dict(kwargs))) if isinstance(value, torch.Tensor)]
        on_device = [tensor for tensor in tensors if tensor not in self._on_host]
        target = _target(name, args, kwargs)
        cause = self._cause_of_wait(name, args, kwargs, target, uses_device=bool(on_device))
        if cause:
            self._warn(cause)
        self._track_result(result, target, on_device)
        return result

    def _cause_of_wait(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], target: _Target, *, uses_device: bool
    ) -> str | None:
        """Say why a call would make the host wait, if it would. `uses_device` is whether an argument is there."""
        is_blocking = not kwargs.get("non_blocking")
        reads_values = name in _READS or (name == "to" and target == "host")
        if uses_device and is_blocking and reads_values:
            return f"{name.strip('_')}() reads a tensor's values"
        if uses_device and _sized_by_values(name, args, kwargs):
            return "the result's size depends on a tensor's values"
        converts_host_data = name in ("tensor", "as_tensor") and not uses_device
        moves_host_tensor = name in ("to", "cuda") and args[0] in self._on_host
        uploads = target == "device" and (converts_host_data or moves_host_tensor)
        if is_blocking and (uploads or name == "new_tensor"):
            return "a blocking copy to the device"
        return None

    def _track_result(self, result: Any, target: _Target, on_device: Sequence[torch.Tensor]) -> None:
        """Note whether a call's result counts as on the host. `on_device` are those of its arguments that do not."""
        if target == "host" or (target is None and not on_device):
            for value in tree_leaves(result):
                # On the CPU, a copy to the host hands back the same tensor, which still stands for one on the device.
                if isinstance(value, torch.Tensor) and not any(value is tensor for tensor in on_device):
                    self._on_host[value] = None
        elif target == "device" and isinstance(result, torch.Tensor):
            self._on_host.pop(result, None)

    def _warn(self, cause: str) -> None:
        frame = users_frame()
        file = frame.f_code.co_filename
        line = frame.f_lineno
        if len(self.warnings) < _MAX_WARNINGS:
            self.warnings.setdefault(
                (file, line),
                f"Host synchronisation at {file}:{line}: {cause}. On a GPU the host waits for the device there, so "
                "communication cannot overlap compute. Keep the value in a tensor, or move this into microbatch().",
            )


def _target(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Target:
    """Return where a call puts its result.

    Only `.cpu()` and the string "cpu" mean the host. A `torch.device` or a tensor counts as the device even on the CPU,
    since it is usually taken from another tensor.
    """
    if name == "cpu":
        return "host"
    if name == "cuda":
        return "device"
    candidates = [kwargs.get("device")]
    if name == "to":
        candidates += args[1:2]
    for candidate in candidates:
        if isinstance(candidate, str) and candidate == "cpu":
            return "host"
        if isinstance(candidate, str | torch.device | torch.Tensor):
            return "device"
    return None


def _sized_by_values(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the shape of a call's result depends on a tensor's values, as when indexing with a mask."""
    if name == "__getitem__":
        return any(isinstance(index, torch.Tensor) and index.dtype == torch.bool for index in tree_leaves(args[1]))
    return name in _SIZED_BY_VALUES or (name == "where" and len(args) + len(kwargs) == 1)
