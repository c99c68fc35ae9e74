"""A pointwise loss once its arguments have been checked, and its formula in plain torch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from softmax_xent import _storage
from softmax_xent._kernels import HINGE
from softmax_xent._options import accumulator
from softmax_xent._reference import reduce


class Options(NamedTuple):
    function: int
    reduction: int
    loss_dtype: torch.dtype
    margin: float = 0.0
    ignore_index: int | None = None


SCHEMA = "int function, int reduction, ScalarType loss_dtype, float margin, int? ignore_index"


def reference(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    options: Options,
) -> list[Tensor]:
    _storage.check(input=input, target=target, weight=weight, pos_weight=pos_weight)
    dtype = accumulator(input.dtype)
    logits, target = input.to(dtype), target.to(dtype)
    kept = target != (math.nan if options.ignore_index is None else float(options.ignore_index))
    # Whatever an ignored element holds, it must reach neither loss nor gradient.
    logits = logits.where(kept, 0)
    if options.function == HINGE:
        losses = (options.margin - logits * target).relu()
    else:
        positive = target if pos_weight is None else target * pos_weight.to(dtype)
        losses = _binary(logits, positive, 1 - target)
    losses = (losses if weight is None else losses * weight.to(dtype)).where(kept, 0)
    return [reduce(losses, kept.sum(), None, options.reduction).to(options.loss_dtype)]


def _binary(logits: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    """Without `logsigmoid`, whose backward DTensor lacks, and `abs`, whose slope at 0 is 0."""
    below = logits < 0
    size, opposing = torch.where(below, -logits, logits), positive.where(below, negative)
    tail = (-size).exp().log1p()
    # An outcome without mass contributes nothing, even where it is impossible.
    size = size.masked_fill((opposing == 0) & (size == math.inf), 0)
    return (positive + negative) * tail + opposing * size
