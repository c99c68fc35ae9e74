"""`accumulate_main_grad`: Megatron's convention for adding a weight's gradient to a buffer.

Its DDP has a hook that runs once autograd has delivered a weight's gradient. The hook adds that to
`main_grad`, unless `grad_added_to_main_grad` is set and `zero_out_wgrad` is not.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softmax_xent._runtime import paths, torch_private
from softmax_xent._runtime.op import Op

EAGER_ONLY = (
    "accumulate_main_grad needs an eager call on plain tensors. It has no second derivative, and "
    "does not work under torch.func, tracing or compiled autograd"
)


def call_eagerly(op: Op[Any], options: Any, *tensors: Any) -> Sequence[Tensor]:
    """Calls an Op whose second tensor is a weight with a `main_grad`."""
    if torch.compiler.is_dynamo_compiling():
        eagerly = torch.compiler.disable(call_eagerly, reason="accumulate_main_grad is eager only")
        return eagerly(op, options, *tensors)  # type: ignore[no-any-return]
    if paths.choose(tensors[0], tensors) is not paths.EAGER:
        raise NotImplementedError(EAGER_ONLY)
    check(tensors[1])
    return op(options, *tensors)


def check(weight: Any) -> None:
    buffer = getattr(weight, "main_grad", None)
    if hasattr(weight, "__fsdp_param__"):
        raise NotImplementedError("accumulate_main_grad cannot take a weight of Megatron's FSDP")
    if not isinstance(buffer, Tensor) or not weight.is_leaf:
        raise ValueError(
            "accumulate_main_grad needs linear_weight to be a parameter with a main_grad, as "
            "Megatron's DDP gives it. A slice or a cast of one has none"
        )
    fits = (buffer.shape, buffer.device) == (weight.shape, weight.device)
    if not fits or not buffer.is_contiguous() or not buffer.is_floating_point():
        raise ValueError(
            f"linear_weight.main_grad must be contiguous floats of shape {list(weight.shape)} on "
            f"{weight.device}, but it is {buffer.dtype} of shape {list(buffer.shape)} and strides "
            f"{list(buffer.stride())} on {buffer.device}"
        )


def destination(weight: Any) -> Tensor:
    """Returns what this backward pass adds the gradient to. A pass that would not touch `.grad`,
    as in `torch.autograd.grad`, must not touch `main_grad` either."""
    check(weight)
    buffer: Tensor = weight.main_grad
    return buffer if torch_private.will_accumulate_grad(weight) else torch.zeros_like(buffer)


def gradient_for_autograd(weight: Any, filled: Tensor) -> Tensor | None:
    if filled is not weight.main_grad:
        return filled
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None

    def signal(total: Tensor) -> None:
        """Tells DDP that `main_grad` is up to date. If the weight also has an ordinary gradient, as
        a tied embedding does, that flag could make DDP drop it, so it is not set."""
        handle.remove()
        if torch_private.is_zero_tensor(total) or getattr(weight, "zero_out_wgrad", False):
            weight.grad_added_to_main_grad = True

    handle = weight.register_hook(signal)
    # DDP's hook runs only if the weight gets a gradient, so it gets a tensor of zeros that takes no
    # memory. Autograd cannot add to such a tensor, so an earlier one is removed first.
    if weight.grad is not None and torch_private.is_zero_tensor(weight.grad):
        weight.grad = None
    dtype = weight.grad_dtype or weight.dtype
    return torch_private.zero_tensor(weight.shape, dtype=dtype, device=weight.device)
