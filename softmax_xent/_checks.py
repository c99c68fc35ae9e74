"""Checks a call's arguments before anything runs. Where torch raises, the type is torch's."""

import operator
from numbers import Real

import torch
from torch import Tensor, strided
from torch.nn import _reduction

from softmax_xent import _C, _memory
from softmax_xent._options import MEAN, NONE, SUM, Options

FLOAT_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_LABEL_DTYPES = frozenset(
    {torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.uint8, torch.uint16, torch.uint32, torch.uint64}
)
_REDUCTIONS = {"none": NONE, "mean": MEAN, "sum": SUM}


def check_call(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    dim: int | None,
    from_logits: bool,
    loss_dtype: torch.dtype | None,
) -> tuple[Tensor, Options]:
    """Returns the target in the shape that the kernels take, and the options."""
    _check_tensor("input", input, input)
    _check_tensor("target", target, input)
    if type(ignore_index) is not int:
        ignore_index = _as_integer("ignore_index", ignore_index)
    if not -(2**63) <= ignore_index < 2**63:
        raise ValueError(f"ignore_index must fit in 64 bits, but got {ignore_index}")
    if type(label_smoothing) is not float:
        label_smoothing = _as_float("label_smoothing", label_smoothing)
    if not 0.0 <= label_smoothing <= 1.0:
        raise RuntimeError(f"label_smoothing must be between 0.0 and 1.0. Got: {label_smoothing}")
    if type(from_logits) is not bool:
        raise TypeError(f"from_logits must be a bool, not {type(from_logits).__name__}")
    code = _REDUCTIONS.get(reduction) if type(reduction) is str else None
    if code is None:
        code = _reduction.get_enum(reduction)  # takes torch's deprecated name, or raises

    shape = input.shape
    dtype = input.dtype
    probabilities = target.shape == shape
    if probabilities and target.dtype not in FLOAT_DTYPES:
        raise RuntimeError(
            "target has the shape of input, so it must hold class probabilities in a floating "
            f"point dtype, but it is {target.dtype}"
        )
    dim = _class_axis(dim, len(shape))
    if dtype not in FLOAT_DTYPES:
        raise NotImplementedError(f"input must be float16, bfloat16, float32 or float64: {dtype}")
    if shape[dim] > _C.MAX_CLASSES:
        raise ValueError(f"input has {shape[dim]} classes, and the limit is {_C.MAX_CLASSES}")
    if not probabilities:
        target = _check_labels(target, shape, dim)
    elif ignore_index >= 0:
        raise RuntimeError("ignore_index is not supported when target holds class probabilities")
    if weight is not None:
        _check_weight(weight, input, shape[dim], probabilities)

    if loss_dtype is None:
        loss_dtype = _default_loss_dtype(input, target, weight, probabilities)
    elif not isinstance(loss_dtype, torch.dtype) or loss_dtype not in FLOAT_DTYPES:
        raise TypeError(f"loss_dtype must be float16, bfloat16, float32 or float64: {loss_dtype!r}")
    return target, Options(dim, ignore_index, label_smoothing, code, from_logits, loss_dtype)


def check_normalizer(normalizer: float | Tensor, input: Tensor, options: Options) -> Tensor:
    if options.reduction != MEAN:
        raise ValueError('normalizer replaces the denominator of reduction="mean" and no other')
    return check_number("normalizer", normalizer, input)


def check_number(name: str, number: float | Tensor, input: Tensor) -> Tensor:
    """Returns a 0-d floating point tensor, on the input's device or on the CPU."""
    if not isinstance(number, Tensor):
        # A CPU tensor would keep a compiled graph from being captured.
        device = input.device if input.is_cuda and torch.compiler.is_compiling() else "cpu"
        return torch.scalar_tensor(_as_float(name, number), dtype=torch.float64, device=device)
    if number.requires_grad:
        raise TypeError(f"{name} gets no gradient, so it must not require one; detach it")
    if number.dim() != 0:
        raise ValueError(f"{name} must be a number or a 0-d tensor, not {list(number.shape)}")
    if number.is_complex():
        raise TypeError(f"{name} must be real, not {number.dtype}")
    if number.dtype not in FLOAT_DTYPES:
        number = number.to(torch.float32 if number.is_mps else torch.float64)
    return number if number.is_cpu else number.to(input.device)


