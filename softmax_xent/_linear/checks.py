"""Checks the arguments of the linear form. Where torch raises too, the error's type is torch's."""

from collections.abc import Callable

import torch
from torch import Tensor

from softmax_xent._cross_entropy import checks as loss_checks
from softmax_xent._linear.options import Operands, Settings, logits_like
from softmax_xent._parallel.shard import Shard
from softmax_xent._runtime import checks, storage
from softmax_xent._runtime.rows import promoted
from softmax_xent._runtime.symbolic import shapes_match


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
    shard_of: Callable[[int], Shard] | None = None,
) -> tuple[Operands, Settings]:
    """For sharded classes, `shard_of` returns this rank's Shard, given its number of classes."""
    dtype = _check_layer(input, linear_weight, linear_bias, target)
    logits = logits_like(input, linear_weight, dtype)
    dim, shard, whole_target = input.dim() - 1, None, target
    if shard_of is not None:
        shard = shard_of(len(linear_weight))
        logits, whole_target = shard.stand_ins(logits, target, dim)
    checks.metadata("target", target)
    _check_target(whole_target, logits, dim, ignore_index)
    options, normalizer, sample_weight = loss_checks.check_arguments(
        logits, whole_target, weight, normalizer, sample_weight,
        ignore_index=-100 if ignore_index is None else ignore_index, reduction=reduction,
        label_smoothing=label_smoothing, dim=dim, logit_scale=logit_scale, softcap=softcap,
        z_loss=z_loss, loss_dtype=loss_dtype, return_stats=return_stats,
    )  # fmt: skip
    storage.check(target=target, weight=weight)
    checks.check_flags(skip_ignored=skip_ignored)
    if memory_limit is not None:
        memory_limit = checks.as_integer("memory_limit", memory_limit)
    if logits.dim() == 1:
        target = loss_checks.target_of_lone_row(target)
    return (
        Operands(input, linear_weight, linear_bias, target, weight, sample_weight, normalizer),
        Settings(logits.dtype, memory_limit, skip_ignored, options, shard),
    )


def _check_layer(
    input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None, target: Tensor
) -> torch.dtype:
    """Returns the dtype of the logits."""
    tensors = {"input": input, "linear_weight": linear_weight}
    if linear_bias is not None:
        tensors["linear_bias"] = linear_bias
    for name, tensor in tensors.items():
        checks.check_tensor(name, tensor, input)
    _check_order(input, linear_weight, target)
    if input.dim() < 1 or linear_weight.dim() < 2 or input.shape[-1] != linear_weight.shape[-1]:
        raise RuntimeError(
            "input must have the shape (..., H) and linear_weight (C, ..., H), but they have "
            f"{list(input.shape)} and {list(linear_weight.shape)}"
        )
    if linear_weight.dim() > 2 and input.dim() == 1:
        raise RuntimeError(
            f"input needs a batch axis beside a linear_weight of shape {list(linear_weight.shape)}"
        )
    if linear_bias is not None and linear_bias.shape != linear_weight.shape[:-1]:
        raise RuntimeError(
            f"linear_bias must have the shape {list(linear_weight.shape[:-1])}, not "
            f"{list(linear_bias.shape)}"
        )
    dtype = gemm_dtype(input)
    for name, tensor in tensors.items():
        own = gemm_dtype(tensor)
        if own != dtype and not (own in checks.FLOAT_DTYPES and dtype in checks.FLOAT_DTYPES):
            raise RuntimeError(f"{name} is {tensor.dtype}, but input is {input.dtype}")
        dtype = promoted(dtype, own)
    return dtype


def _check_order(input: Tensor, linear_weight: Tensor, target: Tensor) -> None:
    """Raises if the labels fit only with the first two arguments swapped, as Liger has them."""
    if not isinstance(target, Tensor) or target.is_floating_point():
        return
    if input.dim() != 2 or target.dim() == 0:
        return
    labels = (*input.shape[:-1], *linear_weight.shape[1:-1])
    if not shapes_match(target.shape, labels) and target.shape == linear_weight.shape[:-1]:
        raise (ValueError if len(target) != len(input) else RuntimeError)(
            f"target has shape {list(target.shape)}, which fits linear_weight, "
            f"{list(linear_weight.shape)}, and not input, {list(input.shape)}. They seem to be "
            "swapped: the hidden states come first, and then the weight"
        )


def gemm_dtype(tensor: Tensor) -> torch.dtype:
    """Returns the dtype that `F.linear` would compute `tensor` in, given autocast."""
    device = tensor.device.type
    castable = tensor.is_floating_point() and tensor.dtype != torch.float64
    cast = castable and checks.under_autocast(device)
    return torch.get_autocast_dtype(device) if cast else tensor.dtype


def _check_target(target: Tensor, logits: Tensor, dim: int, ignore_index: int | None) -> None:
    """Makes the checks in which torch's `linear_cross_entropy` differs from its `cross_entropy`."""
    if shapes_match(target.shape, logits.shape):
        if ignore_index is not None:
            raise RuntimeError("ignore_index must be None when target holds class probabilities")
    elif dim > 1 and not shapes_match(target.shape[:dim], logits.shape[:dim]):
        raise RuntimeError(
            f"target has shape {list(target.shape)}, which does not start with the batch axes of "
            f"input, {list(logits.shape[:dim])}"
        )
