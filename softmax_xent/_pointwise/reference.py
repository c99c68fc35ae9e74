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
    # Whatever an ignored element holds, it must reach neither loss nor gradient.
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
    """Avoids `logsigmoid`, whose backward DTensor lacks, and `abs`, whose slope at 0 is 0."""
    below = logits < 0
    size, opposing = torch.where(below, -logits, logits), positive.where(below, negative)
    tail = (-size).exp().log1p()
    # An outcome without mass contributes nothing, even where it is impossible.
    size = size.masked_fill((opposing == 0) & (size == math.inf), 0)
    return (positive + negative) * tail + opposing * size


def _focal(options: Options, logits: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    # The sigmoid is flat at an infinite logit, but an infinite loss would make that slope NaN.
    gated = logits.where(logits.abs() < math.inf, logits.detach())
    miss = positive * (-gated).sigmoid() + negative * gated.sigmoid()
    # At 0, a power below 1 has an infinite slope, where the loss has none.
    smallest = torch.finfo(miss.dtype).tiny
    miss = miss.masked_fill(miss.abs() < smallest, smallest)
    weight = options.positive_weight * positive + options.negative_weight * negative
    return weight * miss**options.gamma * _binary(logits, positive, negative)
