"""Checks a pointwise loss's other tensors against its input."""

import torch
from torch import Tensor

from softmax_xent._runtime import checks

_REAL_DTYPES = checks.FLOAT_DTYPES | checks.LABEL_DTYPES | {torch.bool}


def check_real(name: str, dtype: torch.dtype) -> None:
    if dtype not in _REAL_DTYPES:
        raise RuntimeError(f"{name} must hold floats, integers or bools, not {dtype}")


def beside(name: str, tensor: Tensor, input: Tensor) -> Tensor:
    """Checks `tensor` against `input`. As torch does, it accepts a 0-d CPU tensor, and moves it."""
    if isinstance(tensor, Tensor) and tensor.dim() == 0 and tensor.is_cpu:
        checks.metadata(name, tensor)
        return tensor.to(input.device, non_blocking=True)
    return tensor


def check_weight(name: str, weight: Tensor, input: Tensor) -> Tensor:
    weight = beside(name, weight, input)
    checks.check_tensor(name, weight, input)
    check_real(name, weight.dtype)
    checks.check_broadcast(name, weight.shape, input.shape, "the shape of input")
    if weight.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(f"{name} gets no gradient, so it must not require one; detach it")
    return weight
