"""A factor on a half-precision gradient of the logits, taken off its float32 sums afterwards.

A power of two keeps float16 out of the subnormal range, and leaves all other roundings as they are
in torch. An early gradient cannot have torch's roundings, since its upstream value is unknown. Its
largest entries are the labels', which are alike while their probabilities are small, so that their
errors would add up. There the factor also moves that usual entry to a power of two.
"""

import math

import torch
from torch import Tensor

from softmax_xent._kernels import Extras
from softmax_xent._linear.call import Operands, Settings

_FLOAT16_MAX = torch.finfo(torch.float16).max


def fewest_classes(dtype: torch.dtype) -> float:
    """For an early gradient. With fewer, a probability of 1/C moves the label's entry too far."""
    return 16 / torch.finfo(dtype).eps


def _largest(values: Tensor) -> Tensor:
    """What is not finite lies in an ignored row, or spoils the result in any case."""
    if values.numel() == 0:
        return values.new_zeros((), dtype=torch.float64)
    return values.abs().nan_to_num_(0, 0, 0).max().double()


def choose(
    scale: Tensor, extras: Extras, operands: Operands, settings: Settings, is_early: bool
) -> Tensor:
    """For rows whose losses get the upstream gradient `scale`."""
    options, target, shard = settings.options, operands.target, settings.shard
    log_classes = math.log1p(shard.all_classes if shard else len(operands.linear_weight))
    rows = _largest(scale if extras.sample_weight is None else scale * extras.sample_weight)
    mass = rows if operands.weight is None else rows * _largest(operands.weight)

    # A bound on |p·Σq − q|, and then on the parts that come through the logsumexp and the entropy.
    bound = mass
    if target.is_floating_point():
        of_token = tuple(range(options.dim, target.dim()))
        total = _largest(torch.linalg.vector_norm(target, 1, of_token))
        bound = mass * (shard.add_up(total) if shard else total).clamp(min=1)
    if options.z_loss:
        logsumexp = (options.softcap or options.logit_scale * _FLOAT16_MAX) + log_classes
        bound = bound + rows * (2 * options.z_loss * logsumexp)
    for upstream, slope in (
        (extras.logsumexp_upstream, 1),
        (extras.entropy_upstream, log_classes + 1),
    ):
        if upstream is not None:
            bound = bound + _largest(upstream) * slope

    unit: Tensor | float = 1.0
    if is_early:
        unit = mass * (options.logit_scale * (1 - options.smoothing or 1))
    ceiling = 2**15 if settings.dtype == torch.float16 else 1
    lift = (unit * (ceiling / options.logit_scale) / bound).log2().floor().exp2() / unit
    return lift.nan_to_num(1, 1).clamp(max=2.0**100)
