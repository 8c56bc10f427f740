"""Matrix multiplication, through the faster of the two libraries that torch has for the CPU.

Torch multiplies float32 with MKL, which leaves an AMD processor's AVX-512 unused. oneDNN is about twice as fast there.
The choice goes by the kind of processor and never by a timing, so that the same machine always gives the same bits.
"""

from functools import cache
from pathlib import Path

import torch

from stageward_worker.private_torch import onednn, onednn_linear

_LONGEST_SUM = 4096
"""oneDNN slows down where it sums over more rows of the right matrix than this."""
_BLOCK_ELEMENTS = 1 << 19
"""oneDNN cannot add in place, so it makes the product in blocks that stay in the cache."""
_BLOCK_COLUMNS = 2048
"""MKL first copies the right matrix into a layout of its own. With so many columns, that copy stays in the cache."""


def matmul(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if not _suits_onednn(left, right):
        if bias is None and _suits_blocks(left, right):
            return _in_blocks(left, right)
        return left @ right if bias is None else torch.addmm(bias, left, right)
    if len(right) <= _LONGEST_SUM or not right.is_contiguous():
        return _onednn(left, right, bias)
    first, *others = zip(left.split(_LONGEST_SUM, dim=1), right.split(_LONGEST_SUM), strict=True)
    total = _onednn(*first, bias)
    for pair in others:
        total += _onednn(*pair)
    return total


def matmul_as(dtype: torch.dtype, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Multiply, into a type that may be wider than the factors'."""
    if dtype != left.dtype and _can_widen(left):
        return torch.mm(left, right, out_dtype=dtype)
    return matmul(left, right).to(dtype)


def add_matmul(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """The total's type may be wider than the factors'."""
    if total.dtype != left.dtype:
        if _can_widen(left):
            torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
        else:
            total += left @ right
        return
    if not _suits_onednn(left, right):
        total.addmm_(left, right)
        return
    rows = max(1, _BLOCK_ELEMENTS // total.shape[1])
    for block, factor in zip(total.split(rows), left.split(rows), strict=True):
        block += _onednn(factor, right)


def _can_widen(factor: torch.Tensor) -> bool:
    """Estimates run on fake tensors, which have no such kernel."""
    return type(factor) is torch.Tensor and factor.numel() > 0 and widens_products(factor.device)


@cache
def widens_products(device: torch.device) -> bool:
    """Whether torch can add a bf16 product to a float32 total in one kernel. The first call waits for the device.

    cuBLAS sums in float32 anyway, but some releases of torch refuse a total that is not in bf16.
    """
    if device.type != "cuda":
        return False
    factor = torch.ones(8, 8, dtype=torch.bfloat16, device=device)
    try:
        with torch.no_grad(), torch.autocast("cuda", enabled=False):
            total = torch.mm(factor.T, factor, out_dtype=torch.float32) + 2**-10
            torch.addmm(total, factor.T, factor, out_dtype=torch.float32, out=total)
    except (RuntimeError, TypeError):
        return False
    return bool((total == 16 + 2**-10).all())


def _suits_blocks(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Whether MKL would multiply these, and `right` is a weight as wide as a language model's head."""
    is_head = right.shape[1] > 8 * _BLOCK_COLUMNS and right.stride(0) == 1
    return is_head and _is_plain_on_cpu(left, right)


def _in_blocks(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    product = left.new_empty(len(left), right.shape[1])
    for factor, block in zip(right.split(_BLOCK_COLUMNS, dim=1), product.split(_BLOCK_COLUMNS, dim=1), strict=True):
        torch.mm(left, factor, out=block)
    return product


def _onednn(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    is_dense = right.is_contiguous() or right.T.is_contiguous()
    weight = (right if is_dense else right.contiguous()).T
    return onednn_linear(left, weight, bias)


def _suits_onednn(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Whether oneDNN can multiply these, and is faster here."""
    is_usable = onednn.holds and bool(torch.backends.mkldnn.enabled)
    return _is_plain_on_cpu(left, right) and is_usable and _is_amd_with_avx512()


def _is_plain_on_cpu(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Whether they are real float32 matrices, not empty, whose product needs no derivative."""
    is_float32 = type(left) is torch.Tensor and left.is_cpu and left.dtype == right.dtype == torch.float32
    return is_float32 and left.numel() > 0 and not torch.is_grad_enabled()


@cache
def _is_amd_with_avx512() -> bool:
    has_both = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return bool(has_both) and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
