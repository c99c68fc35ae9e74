"""The pointwise losses in plain torch operations."""

import math

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._pointwise.options import Options
from softmax_xent._runtime.rows import accumulator, reduce

_HINGE, _FOCAL = _C.Function.HINGE, _C.Function.FOCAL


def pointwise_loss(
    options: Options,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
) -> Tensor:
    dtype = accumulator(input.dtype)
    logits, target = input.to(dtype), target.to(dtype)
    kept = target != (math.nan if options.ignore_index is None else float(options.ignore_index))
    # An ignored element may hold NaN, which must reach neither the loss nor the gradient.
    logits = logits.where(kept, 0)
    if options.function == _HINGE:
        losses = (options.margin - logits * target).relu()
    elif options.function == _FOCAL:
        losses = _focal(options, logits, target, 1 - target)
    else:
        positive = target if pos_weight is None else target * pos_weight.to(dtype)
        losses = _binary(logits, positive, 1 - target)
    losses = (losses if weight is None else losses * weight.to(dtype)).where(kept, 0)
    return reduce(losses, kept.sum(), None, options.reduction).to(options.loss_dtype)


def _binary(logits: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    """The binary loss, without `logsigmoid`, whose backward DTensor lacks, or `abs`, whose slope at
    0 is 0."""
    below = logits < 0
    size, opposing = torch.where(below, -logits, logits), positive.where(below, negative)
    tail = (-size).exp().log1p()
    # An outcome whose target mass is 0 contributes nothing, even at an infinite logit.
    size = size.masked_fill((opposing == 0) & (size == math.inf), 0)
    return (positive + negative) * tail + opposing * size


def _focal(options: Options, logits: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    # At an infinite logit the sigmoid's slope is 0, and 0 times an infinite loss would be NaN.
    gated = logits.where(logits.abs() < math.inf, logits.detach())
    miss = positive * (-gated).sigmoid() + negative * gated.sigmoid()
    # x^γ has an infinite slope at 0 if γ < 1, but the loss's slope there is finite.
    smallest = torch.finfo(miss.dtype).tiny
    miss = miss.masked_fill(miss.abs() < smallest, smallest)
    weight = options.positive_weight * positive + options.negative_weight * negative
    return weight * miss**options.gamma * _binary(logits, positive, negative)
