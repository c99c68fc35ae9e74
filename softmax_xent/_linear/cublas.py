"""The linear forms' calls of torch's GEMM, with workarounds for its known faults."""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from softmax_xent._runtime import torch_private
from softmax_xent._runtime.torch_private import dispatch_mode_count

_FLOP_COUNTER = "torch.utils.flop_counter"
_AS_IT_IS = contextlib.nullcontext()
_setting_lock = threading.Lock()

# On Hopper, cuBLAS 13 may split the summed axis of a 16-bit GEMM into s parts, with s up to the
# number of SMs. If length // s is a multiple of 64, it drops the last length % s terms. So a
# multiple of 64 loses nothing, unless s is above 64. Sweeps on an H100 and an H200 found no part
# shorter than 1280, and more than 64 parts only where the result is a single block.
_LONGEST_UNSPLIT = 2048
_LONGEST_IN_FEW_PARTS = 65536
_BLOCK_SIDE = 256
_FEW_BLOCKS = 4


@functools.lru_cache(maxsize=256)
def safe_multiple(length: int) -> int:
    """Returns what a summed axis of this length must be a multiple of, in a 16-bit GEMM."""
    return 1 if length <= _LONGEST_UNSPLIT else 64


@functools.lru_cache(maxsize=256)
def safe_length(length: int) -> int:
    """Returns the length to which zeros must pad a summed axis."""
    return length + -length % safe_multiple(length)


def is_safe(rows: int, length: int, columns: int) -> bool:
    """Whether one 16-bit GEMM of these sizes sums all its terms."""
    return length % safe_multiple(length) == 0 and not _has_many_parts(rows, length, columns)


def scratch_bytes(length: int) -> int:
    """The most that `multiply` allocates for a summed axis of up to this length."""
    return 4 * _FEW_BLOCKS * _BLOCK_SIDE**2 if length > _LONGEST_IN_FEW_PARTS else 0


@functools.lru_cache(maxsize=256)
def _has_many_parts(rows: int, length: int, columns: int) -> bool:
    if length <= _LONGEST_IN_FEW_PARTS:
        return False
    return math.ceil(rows / _BLOCK_SIDE) * math.ceil(columns / _BLOCK_SIDE) <= _FEW_BLOCKS


@functools.cache
def has_wide_gemm(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch can multiply 16-bit floats to a float32 result, without upcast copies."""
    if device.type != "cuda":
        return False
    return dtype is not torch.bfloat16 or torch.cuda.get_device_capability(device) >= (8, 0)


def multiply(
    out: Tensor, left: Tensor, right: Tensor, adds: bool = False, bias: Tensor | None = None
) -> None:
    """Writes left·right + bias to `out`, or adds left·right to it.

    A 16-bit `out` would be rounded twice if the summed axis were split, so the caller must pad that
    axis to its `safe_length`.
    """
    length = right.shape[0]
    added, beta = (out, int(adds)) if bias is None else (bias, 1)
    if out.numel() == 0 or length == 0:
        if bias is not None:
            out.copy_(bias)
        elif not adds:
            out.zero_()
    elif left.itemsize > 2 and out.shape[1] == 1 and bias is None:
        out[:, 0].addmv_(left, right[:, 0], beta=beta)  # unlike a GEMM, it never uses TF32
    elif out.is_cpu and out.dtype is torch.bfloat16 and 1 in out.shape:
        # torch 2.10 takes a lone row or column to be contiguous, whatever its stride.
        left = left.contiguous() if out.shape[0] == 1 else left
        right = right.contiguous() if out.shape[1] == 1 else right
        out.copy_(torch.addmm(added, left, right, beta=beta, out=out.new_empty(out.shape)))
    elif left.itemsize > 2 or not has_wide_gemm(out.device, left.dtype):
        if out.dtype != left.dtype:
            left, right = left.to(out.dtype), right.to(out.dtype)
        torch.addmm(added, left, right, beta=beta, out=out)
    elif _has_many_parts(left.shape[0], *right.shape):
        sums = out.float() if bias is None else bias.expand_as(out).float()
        for start in range(0, length, _LONGEST_IN_FEW_PARTS):
            run = slice(start, start + _LONGEST_IN_FEW_PARTS)
            multiply(sums, left[:, run], right[run], adds or start > 0 or bias is not None)
        out.copy_(sums)
    elif out.dtype != left.dtype and (tail := length % safe_multiple(length)):
        multiply(out, left[:, :-tail], right[:-tail], adds, bias)
        multiply(out, left[:, -tail:], right[-tail:], True)
    else:
        with _float32_accumulation() if left.dtype is torch.float16 else _AS_IT_IS:
            if out.dtype == left.dtype:
                torch.addmm(added, left, right, beta=beta, out=out)
                return
            with _apart_from_flop_counter(left, right) if dispatch_mode_count() else _AS_IT_IS:
                torch.addmm(added, left, right, out.dtype, beta=beta, out=out)


def count_flops(rows: int, length: int, columns: int) -> None:
    """Reports one of our own GEMMs to an active `FlopCounterMode`, which cannot see it."""
    if dispatch_mode_count() and torch_private.has_dispatch_mode_from(_FLOP_COUNTER):
        torch.empty(rows, length, device="meta").mm(torch.empty(length, columns, device="meta"))


def _apart_from_flop_counter(
    left: Tensor, right: Tensor
) -> contextlib.AbstractContextManager[None]:
    """Hides a GEMM from `FlopCounterMode`. Before torch 2.14, that raises if the result's dtype
    differs from the operands'."""
    count_flops(left.shape[0], *right.shape)
    return torch_private.without_dispatch_modes_from(_FLOP_COUNTER)


@contextlib.contextmanager
def _float32_accumulation() -> Iterator[None]:
    """Turns the global `allow_fp16_accumulation` off, since it forbids a float32 result."""
    settings = torch.backends.cuda.matmul
    with _setting_lock:
        allowed, settings.allow_fp16_accumulation = settings.allow_fp16_accumulation, False
        try:
            yield
        finally:
            settings.allow_fp16_accumulation = allowed
