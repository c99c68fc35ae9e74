"""The four paths that a call can take, and the one function that chooses among them."""

import enum
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from softmax_xent._runtime.torch_private import (
    TracerWarning,
    is_jit_tracing,
    is_plain_eager,
    is_transformed,
    sees_only_operators,
)


class Path(enum.Enum):
    EAGER = "the kernels, through an autograd.Function"
    TRACED = "the kernels, through operators that a graph can record"
    REFERENCE = "plain torch operations"
    DTENSOR = "each rank computes on its own shard"


EAGER, TRACED, REFERENCE, DTENSOR = Path
PLAIN_TYPES = Tensor, torch.nn.Parameter


class DeferredLogits(Tensor):
    """The base class of a fused head's output. A public function that gets one forwards its call to
    `__torch_function__`, which runs the linear form or makes the logits."""


# torch.jit.trace warns of every check of a shape. torch silences its own checks in the same way.
warnings.filterwarnings("ignore", category=TracerWarning, module=r"softmax_xent\.")


def choose(input: Tensor, tensors: Sequence[Tensor | None]) -> Path:
    """Returns the path for a call on `tensors`, which runs on the device of `input`."""
    if not (input.is_cuda or input.is_cpu):
        path = REFERENCE
    elif not is_compiling() and is_plain_eager():
        path = EAGER
    elif is_transformed():
        path = REFERENCE
    elif is_compiling() or sees_only_operators():
        path = TRACED
    else:  # a TorchScript trace is often run where this package is not installed
        path = REFERENCE if is_jit_tracing() else EAGER
    for tensor in tensors:
        if tensor is None or type(tensor) in PLAIN_TYPES:
            continue
        if is_dtensor(tensor):
            return DTENSOR
        # Tracers pass subclasses of their own, but none that wraps other tensors.
        if path is EAGER or hasattr(tensor, "__tensor_flatten__"):
            path = REFERENCE
    return path


def pass_to_deferred(logits: Any, function: Any, *arguments: Any, **keywords: Any) -> Any:
    return logits.__torch_function__(function, (), arguments, keywords)


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES


def is_dtensor(tensor: Tensor) -> bool:
    dtensor = sys.modules.get("torch.distributed.tensor")  # importing it takes most of a second
    return dtensor is not None and isinstance(tensor, dtensor.DTensor)


def may_call_operator(tensor: Tensor) -> bool:
    """Whether a call on the reference path may pass `tensor` to one of our operators."""
    if is_compiling():
        return not hasattr(tensor, "__tensor_flatten__")
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not is_jit_tracing()
