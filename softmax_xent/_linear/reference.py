"""The linear form in plain torch operations, which make all the logits."""

import torch
from torch import Tensor
from torch.nn import functional

from softmax_xent._cross_entropy.reference import cross_entropy
from softmax_xent._linear.options import Operands, Settings


def logits(
    input: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, counts: Tensor | None
) -> Tensor:
    """`counts` marks the tokens that count. A NaN in another must not reach the weight."""
    input = input if counts is None else input.where(counts.unsqueeze(-1), 0)
    bias = None if bias is None else bias.flatten().to(dtype)
    flat = functional.linear(input.to(dtype), weight.flatten(0, -2).to(dtype), bias)
    return flat.reshape(*input.shape[:-1], *weight.shape[:-1])


def linear_cross_entropy(settings: Settings, operands: Operands) -> list[Tensor]:
    input, linear_weight, linear_bias, target, weight, sample_weight, normalizer = operands
    counts = None
    if not target.is_floating_point():
        counts = target.long() != settings.options.ignore_index
        counts = counts.flatten(input.dim() - 1).any(-1) if linear_weight.dim() > 2 else counts
    made = logits(input, linear_weight, linear_bias, settings.dtype, counts)
    return cross_entropy(settings.options, made, target, weight, normalizer, sample_weight)
