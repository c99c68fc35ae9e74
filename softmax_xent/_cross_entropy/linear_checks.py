"""Checks the arguments of `linear_cross_entropy`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from softmax_xent._cross_entropy import checks as loss_checks
from softmax_xent._linear.checks import check_layer, check_settings
from softmax_xent._linear.layer import Settings, logits_like
from softmax_xent._runtime.checks import metadata
from softmax_xent._runtime.shard import Shard
from softmax_xent._runtime.symbolic import shapes_match


class Operands(NamedTuple):
    input: Tensor
    linear_weight: Tensor
    linear_bias: Tensor | None
    target: Tensor
    weight: Tensor | None
    sample_weight: Tensor | None
    normalizer: Tensor | None


def check_arguments(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int | None,
    label_smoothing: float,
    sample_weight: Tensor | None,
    normalizer: float | Tensor | None,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
    loss_dtype: torch.dtype | None,
    return_stats: bool,
    memory_limit: int | None,
    skip_ignored: bool,
    fp8_backward: bool,
    num_classes: int | None,
    accumulate_main_grad: bool,
    shard_of: Callable[[int], Shard] | None = None,
    reduce_input_grad: bool = True,
) -> tuple[Operands, Settings]:
    """For sharded classes, `shard_of` returns this rank's Shard, given its number of classes."""
    layer = input, linear_weight, linear_bias
    logits = check_layer(*layer, num_classes, metadata("target", target))
    dim, shard = input.dim() - 1, None
    if num_classes is not None:
        padded = torch.Size([*input.shape[:-1], *linear_weight.shape[:-1]])
        target, weight = loss_checks.unpadded_like(target, weight, padded, dim, logits[0][dim])
    whole_target = target
    if shard_of is not None:
        shard = shard_of(len(linear_weight))
        own = logits_like(input, linear_weight, logits[1])
        target = shard.unpadded_target(own, target, dim)
        whole, whole_target = shard.stand_ins(own, target, dim)
        logits = metadata("input", whole)
    _check_target(whole_target.shape, logits[0], dim, ignore_index is not None)
    options, normalizer, sample_weight = loss_checks.check_arguments(
        input, whole_target, weight, normalizer, sample_weight,
        ignore_index=-100 if ignore_index is None else ignore_index, reduction=reduction,
        label_smoothing=label_smoothing, dim=dim, logit_scale=logit_scale, softcap=softcap,
        z_loss=z_loss, loss_dtype=loss_dtype, return_stats=return_stats, logits=logits,
    )  # fmt: skip
    if dim == 0:
        target = loss_checks.target_of_lone_row(target)
    settings = check_settings(
        linear_weight, logits, options, memory_limit, skip_ignored, fp8_backward,
        accumulate_main_grad, shard, reduce_input_grad,
    )  # fmt: skip
    return Operands(*layer, target, weight, sample_weight, normalizer), settings


def _check_target(target: torch.Size, logits: torch.Size, dim: int, ignores: bool) -> None:
    """Makes the checks in which torch's `linear_cross_entropy` differs from its `cross_entropy`."""
    if shapes_match(target, logits):
        if ignores:
            raise RuntimeError("ignore_index must be None when target holds class probabilities")
    elif dim > 1 and not shapes_match(target[:dim], logits[:dim]):
        raise RuntimeError(
            f"target has shape {list(target)}, which does not start with the batch axes of "
            f"input, {list(logits[:dim])}"
        )
