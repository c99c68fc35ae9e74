"""The public softmax functions. Arguments that the kernels cannot take go to torch's own."""

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._runtime.checks import FLOAT_DTYPES, metadata
from softmax_xent._runtime.rows import accumulator
from softmax_xent._runtime.symbolic import is_known
from softmax_xent._softmax.op import logsumexp_op, softmax_op


def softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Computes exp(x) / Σ exp(x) along one axis, as `torch.softmax` does.

    Args:
        input: The logits, of any shape. 16-bit floats are summed in float32.
        dim: The axis of the classes.
        dtype: If given, the input is cast to it first.

    Returns:
        A contiguous tensor with the shape of `input`.

    Raises:
        IndexError: `dim` is out of range. Every other error is also torch's.
    """
    return _normalized(input, dim, dtype, False)


def log_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Computes x − log Σ exp(x) along one axis, as `torch.log_softmax` does.

    Args:
        input: The logits, of any shape. 16-bit floats are summed in float32.
        dim: The axis of the classes.
        dtype: If given, the input is cast to it first.

    Returns:
        A contiguous tensor with the shape of `input`.

    Raises:
        IndexError: `dim` is out of range. Every other error is also torch's.
    """
    return _normalized(input, dim, dtype, True)


def logsumexp(
    input: Tensor, dim: int | tuple[int, ...] | list[int], keepdim: bool = False
) -> Tensor:
    """Computes log Σ exp(x) without overflow, as `torch.logsumexp` does.

    Args:
        input: The logits, of any shape. 16-bit floats are summed in float32.
        dim: The axis to reduce. Several axes at once go to torch's own function.
        keepdim: Keeps that axis, at size 1.

    Returns:
        A tensor with the shape of `input` without `dim`.

    Raises:
        IndexError: `dim` is out of range. Every other error is also torch's.
    """
    dims = dim if isinstance(dim, (tuple, list)) else (dim,)
    if len(dims) != 1 or type(keepdim) is not bool or not _suits_kernels(input, dims[0]):
        return torch.logsumexp(input, dim, keepdim)
    axis = dims[0] % input.dim()
    (result,) = logsumexp_op((axis, _default_dtype(input)), input)
    return result.unsqueeze(axis) if keepdim else result


def _normalized(input: Tensor, dim: int, dtype: torch.dtype | None, log: bool) -> Tensor:
    known_dtype = dtype is None or (type(dtype) is torch.dtype and dtype in FLOAT_DTYPES)
    torchs_own = torch.log_softmax if log else torch.softmax
    if not known_dtype or not _suits_kernels(input, dim):
        return torchs_own(input, dim, dtype)
    dtype = dtype or _default_dtype(input)
    if dtype is not input.dtype:
        # torch fuses this one conversion into its kernel, which beats a cast followed by ours.
        if input.is_cuda and input.dtype is torch.float16 and dtype is torch.float32:
            return torchs_own(input, dim, dtype)
        input = input.to(dtype)
    return softmax_op((dim % input.dim(), log), input)[0]


def _suits_kernels(input: Tensor, dim: object) -> bool:
    """Whether our kernels take the call. Bad arguments give False, so that torch raises."""
    if not isinstance(input, Tensor) or input.is_nested:
        return False
    _, dtype, _, layout = metadata("input", input)  # torch's functions would not check its storage
    if dtype not in FLOAT_DTYPES or layout is not torch.strided or type(dim) is not int:
        return False
    if not -input.dim() <= dim < input.dim() <= _C.MAX_STRIDED_RANK:
        return False
    # A size may depend on data, so the operators take an empty input too.
    return not is_known(input.numel() == 0) and not is_known(input.shape[dim] > _C.MAX_CLASSES)


def _default_dtype(input: Tensor) -> torch.dtype:
    # Autocast runs these functions in float32 on a GPU, and leaves them alone on the CPU.
    widens = input.is_cuda and torch.is_autocast_enabled("cuda")
    return accumulator(input.dtype) if widens else input.dtype
