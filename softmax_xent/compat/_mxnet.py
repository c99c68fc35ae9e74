"""MXNet's SoftmaxOutput. Pickles name this module."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softmax_xent._C import Pass
from softmax_xent._cross_entropy import kernels, reference
from softmax_xent._cross_entropy.labels import checked_labels
from softmax_xent._cross_entropy.options import IGNORE_NOTHING, Options
from softmax_xent._runtime import checks, paths, storage
from softmax_xent._runtime.op import Forward, Gradients, Op, Tensors
from softmax_xent._runtime.rows import SUM, accumulator, row_shape
from softmax_xent._runtime.symbolic import is_known, shapes_match
from softmax_xent._softmax.op import softmax_op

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
    """MXNet's `SoftmaxOutput` layer: a softmax whose backward pass is that of cross-entropy.

    It returns the probabilities p, and gives `data` the gradient (p − label)·grad_scale / norm.

    Args:
        data: The logits.
        label: Class indices, which may be floats. Or probabilities, in the shape of `data`.
        grad_scale: Multiplies the gradient.
        ignore_label: The label of rows that get no gradient, if `use_ignore` is set.
        use_ignore: Whether to ignore those rows.
        multi_output: The classes are on axis 1.
        preserve_shape: The classes are on the last axis. With neither flag, all axes but the
            first are flattened into the classes.
        normalization: The norm is 1 ("null"), the number of labels ("batch"), or the number that
            are not `ignore_label` ("valid"). `multi_output` makes the first the spatial size.
        out_grad: Multiplies the gradient by the upstream one, which otherwise goes unused.
        smooth_alpha: The share of a label that is spread over the other classes.

    Returns:
        The probabilities, in the shape of `data`.

    Raises:
        ValueError: `label` has the wrong shape, or an option is out of range.
        IndexError: A label is out of range. On a GPU the next call or `check_labels` raises it.
    """
    checks.check_tensor("data", data, data)
    checks.check_tensor("label", label, data)
    checks.check_float_dtype("data", data.dtype)
    for name, tensor in ("data", data), ("label", label):
        if paths.is_dtensor(tensor):
            raise TypeError(f"{name} must not be a DTensor; pass its full_tensor()")
    checks.check_flags(
        use_ignore=use_ignore,
        multi_output=multi_output,
        preserve_shape=preserve_shape,
        out_grad=out_grad,
    )
    grad_scale = checks.as_constant("grad_scale", grad_scale)
    ignore_label = checks.as_constant("ignore_label", ignore_label)
    smooth_alpha = checks.as_constant("smooth_alpha", smooth_alpha)
    if not -(2**63) < ignore_label < 2**63:
        raise ValueError(f"ignore_label must fit in 64 bits, but got {ignore_label}")
    if not 0 <= smooth_alpha <= 1:
        raise ValueError(f"smooth_alpha must be between 0 and 1, but got {smooth_alpha}")
    if normalization not in _NORMALIZATIONS:
        raise ValueError(f"normalization must be one of {_NORMALIZATIONS}, not {normalization!r}")
    if label.dtype not in checks.FLOAT_DTYPES | checks.LABEL_DTYPES:
        raise TypeError(f"label must hold floats or integers, not {label.dtype}")

    logits, rows = _with_classes_on_axis_1(data, multi_output, preserve_shape)
    norm = data.new_ones((), dtype=accumulator(data.dtype))
    ignore_index = int(ignore_label) if use_ignore else IGNORE_NOTHING
    if shapes_match(label.shape, data.shape):
        target = label.detach().to(accumulator(data.dtype)).reshape(logits.shape)
    else:
        target = _as_labels(label, data.shape, rows).reshape(row_shape(logits.shape, 1))
        target = checked_labels(target, logits.shape[1], ignore_index)  # forward reads no label
        if normalization == "valid":
            norm = (target != int(ignore_label)).sum().clamp(min=1).to(norm.dtype)
        else:
            norm = norm * math.prod(target.shape[normalization == "null" :])

    options = ignore_index, smooth_alpha, out_grad
    return softmax_output_op(options, logits, target, grad_scale / norm)[0].view(data.shape)


def _with_classes_on_axis_1(
    data: Tensor, multi_output: bool, preserve_shape: bool
) -> tuple[Tensor, tuple[int, ...]]:
    """Returns the reshaped logits, and the shape that their labels must have."""
    shape = tuple(data.shape)
    if len(shape) < 1 + multi_output:
        raise ValueError(f"data has shape {list(shape)}, which lacks the class axis")
    if multi_output:
        return data.reshape(*shape[:2], math.prod(shape[2:])), row_shape(data.shape, 1)
    rows = shape[:-1] if preserve_shape else shape[:1]
    return data.reshape(math.prod(rows), math.prod(shape[len(rows) :])), rows


def _as_labels(label: Tensor, data: torch.Size, rows: tuple[int, ...]) -> Tensor:
    """Returns int64 labels. MXNet allows flattened last axes, and added axes of size 1."""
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
    # inf and NaN convert to an integer that depends on the device, and that may be a valid class.
    return label.detach().long().where(label.isfinite(), IGNORE_NOTHING - 1)


_Options = tuple[int, float, bool]


class SoftmaxOutput(Op[_Options]):
    """MXNet's layer. Backward starts from the logits, since p − 1 from a rounded p would lose a
    confident row's gradient."""

    name = "softmax_output"
    tensor_schema = "Tensor data, Tensor label, Tensor scale"
    options_schema = "int ignore_index, float smooth_alpha, bool out_grad"
    make_options = staticmethod(lambda *fields: fields)
    gradient_format = torch.contiguous_format

    def forward(
        self, options: _Options, tensors: Tensors, needs: Sequence[bool], may_keep: bool
    ) -> Forward:
        return softmax_op.forward((1, False), tensors[:1], needs, may_keep)

    def backward(
        self,
        options: _Options,
        tensors: Tensors,
        state: Any,
        saved: Any,
        needs: Sequence[bool],
        upstreams: Tensors,
    ) -> Gradients:
        (logits, target, scale), out_grad = tensors, options[2]
        if target.is_floating_point():
            grad = (logits.softmax(1, scale.dtype) - target) * scale
        else:
            # The product with the upstream gradient must come before the rounding.
            values = logits.to(scale.dtype) if out_grad else logits
            no_state, of_loss = (
                logits.new_empty(0, dtype=torch.float64),
                _loss_options(options, tensors),
            )
            call = values, target, None, scale, no_state, of_loss, kernels.NO_EXTRAS
            grad = kernels.backward(Pass.GRADIENT, *call, torch.empty_like(values))
        return (grad * upstreams[0] if out_grad else grad).to(logits.dtype).contiguous(), None, None

    def fake(self, options: _Options, tensors: Tensors) -> Sequence[Tensor]:
        return (tensors[0].new_empty(tensors[0].shape),)

    def reference(self, options: _Options, tensors: Tensors) -> Sequence[Tensor]:
        return (_ReferenceOutput.apply(*tensors, *options),)


