"""The autograd.Function of eager calls: the guessed gradient, and the gradient in place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad

from softmax_xent import _guess, _kernels, _memory, _reference
from softmax_xent._kernels import Recipe
from softmax_xent._options import NONE


def _may_overwrite(input: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    """Whether autograd's version check would catch anybody who still needs the logits."""
    producer = (input if input._base is None else input._base).grad_fn
    if producer is None or _guess.under_saved_tensor_hooks() or _memory.may_overlap_itself(input):
        return False
    # What was saved through hooks is not checked, and they may have ended before this call.
    result = getattr(producer, "_raw_saved_result", None)
    saved = getattr(producer, "_raw_saved_tensors", ()) if result is None else (result,)
    if any(getattr(tensor, "unpack_hook", None) is not None for tensor in saved):
        return False
    return not any(_memory.may_overlap(input, t) for t in (target, weight) if t is not None)


class CrossEntropy(torch.autograd.Function):
    # Not in setup_context style, which costs each call several microseconds.
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        normalizer: Tensor | None,
        recipe: Recipe,
        inplace_backward: bool,
    ) -> Tensor:
        which_pass, grad, guess = _kernels.LOSS, None, None
        inplace = inplace_backward and _may_overwrite(input, target, weight)
        # The pass depends on the problem alone, so the loss's bits never depend on the guess.
        if recipe.options.reduction != NONE and ctx.needs_input_grad[0]:
            which_pass = _kernels.LOSS_AND_GUESS
            if not inplace and (guess := _guess.reserve(input)):
                grad = guess.grad
        loss, state = _kernels.forward(which_pass, input, target, weight, normalizer, recipe, grad)
        ctx.save_for_backward(input, target, weight, normalizer)
        ctx.call, ctx.guess = (recipe, state, inplace), guess
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        input, target, weight, normalizer = ctx.saved_tensors
        recipe, state, inplace = ctx.call
        needs = ctx.needs_input_grad
        # Autograd clones a gradient that anybody else refers to, and a second backward must not
        # write to one that it has handed out.
        guess, ctx.guess = ctx.guess, None
        if is_grad_enabled() or _is_transformed(upstream):
            grads = _reference.gradients(
                input, target, weight, normalizer, recipe.options, upstream, needs[:3]
            )
            return (*grads, None, None, None)

        call = input, target, weight, upstream, state, recipe
        grad_target = _kernels.gradient(_kernels.OF_TARGET, *call) if needs[1] else None
        grad_weight = _kernels.gradient(_kernels.OF_WEIGHT, *call) if needs[2] else None
        if not needs[0]:
            return None, grad_target, grad_weight, None, None, None
        if guess is not None:
            grad = _kernels.backward(_kernels.GRADIENT_UNLESS_GUESSED, *call, guess.grad)
        elif inplace and _is_last_use(input, upstream):
            grad = _kernels.backward(_kernels.GRADIENT, *call, input.detach())
            torch.autograd.graph.increment_version(input)
        else:
            grad = _kernels.backward(_kernels.GRADIENT, *call, torch.empty_like(input))
        return grad, grad_target, grad_weight, None, None, None


# Function.apply only adds a check for torch.func, which never comes this way, and microseconds.
apply: Callable[..., Tensor] = super(torch.autograd.Function, CrossEntropy).apply


def _is_last_use(input: Tensor, upstream: Tensor) -> bool:
    retained = torch._C._autograd._get_current_graph_task_keep_graph()
    return not retained and not _memory.may_overlap(input, upstream)


def _is_transformed(upstream: Tensor) -> bool:
    return (
        type(upstream) is not Tensor
        or _are_functorch_transforms_active()
        or is_legacy_batchedtensor(upstream)
        or forward_ad._current_level >= 0
    )
