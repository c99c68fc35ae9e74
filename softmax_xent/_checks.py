"""Checks a call's arguments before anything runs. Where torch raises, the type is torch's."""

import math
import operator
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn import _reduction

from softmax_xent import _C, _memory, _storage
from softmax_xent._options import MEAN, NONE, SUM, Options, accumulator, row_shape
from softmax_xent._symbolic import as_tensor, is_known, shapes_match

_HALF_DTYPES = frozenset({torch.float16, torch.bfloat16})
FLOAT_DTYPES = _HALF_DTYPES | {torch.float32, torch.float64}
LABEL_DTYPES = frozenset(
    {torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.uint8, torch.uint16, torch.uint32, torch.uint64}
)
_REDUCTIONS = {"none": NONE, "mean": MEAN, "sum": SUM}


# A tensor's shape, dtype, device and layout.
_Form = tuple[torch.Size, torch.dtype, torch.device, torch.layout]


def gather_facts(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    normalizer: float | Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    dim: int | None,
    from_logits: bool,
    loss_dtype: torch.dtype | None,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
    return_stats: bool,
) -> tuple[Any, ...]:
    """Checks the types, and returns the arguments of `check_facts`, which are all immutable."""
    input_form, target_form = _form("input", input), _form("target", target)
    if type(ignore_index) is not int:
        ignore_index = as_integer("ignore_index", ignore_index)
    if type(label_smoothing) is not float:
        label_smoothing = _as_float("label_smoothing", label_smoothing)
    if dim is not None and type(dim) is not int:
        dim = as_integer("dim", dim)
    if type(logit_scale) is not float or type(z_loss) is not float or softcap is not None:
        logit_scale, z_loss = (
            as_constant("logit_scale", logit_scale),
            as_constant("z_loss", z_loss),
        )
        softcap = None if softcap is None else as_constant("softcap", softcap)
    if type(from_logits) is not bool or type(return_stats) is not bool:
        check_flags(from_logits=from_logits, return_stats=return_stats)
    if loss_dtype is not None and not isinstance(loss_dtype, torch.dtype):
        raise TypeError(f"loss_dtype must be a torch.dtype, not {type(loss_dtype).__name__}")
    code = _REDUCTIONS.get(reduction) if type(reduction) is str else None
    return (
        input_form,
        target_form,
        None if weight is None else _form("weight", weight),
        weight is not None and weight.requires_grad and torch.is_grad_enabled(),
        normalizer is not None,
        input_form[1] in _HALF_DTYPES and under_autocast(input_form[2].type),
        ignore_index,
        _reduction.get_enum(reduction) if code is None else code,  # a deprecated name, or an error
        label_smoothing,
        dim,
        from_logits,
        loss_dtype,
        logit_scale,
        softcap,
        z_loss,
        return_stats,
    )


def check_facts(
    input: _Form,
    target: _Form,
    weight: _Form | None,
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
) -> Options:
    """A pure function, so that its answers can be remembered."""
    shape, dtype, device, _ = input
    _check_placement("input", input, device)
    _check_placement("target", target, device)
    check_ignore_index(ignore_index)
    check_smoothing(smoothing)
    if has_normalizer and reduction != MEAN:
        raise ValueError('normalizer replaces the denominator of reduction="mean" and no other')
    _check_extras(logit_scale, softcap, z_loss, return_stats, from_logits)

    target_shape, target_dtype, *_ = target
    probabilities = shapes_match(target_shape, shape)
    if probabilities and target_dtype not in FLOAT_DTYPES:
        raise RuntimeError(
            "target has the shape of input, so it must hold class probabilities in a floating "
            f"point dtype, but it is {target_dtype}"
        )
    dim = class_axis(dim, len(shape))
    check_float_dtype("input", dtype)
    if is_known(shape[dim] > _C.MAX_CLASSES):
        raise ValueError(f"input has {shape[dim]} classes, and the limit is {_C.MAX_CLASSES}")
    if not probabilities:
        _check_labels(target_shape, target_dtype, shape, dim)
    elif ignore_index >= 0:
        raise RuntimeError("ignore_index is not supported when target holds class probabilities")
    if weight is not None:
        _check_placement("weight", weight, device)
        _check_weight(weight, weight_needs_grad, shape[dim], probabilities)

    if loss_dtype is None:
        loss_dtype = torch.promote_types(dtype, target_dtype) if probabilities else dtype
        if probabilities and weight is not None:
            loss_dtype = torch.promote_types(loss_dtype, weight[1])
        if autocast:
            loss_dtype = accumulator(loss_dtype)
    elif loss_dtype not in FLOAT_DTYPES:
        raise TypeError(f"loss_dtype must be float16, bfloat16, float32 or float64: {loss_dtype!r}")
    _check_range(logit_scale, z_loss, accumulator(dtype))
    cap = 0.0 if softcap is None else _cap_in_range(softcap, logit_scale, accumulator(dtype))
    extras = logit_scale, cap, z_loss, return_stats
    return Options(dim, ignore_index, smoothing, reduction, from_logits, loss_dtype, *extras)