class _ReferenceOutput(torch.autograd.Function):
    """The gradient is not that of the result, so even the reference needs its own backward."""

    generate_vmap_rule = True

    @staticmethod
    def forward(logits: Tensor, *_: Any) -> Tensor:
        return logits.softmax(1, accumulator(logits.dtype)).to(logits.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:3])
        ctx.options = inputs[3:]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        logits, target, scale = tensors = ctx.saved_tensors
        storage.check(["data", "label"], tensors)
        options = _loss_options(ctx.options, tensors)

        def loss(values: Tensor) -> Tensor:
            return reference.cross_entropy(options, values, target, None, None, None)[0]

        if target.is_floating_point():
            grad = (logits.softmax(1, scale.dtype) - target) * scale
        else:
            grad = torch.func.grad(loss)(logits.to(scale.dtype)) * scale
        return (grad * upstream if ctx.options[2] else grad).to(logits.dtype), *[None] * 5


def _loss_options(options: _Options, tensors: Tensors) -> Options:
    """Returns the options of the cross-entropy whose gradient the layer has."""
    (ignore_index, alpha, _), classes = options, tensors[0].shape[1]
    # α/(C − 1) on each other class is the same as this much smoothing over all classes.
    smoothing = alpha * classes / (classes - 1) if classes > 1 else 0.0
    return Options(1, ignore_index, smoothing, SUM, True, tensors[2].dtype)


softmax_output_op = SoftmaxOutput()