def check_out(out: Tensor | None, accumulate: bool, input: Tensor) -> None:
    if type(accumulate) is not bool:
        raise TypeError(f"accumulate must be a bool, not {type(accumulate).__name__}")
    if out is None:
        if accumulate:
            raise ValueError("accumulate=True needs an out to add the gradient to")
        return
    _check_tensor("out", out, input)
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


def _check_tensor(name: str, tensor: Tensor, input: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a Tensor, not {type(tensor).__name__}")
    if tensor.layout is not strided or tensor.is_nested:
        raise NotImplementedError(f"{name} must be a dense tensor, not a sparse or nested one")
    if tensor is not input and tensor.device != input.device:
        raise RuntimeError(f"{name} is on {tensor.device}, but input is on {input.device}")


def _as_integer(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    return operator.index(value)


def _as_float(name: str, value: object) -> float:
    if isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad:
        return float(value)
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(value)


def _class_axis(dim: int | None, rank: int) -> int:
    if rank == 0:
        raise IndexError("input has no dimensions, so it has no class axis")
    if dim is None:
        return 1 if rank > 1 else 0
    if type(dim) is not int:
        dim = _as_integer("dim", dim)
    if not -rank <= dim < rank:
        raise IndexError(f"dim must be in [{-rank}, {rank - 1}] for this input, but got {dim}")
    return dim % rank


def _check_labels(target: Tensor, shape: torch.Size, dim: int) -> Tensor:
    sizes = tuple(shape)
    expected = sizes[:dim] + sizes[dim + 1 :]
    if target.shape != expected:
        if expected or target.shape != (1,):
            raise _type_of_shape_error(target, expected)(
                f"target has shape {list(target.shape)}, but input of shape {list(shape)} with "
                f"classes on axis {dim} needs labels of shape {list(expected)}, or probabilities "
                "of its own shape"
            )
        target = target[0]
    if target.dtype not in _LABEL_DTYPES:
        raise RuntimeError(
            f"target has the shape of class labels, so its dtype must be an integer, not "
            f"{target.dtype}"
        )
    return target


def _type_of_shape_error(target: Tensor, expected: tuple[int, ...]) -> type[Exception]:
    if not expected:
        return ValueError if target.dim() == 1 and not target.is_floating_point() else RuntimeError
    if (target.shape[0] if target.dim() else 0) != expected[0]:
        return ValueError
    lacks_batch = target.dim() == 0 and len(expected) == 1 and not target.is_floating_point()
    return IndexError if lacks_batch else RuntimeError


def _check_weight(weight: Tensor, input: Tensor, classes: int, probabilities: bool) -> None:
    _check_tensor("weight", weight, input)
    if weight.shape != (classes,):
        raise RuntimeError(
            f"weight must hold one value for each of the {classes} classes, but its shape is "
            f"{list(weight.shape)}"
        )
    if weight.is_complex() or not (probabilities or weight.dtype in FLOAT_DTYPES):
        raise RuntimeError(f"weight must have a floating point dtype, not {weight.dtype}")
    if weight.requires_grad and not probabilities and torch.is_grad_enabled():
        raise RuntimeError(
            "weight requires grad, but only probability targets give it a gradient; detach it"
        )


def _default_loss_dtype(
    input: Tensor, target: Tensor, weight: Tensor | None, probabilities: bool
) -> torch.dtype:
    dtype = input.dtype
    if probabilities:
        if target.dtype is not dtype:
            dtype = torch.promote_types(dtype, target.dtype)
        if weight is not None:
            dtype = torch.promote_types(dtype, weight.dtype)
    if dtype.itemsize == 2:
        device_type = input.device.type
        if device_type != "meta" and torch.is_autocast_enabled(device_type):
            return torch.float32
    return dtype
