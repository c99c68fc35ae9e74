"""Checks the arguments of cross-entropy. Where torch raises too, the error's type is torch's."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._cross_entropy.options import Options
from softmax_xent._runtime.checks import (
    FLOAT16_DTYPES,
    FLOAT_DTYPES,
    LABEL_DTYPES,
    Metadata,
    as_constant,
    as_float,
    as_integer,
    as_reduction,
    cached,
    check_broadcast,
    check_flags,
    check_float_dtype,
    check_ignore_index,
    check_number,
    check_placement,
    check_tensor,
    class_axis,
    metadata,
    under_autocast,
)
from softmax_xent._runtime.padding import check_num_classes, unpadded
from softmax_xent._runtime.rows import MEAN, accumulator, promoted, row_shape
from softmax_xent._runtime.symbolic import is_known, shapes_match


def check_arguments(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    normalizer: float | Tensor | None,
    sample_weight: Tensor | None,
    *,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    dim: int | None,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
    loss_dtype: torch.dtype | None,
    from_logits: bool = True,
    return_stats: bool = False,
    inplace_backward: bool = False,
    logits: Metadata | None = None,
    num_classes: int | None = None,
) -> tuple[Options, Tensor | None, Tensor | None]:
    """Returns the options, and then the normalizer and the sample weight as the kernels take them.

    It reads no value of `input` or `target`, so those may be stand-ins of the right shape. If
    `logits` describes the logits, `input` only gives their device. `num_classes` must have been
    checked, and only goes into the options.
    """
    of_input, of_target = logits or metadata("input", input), metadata("target", target)
    if type(ignore_index) is not int:
        ignore_index = as_integer("ignore_index", ignore_index)
    if type(label_smoothing) is not float:
        label_smoothing = as_float("label_smoothing", label_smoothing)
    if dim is not None and type(dim) is not int:
        dim = as_integer("dim", dim)
    if type(logit_scale) is not float or type(z_loss) is not float or softcap is not None:
        logit_scale = as_constant("logit_scale", logit_scale)
        z_loss = as_constant("z_loss", z_loss)
        softcap = None if softcap is None else as_constant("softcap", softcap)
    if not type(from_logits) is type(return_stats) is type(inplace_backward) is bool:
        check_flags(
            from_logits=from_logits, return_stats=return_stats, inplace_backward=inplace_backward
        )
    check_loss_dtype(loss_dtype)
    options = _check_options(
        of_input,
        of_target,
        None if weight is None else metadata("weight", weight),
        weight is not None and weight.requires_grad and torch.is_grad_enabled(),
        normalizer is not None,
        of_input[1] in FLOAT16_DTYPES and under_autocast(of_input[2].type),
        ignore_index,
        as_reduction(reduction),
        label_smoothing,
        dim,
        from_logits,
        loss_dtype,
        logit_scale,
        softcap,
        z_loss,
        return_stats,
        inplace_backward,
    )
    if num_classes is not None:
        options = options._replace(num_classes=num_classes)
    if normalizer is not None:
        normalizer = check_number("normalizer", normalizer, input)
    if sample_weight is not None:
        sample_weight = for_each_row("sample_weight", sample_weight, input, of_input, options.dim)
    return options, normalizer, sample_weight


@cached
def _check_options(
    input: Metadata,
    target: Metadata,
    weight: Metadata | None,
    weight_needs_grad: bool,
    has_normalizer: bool,
    autocast: bool,
    ignore_index: int,
    reduction: int,
    smoothing: float,
    dim: int | None,
    from_logits: bool,
    loss_dtype: torch.dtype | None,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
    return_stats: bool,
    inplace_backward: bool,
) -> Options:
    shape, dtype, device, _ = input
    check_placement("input", input, device)
    check_placement("target", target, device)
    check_ignore_index(ignore_index)
    check_smoothing(smoothing)
    check_use_of_normalizer(has_normalizer, reduction)
    _check_extras(logit_scale, softcap, z_loss, return_stats, from_logits)

    target_shape, target_dtype, *_ = target
    probabilities = shapes_match(target_shape, shape)
    if probabilities and target_dtype not in FLOAT_DTYPES:
        raise RuntimeError(
            "target has the shape of input, so it must hold class probabilities in a floating "
            f"point dtype, but it is {target_dtype}"
        )
    dim = check_logits(input, dim)
    if not probabilities:
        _check_labels(target_shape, target_dtype, shape, dim)
    elif ignore_index >= 0:
        raise RuntimeError("ignore_index is not supported when target holds class probabilities")
    if weight is not None:
        check_placement("weight", weight, device)
        _check_weight(weight, weight_needs_grad, shape[dim], probabilities)

    if loss_dtype is None:
        loss_dtype = promoted(dtype, target_dtype) if probabilities else dtype
        if probabilities and weight is not None:
            loss_dtype = promoted(loss_dtype, weight[1])
        if autocast:
            loss_dtype = accumulator(loss_dtype)
    _check_range(logit_scale, z_loss, accumulator(dtype))
    cap = 0.0 if softcap is None else _cap_in_range(softcap, logit_scale, accumulator(dtype))
    extras = logit_scale, cap, z_loss, return_stats, None, inplace_backward
    return Options(dim, ignore_index, smoothing, reduction, from_logits, loss_dtype, *extras)


def check_logits(logits: Metadata, dim: int | None) -> int:
    """Returns the class axis, counted from the front."""
    shape, dtype, device, _ = logits
    check_placement("input", logits, device)
    dim = class_axis(dim, len(shape))
    check_float_dtype("input", dtype)
    if is_known(shape[dim] > _C.MAX_CLASSES):
        raise ValueError(f"input has {shape[dim]} classes, and the limit is {_C.MAX_CLASSES}")
    return dim


def without_padding(input: Tensor, dim: int | None, num_classes: int) -> tuple[Metadata, int]:
    """Returns the metadata of the classes that count, and their axis."""
    logits = metadata("input", input)
    dim = check_logits(logits, dim if dim is None else as_integer("dim", dim))
    return check_num_classes(num_classes, logits, dim, "input"), dim


def unpadded_like(
    target: Tensor, weight: Tensor | None, padded: Sequence[int], dim: int, classes: int
) -> tuple[Tensor, Tensor | None]:
    """Removes the padding from probabilities or class weights, if they are padded as the logits
    are. `padded` is the logits' shape."""
    if shapes_match(metadata("target", target)[0], padded) and target.is_floating_point():
        target = unpadded(target, dim, classes)
    if weight is not None and shapes_match(metadata("weight", weight)[0], (padded[dim],)):
        weight = unpadded(weight, 0, classes)
    return target, weight


