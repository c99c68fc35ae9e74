"""The function that users call: its checks, and the choice of the way in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from softmax_xent import _C, _checks, _kernels, _routing, _storage
from softmax_xent._linear import autograd
from softmax_xent._linear.call import Operands, Settings, logits_like
from softmax_xent._shard import Shard
from softmax_xent._stats import present
from softmax_xent._symbolic import shapes_match


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
    sample_weight: Tensor | None = None,
    normalizer: float | Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    loss_dtype: torch.dtype | None = None,
    return_stats: bool = False,
    memory_limit: int | None = None,
    skip_ignored: bool = True,
) -> Any:
    """`cross_entropy(F.linear(input, linear_weight, linear_bias), target, dim=-1)`, in a workspace
    that does not grow with the rows. See `cross_entropy` for the options that the two share.

    Args:
        options: torch's, which changes no result and is not used.
        memory_limit: The most bytes of workspace, beyond the returned gradients and one float32
            copy of the input's.
        skip_ignored: Lets a large eager call wait for the GPU once, to leave ignored rows out.
    """
    operands, settings = check(
        input, linear_weight, target, linear_bias, weight, reduction, ignore_index, label_smoothing,
        sample_weight, normalizer, logit_scale, softcap, z_loss, loss_dtype, return_stats,
        memory_limit, skip_ignored,
    )  # fmt: skip
    tracing = torch.compiler.is_compiling()
    if not _routing.suits_kernels(input, operands, tracing):
        if way := _routing.for_dtensors(operands):
            return present(way.linear_results(operands, settings))
        logits = logits_like(input, linear_weight, settings.dtype)
        target = _routing.vetted(logits, operands.target, settings.options, tracing)
        return present(autograd.by_reference(operands._replace(target=target), settings))
    if tracing:
        return present(autograd.traced(operands, settings))
    if input.is_cuda:
        _kernels.before_cuda_call()
    return present(autograd.eager(operands, settings))


def check(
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
    """`shard_of` places a count of classes among those of all ranks."""
    dtype = _check_layer(input, linear_weight, linear_bias, target)
    logits = logits_like(input, linear_weight, dtype)
    dim, shard, whole_target = input.dim() - 1, None, target
    if shard_of is not None:
        shard = shard_of(len(linear_weight))
        logits, whole_target = shard.stand_ins(logits, target, dim)
    facts = _checks.gather_facts(
        logits, whole_target, weight, normalizer,
        -100 if ignore_index is None else ignore_index, reduction, label_smoothing,
        dim, True, loss_dtype, logit_scale, softcap, z_loss, return_stats,
    )  # fmt: skip
    _check_target(whole_target, logits, dim, ignore_index)
    options = _checks.check_facts(*facts)
    _storage.check(target=target, weight=weight)
    _checks.check_flags(skip_ignored=skip_ignored)
    if memory_limit is not None:
        memory_limit = _checks.as_integer("memory_limit", memory_limit)
    if normalizer is not None:
        normalizer = _checks.check_number("normalizer", normalizer, logits)
    if sample_weight is not None:
        sample_weight = _checks.check_sample_weight(sample_weight, logits, dim)
    if logits.dim() == 1:
        target = _checks.target_of_lone_row(target)
    if logits.dim() > _C.MAX_STRIDED_RANK and not target.is_floating_point():
        target = target.contiguous()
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
        _checks.check_tensor(name, tensor, input)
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
    dtype = dtype_in_product(input)
    for name, tensor in tensors.items():
        own = dtype_in_product(tensor)
        if own != dtype and not (own in _checks.FLOAT_DTYPES and dtype in _checks.FLOAT_DTYPES):
            raise RuntimeError(f"{name} is {tensor.dtype}, but input is {input.dtype}")
        dtype = torch.promote_types(dtype, own)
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


def dtype_in_product(tensor: Tensor) -> torch.dtype:
    device = tensor.device.type
    castable = tensor.is_floating_point() and tensor.dtype != torch.float64
    cast = castable and _checks.under_autocast(device)
    return torch.get_autocast_dtype(device) if cast else tensor.dtype


def _check_target(target: Tensor, logits: Tensor, dim: int, ignore_index: int | None) -> None:
    """Where torch's function of this name differs from its `cross_entropy`."""
    if shapes_match(target.shape, logits.shape):
        if ignore_index is not None:
            raise RuntimeError("ignore_index must be None when target holds class probabilities")
    elif dim > 1 and not shapes_match(target.shape[:dim], logits.shape[:dim]):
        raise RuntimeError(
            f"target has shape {list(target.shape)}, which does not start with the batch axes of "
            f"input, {list(logits.shape[:dim])}"
        )
