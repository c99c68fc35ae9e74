"""Checks the arguments of the linear form. Where torch raises too, the error's type is torch's."""

from collections.abc import Callable

import torch
from torch import Tensor

from softmax_xent._cross_entropy import checks as loss_checks
from softmax_xent._linear.options import Operands, Settings, logits_like
from softmax_xent._parallel.shard import Shard
from softmax_xent._runtime import checks, storage
from softmax_xent._runtime.checks import Metadata, cached, metadata
from softmax_xent._runtime.rows import promoted
from softmax_xent._runtime.symbolic import shapes_match

_NAMES = "input", "linear_weight", "linear_bias"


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
    of_input = metadata("input", input)
    of_target = metadata("target", target)
    logits = _check_layer(
        of_input,
        metadata("linear_weight", linear_weight),
        None if linear_bias is None else metadata("linear_bias", linear_bias),
        of_target,
        _autocast_dtype(of_input[2]),
        _NAMES,
    )
    dim, shard, whole_target = len(of_input[0]) - 1, None, target
    if shard_of is not None:
        # The passes check this too, but by then other ranks are waiting.
        storage.check(
            input=input, linear_weight=linear_weight, linear_bias=linear_bias, target=target,
            weight=weight,
        )  # fmt: skip
        shard = shard_of(len(linear_weight))
        own = logits_like(input, linear_weight, logits[1])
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
    return (
        Operands(input, linear_weight, linear_bias, target, weight, sample_weight, normalizer),
        Settings(logits[1], *check_memory_options(memory_limit, skip_ignored), options, shard),
    )


def check_memory_options(memory_limit: int | None, skip_ignored: bool) -> tuple[int | None, bool]:
    if type(skip_ignored) is not bool:
        checks.check_flags(skip_ignored=skip_ignored)
    if memory_limit is not None:
        memory_limit = checks.as_integer("memory_limit", memory_limit)
    return memory_limit, skip_ignored


def check_plain_layer(
    input: Tensor, weight: Tensor, bias: Tensor | None, names: tuple[str, str, str] = _NAMES
) -> Metadata:
    """Checks a layer whose weight must be a matrix, and returns its logits' metadata."""
    of_input, of_weight = metadata(names[0], input), metadata(names[1], weight)
    if len(of_weight[0]) != 2:
        raise RuntimeError(f"{names[1]} must have the shape (C, H), not {list(of_weight[0])}")
    of_bias = None if bias is None else metadata(names[2], bias)
    return _check_layer(of_input, of_weight, of_bias, None, _autocast_dtype(of_input[2]), names)


@cached
def _check_layer(
    input: Metadata,
    linear_weight: Metadata,
    linear_bias: Metadata | None,
    target: Metadata | None,
    autocast: torch.dtype | None,
    names: tuple[str, str, str],
) -> Metadata:
    """Returns the logits' metadata."""
    input_name, weight_name, bias_name = names
    tensors = {input_name: input, weight_name: linear_weight}
    if linear_bias is not None:
        tensors[bias_name] = linear_bias
    (shape, input_dtype, device, layout), weight_shape = input, linear_weight[0]
    for name, tensor in tensors.items():
        checks.check_placement(name, tensor, device)
    if target is not None and not target[1].is_floating_point:
        _check_order(shape, weight_shape, target[0])
    if len(shape) < 1 or len(weight_shape) < 2 or shape[-1] != weight_shape[-1]:
        raise RuntimeError(
            f"{input_name} must have the shape (..., H) and {weight_name} (C, ..., H), but they "
            f"have {list(shape)} and {list(weight_shape)}"
        )
    if len(weight_shape) > 2 and len(shape) == 1:
        raise RuntimeError(
            f"input needs a batch axis beside a linear_weight of shape {list(weight_shape)}"
        )
    if linear_bias is not None and linear_bias[0] != weight_shape[:-1]:
        raise RuntimeError(
            f"{bias_name} must have the shape {list(weight_shape[:-1])}, not {list(linear_bias[0])}"
        )
    dtype = _cast(input_dtype, autocast)
    for name, (_, given, *_) in tensors.items():
        own = _cast(given, autocast)
        if own != dtype and not (own in checks.FLOAT_DTYPES and dtype in checks.FLOAT_DTYPES):
            raise RuntimeError(f"{name} is {given}, but {input_name} is {input_dtype}")
        dtype = promoted(dtype, own)
    return shape[:-1] + weight_shape[:-1], dtype, device, layout


def _check_order(input: torch.Size, linear_weight: torch.Size, labels: torch.Size) -> None:
    """Raises if the labels fit only with the first two arguments swapped, as Liger has them."""
    if len(input) != 2 or len(labels) == 0:
        return
    expected = (*input[:-1], *linear_weight[1:-1])
    if not shapes_match(labels, expected) and labels == linear_weight[:-1]:
        raise (ValueError if labels[0] != input[0] else RuntimeError)(
            f"target has shape {list(labels)}, which fits linear_weight, {list(linear_weight)}, "
            f"and not input, {list(input)}. They seem to be swapped: the hidden states come "
            "first, and then the weight"
        )


def gemm_dtype(tensor: Tensor) -> torch.dtype:
    """Returns the dtype that `F.linear` would compute `tensor` in, given autocast."""
    return _cast(tensor.dtype, _autocast_dtype(tensor.device))


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    kind = device.type
    return torch.get_autocast_dtype(kind) if checks.under_autocast(kind) else None


def _cast(dtype: torch.dtype, autocast: torch.dtype | None) -> torch.dtype:
    castable = dtype.is_floating_point and dtype != torch.float64
    return autocast if castable and autocast is not None else dtype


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
