"""Which calls the kernels can take, and what the others need before they go to the reference."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad

from softmax_xent import _C, _traced
from softmax_xent._options import Options

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def _is_plain(tensor: Tensor, tracing: bool) -> bool:
    # torch.export passes tensors of its own types.
    return type(tensor) in _PLAIN_TYPES or (tracing and not hasattr(tensor, "__tensor_flatten__"))


def suits_kernels(input: Tensor, tensors: tuple[Tensor | None, ...], tracing: bool) -> bool:
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    for tensor in tensors:
        if tensor is not None and type(tensor) is not Tensor and not _is_plain(tensor, tracing):
            return False
    return input.is_cuda or input.is_cpu


def for_dtensors(tensors: tuple[Tensor | None, ...]) -> Any:
    """The module for them, if there are any. Importing it takes most of a second."""
    dtensor = sys.modules.get("torch.distributed.tensor")
    if dtensor is None or not any(isinstance(tensor, dtensor.DTensor) for tensor in tensors):
        return None
    from softmax_xent import _dtensor

    return _dtensor


def vetted(input: Tensor, target: Tensor, options: Options, tracing: bool) -> Tensor:
    """Has the kernels look at labels that are bound for the reference, wherever they can."""
    has_kernels = input.is_cpu or (input.is_cuda and _C.CUDA_BUILD is not None)
    if target.is_floating_point() or not has_kernels:
        return target
    if _is_plain(target, tracing) or type(target).__torch_dispatch__ is Tensor.__torch_dispatch__:
        target = _traced.vetted_labels(target, input.shape[options.dim], options.ignore_index)
    return target