def check_loss_dtype(loss_dtype: object) -> None:
    if loss_dtype is None:
        return
    if not isinstance(loss_dtype, torch.dtype):
        raise TypeError(f"loss_dtype must be a torch.dtype, not {type(loss_dtype).__name__}")
    if loss_dtype not in FLOAT_DTYPES:
        raise TypeError(f"loss_dtype must be float16, bfloat16, float32 or float64: {loss_dtype!r}")


def check_use_of_normalizer(has_normalizer: bool, reduction: int) -> None:
    if has_normalizer and reduction != MEAN:
        raise ValueError('normalizer replaces the denominator of reduction="mean" and no other')


def tempered_scale_and_cap(
    logit_scale: float,
    softcap: float | None,
    temperature: float,
    dtype: torch.dtype,
    prefix: str = "",
) -> tuple[float, float]:
    """Returns the scale and the cap that also divide by the temperature, with a cap of 0 for none.
    Errors put `prefix` before the first two names."""
    _check_positive(f"{prefix}logit_scale", logit_scale)
    _check_positive(f"{prefix}softcap", softcap)
    _check_positive("temperature", temperature)
    scale = logit_scale / temperature
    _check_range(scale, 0.0, dtype, f"{prefix}logit_scale / temperature")
    return scale, 0.0 if softcap is None else _cap_in_range(softcap / temperature, scale, dtype)


