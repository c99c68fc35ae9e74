"""The autograd.Function of eager calls: the guessed gradient, and the gradient in place."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from softmax_xent import _guess, _kernels, _memory, _reference
from softmax_xent._kernels import NO_EXTRAS, Extras, Part, Recipe
from softmax_xent._operation import bare_apply, needs_reference
from softmax_xent._options import NONE


def may_overwrite(input: Tensor, *others: Tensor | None) -> bool:
    """Whether autograd's version check would catch anybody who still needs the logits."""
    producer = (input if input._base is None else input._base).grad_fn
    if producer is None or _guess.under_saved_tensor_hooks() or _memory.may_overlap_itself(input):
        return False
    # What was saved through hooks is not checked, and they may have ended before this call.
    result = getattr(producer, "_raw_saved_result", None)
    saved = getattr(producer, "_raw_saved_tensors", ()) if result is None else (result,)
    if any(getattr(tensor, "unpack_hook", None) is not None for tensor in saved):
        return False
    return not _overlaps(input, *others)


def _overlaps(input: Tensor, *others: Tensor | None) -> bool:
    return any(_memory.may_overlap(input, other) for other in others if other is not None)


class CrossEntropy(torch.autograd.Function):
    # Not in setup_context style, which costs each call several microseconds.
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        normalizer: Tensor | None,
        sample_weight: Tensor | None,
        settings: tuple[Recipe, bool],  # as one, since autograd looks at each argument
    ) -> Any:
        recipe, inplace_backward = settings
        which_pass, grad, guess, extras = _kernels.LOSS, None, None, NO_EXTRAS
        inplace = inplace_backward and may_overwrite(input, target, weight, sample_weight)
        # The pass depends on the problem alone, so the loss's bits never depend on the guess.
        if recipe.options.reduction != NONE and ctx.needs_input_grad[0]:
            which_pass = _kernels.LOSS_AND_GUESS
            if not inplace and (guess := _guess.reserve(input)):
                grad = guess.grad
        if sample_weight is not None or recipe.has_extras:
            extras = Extras.of_forward(
                input, sample_weight, recipe.options, ctx.needs_input_grad[4]
            )
        loss, state = _kernels.forward(
            which_pass, input, target, weight, normalizer, recipe, extras, grad
        )
        ctx.save_for_backward(input, target, weight, normalizer, sample_weight)
        ctx.call, ctx.guess = (recipe, state, inplace, extras.results.bare_loss, None), guess
        if extras is NO_EXTRAS or not extras.results.stats:
            return loss
        ctx.set_materialize_grads(False)  # stats that are only logged must not spoil the guess
        return loss, *extras.results.stats

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        input, target, weight, normalizer, sample_weight = ctx.saved_tensors
        recipe, state, inplace, bare_loss, part = ctx.call
        needs = ctx.needs_input_grad
        # Autograd clones a gradient that anybody else refers to, and a second backward must not
        # write to one that it has handed out.
        guess, ctx.guess = ctx.guess, None
        if needs_reference(upstreams):
            function = partial(_reference.results, options=recipe.options)
            tensors = input, target, weight, normalizer, sample_weight
            return *_reference.gradients(function, tensors, needs[:5], upstreams), None

        upstream, extras, grad_sample_weight = upstreams[0], NO_EXTRAS, None
        if sample_weight is not None or recipe.has_extras or part:
            extras = Extras.of_backward(sample_weight, *upstreams[1:])._replace(part=part or Part())
        if upstream is None:
            upstream = state.new_zeros(())
            recipe = Recipe.of(input.shape, recipe.options.without_denominator())
        elif needs[4]:
            scale = _kernels.row_scale(upstream, state, recipe.options)
            grad_sample_weight = _kernels.sample_weight_gradient(bare_loss, scale)

        call = input, target, weight, upstream, state, recipe, extras
        grad_target = _kernels.gradient(_kernels.OF_TARGET, *call) if needs[1] else None
        grad_weight = _kernels.gradient(_kernels.OF_WEIGHT, *call) if needs[2] else None
        if not needs[0]:
            grad = None
        elif guess is not None:
            spoilt = extras is not NO_EXTRAS and extras.has_upstreams
            which_pass = _kernels.GRADIENT if spoilt else _kernels.GRADIENT_UNLESS_GUESSED
            grad = _kernels.backward(which_pass, *call, guess.grad)
        elif inplace and _is_last_use(input, *upstreams):
            grad = _kernels.backward(_kernels.GRADIENT, *call, input.detach())
            torch.autograd.graph.increment_version(input)
        else:
            grad = _kernels.backward(_kernels.GRADIENT, *call, torch.empty_like(input))
        return grad, grad_target, grad_weight, None, grad_sample_weight, None


apply = bare_apply(CrossEntropy)


def _is_last_use(input: Tensor, *upstreams: Tensor | None) -> bool:
    retained = torch._C._autograd._get_current_graph_task_keep_graph()
    return not retained and not _overlaps(input, *upstreams)
