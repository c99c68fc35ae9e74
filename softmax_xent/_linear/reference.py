"""The linear form in plain torch operations, which make all the logits."""

from torch import Tensor
from torch.nn import functional

from softmax_xent._cross_entropy.reference import cross_entropy
from softmax_xent._linear.options import Operands, Settings


def linear_cross_entropy(settings: Settings, operands: Operands) -> list[Tensor]:
    input, linear_weight, linear_bias, target, weight, sample_weight, normalizer = operands
    dtype = settings.dtype
    bias = None if linear_bias is None else linear_bias.flatten().to(dtype)
    logits = functional.linear(input.to(dtype), linear_weight.flatten(0, -2).to(dtype), bias)
    logits = logits.reshape(*input.shape[:-1], *linear_weight.shape[:-1])
    return cross_entropy(settings.options, logits, target, weight, normalizer, sample_weight)
