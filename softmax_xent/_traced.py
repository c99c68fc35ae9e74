"""Functional operators for torch.compile and torch.export, which cannot keep an autograd.Function.

They take two passes: Inductor copies a saved tensor that backward writes to, so a guess would gain
nothing.
"""

from typing import Any

import torch
from torch import Tensor

from softmax_xent import _kernels
from softmax_xent._options import MEAN, Options


@torch.library.custom_op("softmax_xent::loss", mutates_args=())
def loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    normalizer: Tensor | None,
    dim: int,
    ignore_index: int,
    smoothing: float,
    reduction: int,
    from_logits: bool,
    loss_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    if input.is_cuda:
        _kernels.before_cuda_call()
    options = Options(dim, ignore_index, smoothing, reduction, from_logits, loss_dtype)
    result, state = _kernels.forward(_kernels.LOSS, input, target, weight, normalizer, options)
    # The rest of the state is scratch. Only the mean has a factor.
    return result, state[:1] if reduction == MEAN else state[:0]


@loss.register_fake
def _(
    input: Tensor, target: Tensor, weight: Tensor | None, normalizer: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    checked = Options(*options)
    factor = input.new_empty(int(checked.reduction == MEAN), dtype=torch.float64)
    return _kernels.new_loss(input, checked), factor


@torch.library.custom_op("softmax_xent::gradient", mutates_args=())
def gradient(
    argument: int,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    upstream: Tensor,
    state: Tensor,
    dim: int,
    ignore_index: int,
    smoothing: float,
    reduction: int,
    from_logits: bool,
    loss_dtype: torch.dtype,
) -> Tensor:
    """With respect to the input, the target or the weight: `argument` 0, 1 or 2."""
    options = Options(dim, ignore_index, smoothing, reduction, from_logits, loss_dtype)
    return _kernels.gradient(argument, input, target, weight, upstream, state, options)


@gradient.register_fake
def _(argument: int, input: Tensor, target: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return (
        weight.new_empty(weight.shape)
        if argument == 2
        else torch.empty_like((input, target)[argument])
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.options = inputs[4:]


def _backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    input, target, weight, state = ctx.saved_tensors
    grads = [
        gradient(argument, input, target, weight, upstream, state, *ctx.options) if needed else None
        for argument, needed in enumerate(ctx.needs_input_grad[:3])
    ]
    return (*grads, None, *(None for _ in ctx.options))


loss.register_autograd(_backward, setup_context=_save)
