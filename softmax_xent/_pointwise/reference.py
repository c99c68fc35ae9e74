"""The pointwise losses in plain torch operations."""

import math

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._pointwise.options import Options
from softmax_xent._runtime.rows import accumulator, reduce

_HINGE = _C.Function.HINGE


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
