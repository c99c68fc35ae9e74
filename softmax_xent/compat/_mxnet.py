"""MXNet's SoftmaxOutput."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from softmax_xent import _checks, _reference, _routing, _storage, _traced
from softmax_xent._kernels import OF_LOGITS
from softmax_xent._operation import Operation
from softmax_xent._options import IGNORE_NOTHING, SUM, Options, accumulator, row_shape
from softmax_xent._softmax import softmax
from softmax_xent._symbolic import as_tensor, is_known, is_symbolic, shapes_match

_NORMALIZATIONS = "null", "batch", "valid"


def softmax_output(
    data: Tensor,
    label: Tensor,
    grad_scale: float = 1.0,
    ignore_label: float = -1,
    use_ignore: bool = False,
    multi_output: bool = False,
    preserve_shape: bool = False,
    normalization: str = "null",
    out_grad: bool = False,
    smooth_alpha: float = 0.0,
) -> Tensor:
    """Returns the probabilities p, but gives `data` the gradient (p − label)·grad_scale / norm.

    Args:
        label: Class indices, which may be floats; or probabilities in the shape of `data`.
        multi_output: The classes are on axis 1.
        preserve_shape: They are on the last axis. By default all but the first are flattened.
        normalization: The norm is 1 ("null"), the number of labels ("batch"), or the number that
            are not `ignore_label` ("valid"). `multi_output` makes the first the spatial size.
        out_grad: Multiplies the gradient by the one from above, which otherwise goes unused.
        smooth_alpha: The share of a label that is spread over the other classes.
    """
    _checks.check_tensor("data", data, data)
    _checks.check_tensor("label", label, data)
    _checks.check_float_dtype("data", data.dtype)
    for name, tensor in ("data", data), ("label", label):
        if type(tensor) is not Tensor and _routing.for_dtensors((tensor,)):
            raise TypeError(f"{name} must not be a DTensor; pass its full_tensor()")
    _checks.check_flags(
        use_ignore=use_ignore,
        multi_output=multi_output,
        preserve_shape=preserve_shape,
        out_grad=out_grad,
    )
    grad_scale = _checks.as_constant("grad_scale", grad_scale)
    ignore_label = _checks.as_constant("ignore_label", ignore_label)
    smooth_alpha = _checks.as_constant("smooth_alpha", smooth_alpha)
    if not -(2**63) < ignore_label < 2**63:
        raise ValueError(f"ignore_label must fit in 64 bits, but got {ignore_label}")
    if not 0 <= smooth_alpha <= 1:
        raise ValueError(f"smooth_alpha must be between 0 and 1, but got {smooth_alpha}")
    if normalization not in _NORMALIZATIONS:
        raise ValueError(f"normalization must be one of {_NORMALIZATIONS}, not {normalization!r}")
    if label.dtype not in _checks.FLOAT_DTYPES | _checks.LABEL_DTYPES:
        raise TypeError(f"label must hold floats or integers, not {label.dtype}")

    logits, rows = _with_classes_on_axis_1(data, multi_output, preserve_shape)
    norm = data.new_ones((), dtype=accumulator(data.dtype))
    ignore_index = int(ignore_label) if use_ignore else IGNORE_NOTHING
    tracing, classes = is_compiling(), logits.shape[1]
    if shapes_match(label.shape, data.shape):
        target = label.detach().to(accumulator(data.dtype)).reshape(logits.shape)
    else:
        target = _as_labels(label, data.shape, rows).reshape(row_shape(logits.shape, 1))
        target = _routing.vetted(logits, target, _options(ignore_index, 0.0, norm.dtype), tracing)
        if normalization == "valid":
            norm = (target != int(ignore_label)).sum().clamp(min=1).to(norm.dtype)
        else:
            norm = norm * math.prod(target.shape[normalization == "null" :])

    suits_kernels = _routing.suits_kernels(logits, (logits, target), tracing)
    alpha: float | Tensor = smooth_alpha
    if suits_kernels and is_symbolic(smooth_alpha):
        alpha = as_tensor(smooth_alpha, "cpu")  # or torch 2.11 would recompile for each product
    # α/(C − 1) on each other class is this much spread over all of them.
    smoothing = alpha * classes / (classes - 1) if classes > 1 else 0.0
    call = logits, target, grad_scale / norm, ignore_index, smoothing, out_grad
    if suits_kernels:
        probabilities: Tensor = _output(tracing, *call)
    else:
        probabilities = _OutputByReference.apply(*call)
    return probabilities.view(data.shape)


def _with_classes_on_axis_1(
    data: Tensor, multi_output: bool, preserve_shape: bool
) -> tuple[Tensor, tuple[int, ...]]:
    """Also returns the shape of the labels."""
    shape = tuple(data.shape)
    if len(shape) < 1 + multi_output:
        raise ValueError(f"data has shape {list(shape)}, which lacks the class axis")
    if multi_output:
        return data.reshape(*shape[:2], math.prod(shape[2:])), row_shape(data.shape, 1)
    rows = shape[:-1] if preserve_shape else shape[:1]
    return data.reshape(math.prod(rows), math.prod(shape[len(rows) :])), rows


def _as_labels(label: Tensor, data: torch.Size, rows: tuple[int, ...]) -> Tensor:
    """Neighbouring axes may have been flattened, and axes of size 1 added."""
    own = [size for size in label.shape if not is_known(size == 1)]
    flattened = (
        [size for size in (*rows[:start], math.prod(rows[start:])) if not is_known(size == 1)]
        for start in range(len(rows) + 1)
    )
    if not any(shapes_match(own, sizes) for sizes in flattened):
        raise ValueError(
            f"label has shape {list(label.shape)}, but data of shape {list(data)} needs class "
            f"indices of shape {list(rows)}, or probabilities of its own shape"
        )
    if not label.is_floating_point():
        return label.long()
    # What these would convert to depends on the device, and may be a class.
    return label.detach().long().where(label.isfinite(), IGNORE_NOTHING - 1)


def _options(ignore_index: int, smoothing: float, dtype: torch.dtype) -> Options:
    return Options(1, ignore_index, smoothing, SUM, True, dtype)


def _forward(logits: Tensor, *_: Any) -> Tensor:
    return softmax(logits.detach(), 1, logits.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.ignore_index, ctx.smoothing, ctx.out_grad = inputs[3:]


def _backward(ctx: Any, by_reference: bool, upstream: Tensor) -> list[Tensor]:
    """From the logits, since a rounded p − 1 would lose a confident row's gradient."""
    logits, target, scale = ctx.saved_tensors
    _storage.check(data=logits, label=target)
    options = _options(ctx.ignore_index, ctx.smoothing, scale.dtype)
    dtype = logits.dtype
    if target.is_floating_point():
        grad = (logits.softmax(1, scale.dtype) - target) * scale
    elif by_reference:

        def loss(values: Tensor) -> Tensor:
            return _reference.results(values, target, None, None, None, options)[0]

        grad = torch.func.grad(loss)(logits.to(scale.dtype)) * scale
    else:
        # The product with the upstream gradient must come before the rounding.
        logits = logits.to(scale.dtype) if ctx.out_grad else logits
        no_state = logits.new_empty(0, dtype=torch.float64)
        call = logits, target, None, None, no_state, scale, None, None, *options
        grad = _traced.gradient(OF_LOGITS, *call)
    return [(grad * upstream if ctx.out_grad else grad).to(dtype)]


_output = Operation(
    "softmax_output(Tensor logits, Tensor target, Tensor scale, int ignore_index, "
    "float smoothing, bool out_grad) -> Tensor",
    _forward,
    _save,
    _backward,
    lambda logits, *_: logits.new_empty(logits.shape),
)


class _OutputByReference(torch.autograd.Function):
    """No formula has this gradient, so torch.func and other devices need a Function too."""

    generate_vmap_rule = True
    setup_context = staticmethod(_save)

    @staticmethod
    def forward(logits: Tensor, *_: Any) -> Tensor:
        return logits.softmax(1, accumulator(logits.dtype)).to(logits.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(ctx, True, upstream), None, None, None, None, None
