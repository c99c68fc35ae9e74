"""The pointwise losses that users call."""

import math

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import _reduction

from softmax_xent import _checks, _kernels, _routing, _storage
from softmax_xent._options import accumulator
from softmax_xent._pointwise.autograd import loss_and_factor
from softmax_xent._pointwise.call import Options, reference
from softmax_xent._symbolic import shapes_match

_REAL_DTYPES = _checks.FLOAT_DTYPES | _checks.LABEL_DTYPES | {torch.bool}


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
    *,
    ignore_index: int | None = None,
) -> Tensor:
    """A drop-in for torch's function of this name, which also takes integer and bool targets.

    Args:
        ignore_index: Elements with this target have no loss, and the mean does not count them.
    """
    if size_average is not None or reduce is not None:
        reduction = _reduction.legacy_get_string(size_average, reduce)
    _check_pair(input, target)
    if weight is not None:
        weight = _checked_factor("weight", weight, input)
    if pos_weight is not None:
        pos_weight = _checked_factor("pos_weight", pos_weight, input)
    if ignore_index is not None:
        ignore_index = _checks.as_integer("ignore_index", ignore_index)
        _checks.check_ignore_index(ignore_index)
    dtype = target.dtype if target.is_floating_point() else input.dtype
    options = Options(
        _kernels.BINARY,
        _reduction.get_enum(reduction),
        _under_autocast(dtype, input),
        0.0,
        ignore_index,
    )
    return _loss(input, target, weight, pos_weight, options)


def hinge_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", *, margin: float = 1.0
) -> Tensor:
    """max(0, margin − input·target), for targets of ±1. The gradient at the corner is 0."""
    _check_pair(input, target)
    if not target.dtype.is_signed:
        raise TypeError(f"target must hold −1 and 1, which {target.dtype} cannot")
    margin = _checks.as_constant("margin", margin)
    if not -math.inf < margin < math.inf:
        raise ValueError(f"margin must be finite, but got {margin}")
    dtype = _under_autocast(torch.promote_types(input.dtype, target.dtype), input)
    options = Options(_kernels.HINGE, _reduction.get_enum(reduction), dtype, margin)
    return _loss(input, target, None, None, options)


def _loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    options: Options,
) -> Tensor:
    tracing, tensors = is_compiling(), (input, target, weight, pos_weight)
    target_needs_grad = target.requires_grad and torch.is_grad_enabled()
    if target_needs_grad or not _routing.suits_kernels(input, tensors, tracing):
        return reference(*tensors, options)[0]
    for_backward = input.requires_grad and torch.is_grad_enabled()
    loss: Tensor = loss_and_factor(tracing, *tensors, for_backward, tracing, *options)[0]
    return loss


def _under_autocast(dtype: torch.dtype, input: Tensor) -> torch.dtype:
    return accumulator(dtype) if _checks.under_autocast(input.device.type) else dtype


def _check_pair(input: Tensor, target: Tensor) -> None:
    _checks.check_tensor("input", input, input)
    _check_real("target", target, input)
    if not shapes_match(target.shape, input.shape):
        raise ValueError(
            f"target has shape {list(target.shape)}, but must have that of input, "
            f"{list(input.shape)}"
        )
    _checks.check_float_dtype("input", input.dtype)


def _check_real(name: str, tensor: Tensor, input: Tensor) -> None:
    _checks.check_tensor(name, tensor, input)
    if tensor.dtype not in _REAL_DTYPES:
        raise RuntimeError(f"{name} must hold floats, integers or bools, not {tensor.dtype}")


def _checked_factor(name: str, factor: Tensor, input: Tensor) -> Tensor:
    # torch lets a 0-d tensor on the CPU stand beside tensors on a GPU.
    if isinstance(factor, Tensor) and factor.is_cpu and factor.dim() == 0:
        _storage.check(**{name: factor})
        factor = factor.to(input.device, non_blocking=True)
    _check_real(name, factor, input)
    _checks.check_broadcast(name, factor.shape, input.shape, "the shape of input")
    if factor.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(f"{name} gets no gradient, so it must not require one; detach it")
    return factor
