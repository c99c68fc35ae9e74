"""Runs a pointwise loss on the kernels. Forward writes the gradient for a guessed upstream."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from softmax_xent import _C, _guess, _kernels, _memory, _reference, _storage, _unseen
from softmax_xent._operation import Operation
from softmax_xent._operator import Operator
from softmax_xent._options import MEAN, NONE, SUM, accumulator
from softmax_xent._pointwise.call import SCHEMA, Options, reference

_TENSORS = "Tensor input, Tensor target, Tensor? weight, Tensor? pos_weight"
_Tensors = tuple[Tensor, Tensor, Tensor | None, Tensor | None]


def _walk(
    which_pass: int,
    tensors: _Tensors,
    state: Tensor,
    options: Options,
    *,
    normalizer: Tensor | None = None,
    upstream: Tensor | None = None,
    loss: Tensor | None = None,
    grad: Tensor | None = None,
) -> None:
    input, target, *weights = tensors
    weights = [w if w is None else w.expand(input.shape) for w in weights]
    output = loss if options.reduction == NONE else grad
    arrays, dense = (input, target, output, *weights), output
    if input.dim() >= _C.MAX_STRIDED_RANK and _memory.merged_rank(arrays) >= _C.MAX_STRIDED_RANK:
        input, target = input.contiguous(), target.contiguous()
        dense, *weights = (t if t is None else t.contiguous() for t in arrays[2:])
        loss, grad = (dense, None) if options.reduction == NONE else (loss, dense)
    _kernels.walk_points(
        input, target, state, options.function | which_pass << 4 | options.reduction << 8,
        options.margin, math.nan if options.ignore_index is None else float(options.ignore_index),
        *weights, normalizer, upstream, loss, grad,
    )  # fmt: skip
    if output is not None and dense is not None and dense is not output:
        output.copy_(dense)


def _empty_loss(input: Tensor, options: Options) -> Tensor:
    if options.reduction == NONE:
        return torch.empty_like(input, dtype=options.loss_dtype)
    return input.new_empty((), dtype=options.loss_dtype)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The loss, and for backward any factor of the reduction."""
    input, target, weight, pos_weight, for_backward, tracing, *fields = arguments
    options, normalizer, guess = Options(*fields), None, None
    if tracing:  # an eager call has just checked
        _storage.check(input=input, target=target, weight=weight, pos_weight=pos_weight)
    if input.is_cuda:
        _kernels.require_cuda_build()
    state = input.new_empty(_kernels.state_doubles(input.numel()), dtype=torch.float64)
    if options.reduction == MEAN and options.ignore_index is not None:
        normalizer = state.new_empty(())
        counting = options._replace(function=_kernels.COUNT, reduction=SUM)
        _walk(_kernels.LOSS, (input, target, None, None), state, counting, loss=normalizer)
    if for_backward and options.reduction != NONE and (not tracing or _unseen.is_allowed(input)):
        guess = _guess.reserve(input)
    which_pass, grad = _kernels.LOSS, None
    if guess is not None:
        which_pass, grad = _kernels.LOSS_AND_GUESS, guess.grad
        _unseen.tie(state, (guess, len(state)), _unseen.identity(input))
    loss, tensors = _empty_loss(input, options), (input, target, weight, pos_weight)
    _walk(which_pass, tensors, state, options, normalizer=normalizer, loss=loss, grad=grad)
    return loss, state[: int(options.reduction == MEAN)]


def _fake(input: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    options = Options(*rest[5:])
    factor = input.new_empty(int(options.reduction == MEAN), dtype=torch.float64)
    return _empty_loss(input, options), factor


def _gradient(*arguments: Any) -> Tensor:
    input, target, weight, pos_weight, state, upstream, *fields = arguments
    options, which_pass = Options(*fields), _kernels.GRADIENT
    _storage.check(input=input, target=target, weight=weight, pos_weight=pos_weight)
    if options.reduction == NONE:  # an upstream gradient for each element is one more weight
        weight = upstream if weight is None else upstream.to(accumulator(input.dtype)) * weight
        options, upstream = options._replace(reduction=SUM), None
    if tied := _unseen.untie(state, _unseen.identity(input)):
        guess, length = tied
        which_pass, state = _kernels.GRADIENT_UNLESS_GUESSED, state.as_strided((length,), (1,))
    grad: Tensor = guess.grad if tied else torch.empty_like(input)
    tensors = input, target, weight, pos_weight
    _walk(which_pass, tensors, state, options, upstream=upstream, grad=grad)
    return grad


_traced_gradient = Operator(
    f"pointwise_gradient({_TENSORS}, Tensor state, Tensor upstream, {SCHEMA}) -> Tensor",
    _gradient,
    lambda input, *_: torch.empty_like(input),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.tracing, ctx.options = inputs[5], Options(*inputs[6:])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:4], output[1])


def _backward(
    ctx: Any, by_reference: bool, upstream: Tensor | None, _: None
) -> list[Tensor | None]:
    *tensors, state = ctx.saved_tensors
    needs, formula = ctx.needs_input_grad[:4], partial(reference, options=ctx.options)
    # The kernels have only the input's gradient, and an exported program may be asked for others.
    if by_reference or upstream is None or any(needs[1:]):
        return _reference.gradients(formula, tensors, needs, [upstream])
    gradient = _traced_gradient if ctx.tracing else _gradient
    return [gradient(*tensors, state, upstream, *ctx.options)]


loss_and_factor = Operation(
    f"pointwise_loss({_TENSORS}, bool for_backward, bool tracing, {SCHEMA}) -> (Tensor, Tensor)",
    _forward,
    _save,
    _backward,
    _fake,
)
