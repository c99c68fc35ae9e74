"""`softmax`, `log_softmax` and `logsumexp`. What the kernels cannot take goes to torch's own."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.jit._trace import is_tracing as is_jit_tracing

from softmax_xent import _C, _checks, _routing, _storage
from softmax_xent._kernels import (
    LOG_SOFTMAX,
    LOG_SOFTMAX_BACKWARD,
    LOGSUMEXP,
    SOFTMAX,
    SOFTMAX_BACKWARD,
    require_cuda_build,
    walk_softmax,
)
from softmax_xent._operation import Operation
from softmax_xent._options import accumulator, row_shape
from softmax_xent._symbolic import is_known


def softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """A drop-in for `torch.softmax`."""
    return _normalized(input, dim, dtype, False)


def log_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """A drop-in for `torch.log_softmax`."""
    return _normalized(input, dim, dtype, True)


def logsumexp(
    input: Tensor, dim: int | tuple[int, ...] | list[int], keepdim: bool = False
) -> Tensor:
    """A drop-in for `torch.logsumexp`."""
    tracing = is_compiling()
    dims = dim if isinstance(dim, (tuple, list)) else (dim,)
    if len(dims) != 1 or type(keepdim) is not bool or not _suits_kernels(input, dims[0], tracing):
        return torch.logsumexp(_checked(input), dim, keepdim)
    axis = dims[0] % input.dim()
    result: Tensor = _logsumexp(tracing, input, axis, _default_dtype(input))
    return result.unsqueeze(axis) if keepdim else result


def _normalized(input: Tensor, dim: int, dtype: torch.dtype | None, log: bool) -> Tensor:
    tracing = is_compiling()
    known_dtype = dtype is None or (type(dtype) is torch.dtype and dtype in _checks.FLOAT_DTYPES)
    torchs_own = torch.log_softmax if log else torch.softmax
    if not known_dtype or not _suits_kernels(input, dim, tracing):
        return torchs_own(_checked(input), dim, dtype)
    dtype = dtype or _default_dtype(input)
    if dtype is not input.dtype:
        _storage.check(input=input)
        # torch makes this one conversion within its kernel, which saves more than ours would.
        if input.is_cuda and input.dtype is torch.float16 and dtype is torch.float32:
            return torchs_own(input, dim, dtype)
        input = input.to(dtype)
    result: Tensor = _softmax(tracing, input, dim % input.dim(), log)
    return result


def _suits_kernels(input: Tensor, dim: object, tracing: bool) -> bool:
    """Bad arguments do not, so their errors are torch's."""
    if not isinstance(input, Tensor) or not _routing.suits_kernels(input, (input,), tracing):
        return False
    if (
        is_jit_tracing()
        or input.dtype not in _checks.FLOAT_DTYPES
        or input.layout is not torch.strided
    ):
        return False
    rank = input.dim()
    if input.is_nested or type(dim) is not int or not -rank <= dim < rank <= _C.MAX_STRIDED_RANK:
        return False
    if tracing:  # a size may depend on data, so the operators take an empty input too
        return not is_known(input.numel() == 0) and not is_known(input.shape[dim] > _C.MAX_CLASSES)
    return input.numel() > 0 and input.shape[dim] <= _C.MAX_CLASSES


def _checked(input: Tensor) -> Tensor:
    """For torch's own function, which raises all other errors itself."""
    if isinstance(input, Tensor) and not input.is_nested:
        _storage.check(input=input)
    return input


def _default_dtype(input: Tensor) -> torch.dtype:
    # Autocast leaves these functions alone on the CPU.
    widens = input.is_cuda and torch.is_autocast_enabled("cuda")
    return accumulator(input.dtype) if widens else input.dtype


def _like_result(tensor: Tensor) -> Tensor:
    """The result is contiguous, as torch's is, and a walk is quick only if its arrays lie alike."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _walk(function: int, input: Tensor, dim: int, output: Tensor, *upstream: Tensor) -> Tensor:
    if input.is_cuda:
        require_cuda_build()
    walk_softmax(input, output, function | dim << 4, *upstream)
    return output


def _softmax_forward(input: Tensor, dim: int, log: bool) -> Tensor:
    output = torch.empty_like(input, memory_format=torch.contiguous_format)
    if input.stride(-1) != 1:
        _storage.check(input=input)
    return _walk(LOG_SOFTMAX if log else SOFTMAX, _like_result(input), dim, output)


def _save_result(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.dim, ctx.log = inputs
    ctx.save_for_backward(output)


def gradient_through(
    result: Tensor, upstream: Tensor, dim: int, log: bool, by_reference: bool
) -> Tensor:
    """Of the input of a softmax, or of its log."""
    _storage.check(result=result)
    if by_reference:
        own = torch._log_softmax_backward_data if log else torch._softmax_backward_data
        return own(upstream, result, dim, result.dtype)
    function, grad = LOG_SOFTMAX_BACKWARD if log else SOFTMAX_BACKWARD, torch.empty_like(result)
    return _walk(function, result, dim, grad, _like_result(upstream))


def _softmax_backward(ctx: Any, by_reference: bool, upstream: Tensor) -> list[Tensor]:
    (result,) = ctx.saved_tensors
    return [gradient_through(result, upstream, ctx.dim, ctx.log, by_reference)]


_softmax = Operation(
    "softmax(Tensor input, int dim, bool log) -> Tensor",
    _softmax_forward,
    _save_result,
    _softmax_backward,
    lambda input, *_: input.new_empty(input.shape),
)


def _empty_logsumexp(input: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return input.new_empty(row_shape(input.shape, dim), dtype=dtype)


def _logsumexp_forward(input: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    result = _empty_logsumexp(input, dim, dtype)
    return _walk(LOGSUMEXP, input, dim, result) if input.numel() else result.fill_(-torch.inf)


def _save_input(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, ctx.dim, _ = inputs
    ctx.save_for_backward(input)


def _logsumexp_backward(ctx: Any, by_reference: bool, upstream: Tensor) -> list[Tensor]:
    """From the input alone, since the rounded result would spoil every element at large offsets."""
    (input,) = ctx.saved_tensors
    if by_reference:
        _storage.check(input=input)
        probabilities = input.softmax(ctx.dim, accumulator(input.dtype))
        return [(probabilities * upstream.unsqueeze(ctx.dim)).to(input.dtype)]
    return [_walk(LOGSUMEXP, input, ctx.dim, torch.empty_like(input), upstream)]


_logsumexp = Operation(
    "logsumexp(Tensor input, int dim, ScalarType dtype) -> Tensor",
    _logsumexp_forward,
    _save_input,
    _logsumexp_backward,
    _empty_logsumexp,
)