def check_float_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise NotImplementedError(f"{name} must be float16, bfloat16, float32 or float64: {dtype}")


def check_ignore_index(ignore_index: int) -> None:
    if not -(2**63) <= ignore_index < 2**63:
        raise ValueError(f"ignore_index must fit in 64 bits, but got {ignore_index}")


def check_broadcast(name: str, own: Sequence[int], shape: Sequence[int], meaning: str) -> None:
    sizes = zip(reversed(own), reversed(shape), strict=False)
    if len(own) > len(shape) or not all(
        is_known(a == 1) or shapes_match((a,), (b,)) for a, b in sizes
    ):
        raise RuntimeError(
            f"{name} has shape {list(own)}, which does not broadcast to {list(shape)}, {meaning}"
        )


def check_smoothing(smoothing: float) -> None:
    if not 0.0 <= smoothing <= 1.0:
        raise RuntimeError(f"label_smoothing must be between 0.0 and 1.0. Got: {smoothing}")


def check_loss_constants(label_smoothing: float, z_loss: float) -> tuple[float, float]:
    """For options that are set long before a call."""
    smoothing, z_loss = (
        _as_float("label_smoothing", label_smoothing),
        as_constant("z_loss", z_loss),
    )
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
    """torch takes its label with or without a batch axis."""
    return target if target.is_floating_point() else target.reshape(())


def check_flags(**flags: object) -> None:
    for name, flag in flags.items():
        if type(flag) is not bool:
            raise TypeError(f"{name} must be a bool, not {type(flag).__name__}")


def check_tensor(name: str, tensor: Tensor, input: Tensor) -> None:
    _check_placement(name, _form(name, tensor), input.device)
    _storage.check(**{name: tensor})


def check_sample_weight(sample_weight: Tensor, input: Tensor, dim: int) -> Tensor:
    """Returns one accumulator for each row. Autograd undoes the broadcast and the conversion."""
    check_tensor("sample_weight", sample_weight, input)
    if sample_weight.is_complex():
        raise TypeError(f"sample_weight must be real, not {sample_weight.dtype}")
    rows = row_shape(input.shape, dim)
    check_broadcast("sample_weight", sample_weight.shape, rows, "the shape of the unreduced loss")
    return sample_weight.to(accumulator(input.dtype)).expand(rows).contiguous()


def check_number(name: str, number: float | Tensor, input: Tensor) -> Tensor:
    """Returns a 0-d floating point tensor, on the input's device or on the CPU."""
    if not isinstance(number, Tensor):
        # A CPU tensor would keep a compiled graph from being captured.
        device = input.device if input.is_cuda and torch.compiler.is_compiling() else "cpu"
        return as_tensor(_as_float(name, number), device)
    if number.requires_grad:
        raise TypeError(f"{name} gets no gradient, so it must not require one; detach it")
    if number.dim() != 0:
        raise ValueError(f"{name} must be a number or a 0-d tensor, not {list(number.shape)}")
    if number.is_complex():
        raise TypeError(f"{name} must be real, not {number.dtype}")
    _storage.check(**{name: number})
    if number.dtype not in FLOAT_DTYPES:
        number = number.to(torch.float32 if number.is_mps else torch.float64)
    return number if number.is_cpu else number.to(input.device)


def check_out(out: Tensor | None, accumulate: bool, input: Tensor) -> None:
    check_flags(accumulate=accumulate)
    if out is None:
        if accumulate:
            raise ValueError("accumulate=True needs an out to add the gradient to")
        return
    check_tensor("out", out, input)
    if out.shape != input.shape or out.dtype != input.dtype:
        raise RuntimeError(
            f"out must have the shape and dtype of input, {list(input.shape)} and {input.dtype}, "
            f"not {list(out.shape)} and {out.dtype}"
        )


