"""Operators for torch.compile and torch.export, which cannot keep an autograd.Function."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from softmax_xent import _guess, _kernels, _one_pass, _reference
from softmax_xent._kernels import Recipe
from softmax_xent._options import MEAN, NONE, SUM, Options, row_shape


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
    for_backward: bool = False,
) -> tuple[Tensor, Tensor]:
    if forward_ad._current_level >= 0:  # torch would take this operator's tangent to be zero
        raise NotImplementedError(
            "an exported softmax_xent loss has no forward-mode derivative; call the loss itself"
        )
    if input.is_cuda:
        _kernels.before_cuda_call()
    options = Options(dim, ignore_index, smoothing, reduction, from_logits, loss_dtype)
    call = input, target, weight, normalizer, Recipe.of(input.shape, options)
    if not for_backward or reduction == NONE:
        result, state = _kernels.forward(_kernels.LOSS, *call)
    elif guess := _guess.reserve_unseen(input):
        result, state = _kernels.forward(_kernels.LOSS_AND_GUESS, *call, guess.grad)
        _guess.tie_to(state, guess, input)
    else:
        result, state = _kernels.forward(_kernels.LOSS_AND_GUESS, *call)
    # The rest of the state is scratch. Only the mean has a factor.
    return result, state[:1] if reduction == MEAN else state[:0]


def _fake_loss(input: Tensor, options: Options) -> Tensor:
    shape = row_shape(input.shape, options.dim) if options.reduction == NONE else ()
    return input.new_empty(shape, dtype=options.loss_dtype)


@loss.register_fake
def _(
    input: Tensor, target: Tensor, weight: Tensor | None, normalizer: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    checked = Options(*options[:6])
    factor = input.new_empty(int(checked.reduction == MEAN), dtype=torch.float64)
    return _fake_loss(input, checked), factor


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
    recipe = Recipe.of(input.shape, options)
    if argument == _kernels.OF_LOGITS and (tied := _guess.untie_from(state, input)):
        whole_state, grad = tied
        call = input, target, weight, upstream, whole_state, recipe
        return _kernels.backward(_kernels.GRADIENT_UNLESS_GUESSED, *call, grad)
    return _kernels.gradient(argument, input, target, weight, upstream, state, recipe)


@gradient.register_fake
def _(argument: int, input: Tensor, target: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return (
        weight.new_empty(weight.shape)
        if argument == 2
        else torch.empty_like((input, target)[argument])
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:4], output[1])
    ctx.options = Options(*inputs[4:10])


def _backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    input, target, weight, normalizer, state = ctx.saved_tensors
    needs = ctx.needs_input_grad
    if torch.is_grad_enabled():  # an exported program may be differentiated twice
        grads = _reference.gradients(
            input, target, weight, normalizer, ctx.options, upstream, needs[:3]
        )
    else:
        call = input, target, weight, upstream, state, *ctx.options
        grads = [gradient(argument, *call) if needs[argument] else None for argument in range(3)]
    return (*grads, *(None for _ in needs[3:]))


loss.register_autograd(_backward, setup_context=_save)


@torch.library.custom_op("softmax_xent::loss_and_grad", mutates_args=("out",))
def loss_and_grad(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    normalizer: Tensor | None,
    out: Tensor,
    scale: Tensor,
    accumulate: bool,
    dim: int,
    ignore_index: int,
    smoothing: float,
    reduction: int,
    from_logits: bool,
    loss_dtype: torch.dtype,
) -> Tensor:
    options = Options(dim, ignore_index, smoothing, reduction, from_logits, loss_dtype)
    call = input, target, weight, normalizer, options, out, scale, accumulate
    return _one_pass.by_kernels(*call)[0]


@loss_and_grad.register_fake
def _(input: Tensor, *rest: Any) -> Tensor:
    return _fake_loss(input, Options(*rest[6:]))


def one_pass(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    normalizer: Tensor | None,
    options: Options,
    out: Tensor | None,
    scale: Tensor,
    accumulate: bool,
) -> tuple[Tensor, Tensor]:
    out = torch.empty_like(input) if out is None else out
    return loss_and_grad(input, target, weight, normalizer, out, scale, accumulate, *options), out


@torch.library.custom_op("softmax_xent::vetted_labels", mutates_args=())
def vetted_labels(labels: Tensor, classes: int, ignore_index: int) -> Tensor:
    """Reports a label out of range as a loss does. A compiler would drop it if it returned none."""
    labels = labels.contiguous()
    logits = labels.new_zeros((), dtype=torch.float32).expand(*labels.shape, classes)
    options = Options(labels.dim(), ignore_index, 0.0, SUM, True, torch.float32)
    if labels.is_cuda:
        _kernels.before_cuda_call()
    _kernels.forward(_kernels.LOSS, logits, labels, None, None, Recipe.of(logits.shape, options))
    return labels.clone()


@vetted_labels.register_fake
def _(labels: Tensor, classes: int, ignore_index: int) -> Tensor:
    return labels.new_empty(labels.shape)


@vetted_labels.register_vmap
def _(info: Any, axes: tuple[int, ...], labels: Tensor, *rest: int) -> tuple[Tensor, int]:
    return vetted_labels(labels, *rest), axes[0]