def _check_positive(name: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, but got {value}")


def check_smoothing(smoothing: float) -> None:
    if not 0.0 <= smoothing <= 1.0:
        raise RuntimeError(f"label_smoothing must be between 0.0 and 1.0. Got: {smoothing}")


def check_loss_constants(label_smoothing: float, z_loss: float) -> tuple[float, float]:
    """Checks these two options when they are set, long before the call that uses them."""
    smoothing = as_float("label_smoothing", label_smoothing)
    z_loss = as_constant("z_loss", z_loss)
    check_smoothing(smoothing)
    _check_extras(1.0, None, z_loss, False, True)
    return smoothing, z_loss


def check_weight_shape(shape: torch.Size, classes: int) -> None:
    if shape != (classes,):
        raise RuntimeError(
            f"weight must hold one value for each of the {classes} classes, but its shape is "
            f"{list(shape)}"
        )


def target_of_lone_row(target: Tensor) -> Tensor:
    """Drops the batch axis that torch allows on the label of a 1-D input."""
    return target if target.is_floating_point() else target.reshape(())


def for_each_row(name: str, values: Tensor, input: Tensor, logits: Metadata, dim: int) -> Tensor:
    """Broadcasts `values` to the rows, in the accumulator dtype."""
    check_tensor(name, values, input)
    if values.is_complex():
        raise TypeError(f"{name} must be real, not {values.dtype}")
    rows = row_shape(logits[0], dim)
    check_broadcast(name, values.shape, rows, "the shape of the unreduced loss")
    return values.to(accumulator(logits[1])).expand(rows).contiguous()


def _check_extras(
    logit_scale: float, softcap: float | None, z_loss: float, return_stats: bool, from_logits: bool
) -> None:
    _check_positive("logit_scale", logit_scale)
    _check_positive("softcap", softcap)
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"z_loss must be finite and not negative, but got {z_loss}")
    if from_logits:  # first, or a compiler would guard on the comparisons below
        return
    for name, used in (
        ("logit_scale", logit_scale != 1),
        ("softcap", softcap is not None),
        ("z_loss", z_loss != 0),
        ("return_stats", return_stats),
    ):
        if used:
            raise ValueError(f"{name} needs logits, but from_logits is False")


def _check_range(
    logit_scale: float, z_loss: float, dtype: torch.dtype, scale_name: str = "logit_scale"
) -> None:
    """Raises if the scale or the z-loss is too large. The kernels hold both in `dtype`, and
    multiply them by up to 4."""
    info = torch.finfo(dtype)
    for name, value in (scale_name, logit_scale), ("z_loss", z_loss):
        if value > 1 / info.tiny:
            raise ValueError(f"{name} is {value}, which is too large for sums in {dtype}")
    if logit_scale < info.tiny * info.eps:
        raise ValueError(f"{scale_name} is {logit_scale}, which is 0 in {dtype}")


def _cap_in_range(softcap: float, logit_scale: float, dtype: torch.dtype) -> float:
    """Returns an equivalent cap, or 0 for none. The kernels need both the cap and scale / cap to be
    normal numbers of `dtype`."""
    tiny = torch.finfo(dtype).tiny
    if softcap > 1 / tiny or logit_scale < softcap * tiny:
        return 0.0  # such a cap would change only logits that are near overflow
    if softcap < tiny or softcap < logit_scale * tiny:
        return max(1.0, logit_scale) * tiny  # with either cap, all the logits are practically 0
    return softcap


def _check_labels(labels: torch.Size, dtype: torch.dtype, input: torch.Size, dim: int) -> None:
    expected = row_shape(input, dim)
    if not shapes_match(labels, expected) and (expected or labels != (1,)):
        raise _type_of_shape_error(labels, dtype, expected)(
            f"target has shape {list(labels)}, but logits of shape {list(input)} with classes on "
            f"axis {dim} need labels of shape {list(expected)}, or probabilities of their shape"
            + _suggest_axis(labels, input)
        )
    if dtype not in LABEL_DTYPES:
        raise RuntimeError(
            f"target has the shape of class labels, so its dtype must be an integer, not {dtype}"
        )


def _suggest_axis(labels: torch.Size, input: torch.Size) -> str:
    for axis in reversed(range(len(input))):
        if labels == row_shape(input, axis):
            dim = -1 if axis == len(input) - 1 else axis
            return f"; if the classes are on the axis of size {input[axis]}, pass dim={dim}"
    return ""


def _type_of_shape_error(
    labels: torch.Size, dtype: torch.dtype, expected: tuple[int, ...]
) -> type[Exception]:
    """Returns the type that torch raises for labels of this wrong shape."""
    if not expected:
        return ValueError if len(labels) == 1 and not dtype.is_floating_point else RuntimeError
    if (labels[0] if labels else 0) != expected[0]:
        return ValueError
    lacks_batch = not labels and len(expected) == 1 and not dtype.is_floating_point
    return IndexError if lacks_batch else RuntimeError


def _check_weight(weight: Metadata, needs_grad: bool, classes: int, probabilities: bool) -> None:
    shape, dtype, *_ = weight
    check_weight_shape(shape, classes)
    if dtype.is_complex or not (probabilities or dtype in FLOAT_DTYPES):
        raise RuntimeError(f"weight must have a floating point dtype, not {dtype}")
    if needs_grad and not probabilities:
        raise RuntimeError(
            "weight requires grad, but only probability targets give it a gradient; detach it"
        )