def check_out_is_apart(
    out: Tensor, accumulate: bool, input: Tensor, **others: Tensor | None
) -> None:
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("out is an inference tensor, so only inference mode may write to it")
    if _memory.may_overlap_itself(out):
        raise RuntimeError("out has several elements at one memory location")
    if _memory.may_overlap(out, input) and (accumulate or not _memory.is_same_view(out, input)):
        raise RuntimeError("out overlaps input; it may be input itself, unless accumulate=True")
    for name, other in others.items():
        if other is not None and _memory.may_overlap(out, other):
            raise RuntimeError(f"out overlaps {name}, which would be overwritten while it is read")


def _form(name: str, tensor: Tensor) -> _Form:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a Tensor, not {type(tensor).__name__}")
    if tensor.is_nested:
        raise NotImplementedError(f"{name} must be a dense tensor, not a nested one")
    return tensor.shape, tensor.dtype, tensor.device, tensor.layout


def _check_placement(name: str, form: _Form, input_device: torch.device) -> None:
    *_, device, layout = form
    if layout is not torch.strided:
        raise NotImplementedError(f"{name} must be a dense tensor, not one of layout {layout}")
    if device != input_device:
        raise RuntimeError(f"{name} is on {device}, but input is on {input_device}")


def under_autocast(device_type: str) -> bool:
    return device_type != "meta" and torch.is_autocast_enabled(device_type)


def as_integer(name: str, value: int) -> int:
    if type(value) is int or isinstance(value, torch.SymInt):  # `index` would fix a symbol's value
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    return operator.index(value)


def _as_float(name: str, value: object) -> float:
    if isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad:
        return float(value)
    if isinstance(value, torch.SymInt):  # such as a size, under torch.export
        return torch.sym_float(value)  # type: ignore[no-any-return]
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(value)


def as_constant(name: str, value: object) -> float:
    if isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Python number, not a Tensor: it gets no gradient")
    return _as_float(name, value)


def _check_extras(
    logit_scale: float, softcap: float | None, z_loss: float, return_stats: bool, from_logits: bool
) -> None:
    for name, value in ("logit_scale", logit_scale), ("softcap", softcap):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, but got {value}")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"z_loss must be finite and not negative, but got {z_loss}")
    if from_logits:  # before the comparisons, which a compiler would guard
        return
    for name, used in (
        ("logit_scale", logit_scale != 1),
        ("softcap", softcap is not None),
        ("z_loss", z_loss != 0),
        ("return_stats", return_stats),
    ):
        if used:
            raise ValueError(f"{name} needs logits, but from_logits is False")


def _check_range(logit_scale: float, z_loss: float, dtype: torch.dtype) -> None:
    """The kernels hold these two in `dtype`, with factors of up to 4."""
    info = torch.finfo(dtype)
    for name, value in ("logit_scale", logit_scale), ("z_loss", z_loss):
        if value > 1 / info.tiny:
            raise ValueError(f"{name} is {value}, which is too large for sums in {dtype}")
    if logit_scale < info.tiny * info.eps:
        raise ValueError(f"logit_scale is {logit_scale}, which is 0 in {dtype}")


def _cap_in_range(softcap: float, logit_scale: float, dtype: torch.dtype) -> float:
    """The kernels need both the cap and scale / cap as normal numbers of `dtype`. 0 is no cap."""
    tiny = torch.finfo(dtype).tiny
    if softcap > 1 / tiny or logit_scale < softcap * tiny:
        return 0.0  # it would change only logits that are near overflow themselves
    if softcap < tiny or softcap < logit_scale * tiny:
        return max(1.0, logit_scale) * tiny  # the logits are as good as 0 under either
    return softcap


def class_axis(dim: int | None, rank: int, name: str = "dim") -> int:
    if rank == 0:
        raise IndexError("input has no dimensions, so it has no class axis")
    if dim is None:
        return 1 if rank > 1 else 0
    if not -rank <= dim < rank:
        raise IndexError(f"{name} must be in [{-rank}, {rank - 1}] for this input, but got {dim}")
    return dim % rank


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
    if not expected:
        return ValueError if len(labels) == 1 and not dtype.is_floating_point else RuntimeError
    if (labels[0] if labels else 0) != expected[0]:
        return ValueError
    lacks_batch = not labels and len(expected) == 1 and not dtype.is_floating_point
    return IndexError if lacks_batch else RuntimeError


def _check_weight(weight: _Form, needs_grad: bool, classes: int, probabilities: bool) -> None:
    shape, dtype, *_ = weight
    check_weight_shape(shape, classes)
    if dtype.is_complex or not (probabilities or dtype in FLOAT_DTYPES):
        raise RuntimeError(f"weight must have a floating point dtype, not {dtype}")
    if needs_grad and not probabilities:
        raise RuntimeError(
            "weight requires grad, but only probability targets give it a gradient; detach it"
        )
