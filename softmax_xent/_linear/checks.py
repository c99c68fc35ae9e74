"""Checks a linear layer's arguments. Where torch raises too, the error's type is torch's."""

from typing import Any

import torch
from torch import Tensor

from softmax_xent._linear.layer import Budget, Settings
from softmax_xent._runtime import checks
from softmax_xent._runtime.checks import Metadata, cached, metadata
from softmax_xent._runtime.padding import check_num_classes
from softmax_xent._runtime.rows import promoted
from softmax_xent._runtime.shard import Shard
from softmax_xent._runtime.symbolic import shapes_match

_NAMES = "input", "linear_weight", "linear_bias"
_WIDE_DTYPES = torch.float32, torch.float64


def check_memory_options(
    memory_limit: int | None, skip_ignored: bool, fp8_backward: bool = False
) -> int | None:
    """Checks all three options, and returns `memory_limit`."""
    checks.check_flags(skip_ignored=skip_ignored, fp8_backward=fp8_backward)
    return None if memory_limit is None else checks.as_integer("memory_limit", memory_limit)


def check_settings(
    weight: Tensor,
    logits: Metadata,
    options: Any,
    memory_limit: int | Budget | None,
    skip_ignored: bool,
    fp8_backward: bool = False,
    accumulate_main_grad: bool = False,
    shard: Shard | None = None,
    reduce_input_grad: bool = True,
) -> Settings:
    """Returns the call's `Settings`. `logits` describes the unpadded classes of all shards
    together, and `options` are the loss's."""
    budget = None
    if isinstance(memory_limit, Budget):
        budget, memory_limit = memory_limit.size, None
    if memory_limit is not None or not type(skip_ignored) is type(fp8_backward) is bool:
        memory_limit = check_memory_options(memory_limit, skip_ignored, fp8_backward)
    if not type(accumulate_main_grad) is type(reduce_input_grad) is bool:
        checks.check_flags(
            accumulate_main_grad=accumulate_main_grad, reduce_input_grad=reduce_input_grad
        )
    held, has_gradient = weight.shape[0], weight.requires_grad and torch.is_grad_enabled()
    padding = held - (shard.own_classes(held) if shard else logits[0][options.dim])
    # A compiler cannot read `grad_dtype`, and rounds every gradient to its tensor's dtype.
    is_leaf = has_gradient and not torch.compiler.is_compiling() and weight.is_leaf
    is_wide = is_leaf and weight.itemsize == 2 and weight.grad_dtype in _WIDE_DTYPES
    return Settings(
        logits[1], memory_limit, skip_ignored, options, shard, fp8_backward, padding,
        torch.float32 if is_wide else None,
        weight if accumulate_main_grad and has_gradient else None, reduce_input_grad, budget,
    )  # fmt: skip


def check_layer(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    num_classes: int | None = None,
    target: Metadata | None = None,
    names: tuple[str, str, str] = _NAMES,
) -> Metadata:
    """Returns the metadata of the logits that count. Without a `target`, the weight must be a
    matrix."""
    of_input, of_weight = metadata(names[0], input), metadata(names[1], weight)
    if target is None and len(of_weight[0]) != 2:
        raise RuntimeError(f"{names[1]} must have the shape (C, H), not {list(of_weight[0])}")
    of_bias = None if bias is None else metadata(names[2], bias)
    logits = _check_layer(of_input, of_weight, of_bias, target, _autocast_dtype(of_input[2]), names)
    if num_classes is None:
        return logits
    return check_num_classes(num_classes, logits, input.dim() - 1, names[1])


@cached
def _check_layer(
    input: Metadata,
    linear_weight: Metadata,
    linear_bias: Metadata | None,
    target: Metadata | None,
    autocast: torch.dtype | None,
    names: tuple[str, str, str],
) -> Metadata:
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
    is_enabled = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_enabled else None


def _cast(dtype: torch.dtype, autocast: torch.dtype | None) -> torch.dtype:
    castable = dtype.is_floating_point and dtype != torch.float64
    return autocast if castable and autocast is not None else dtype
