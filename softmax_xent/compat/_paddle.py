"""PaddlePaddle's softmax_with_cross_entropy. Pickles name this module."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._cross_entropy import kernels
from softmax_xent._cross_entropy.functional import cross_entropy
from softmax_xent._cross_entropy.op import cross_entropy_op
from softmax_xent._cross_entropy.options import IGNORE_NOTHING, Options
from softmax_xent._runtime import checks
from softmax_xent._runtime.op import Forward, Gradients, Op, Tensors
from softmax_xent._runtime.rows import NONE, accumulator, row_shape
from softmax_xent._runtime.symbolic import shapes_match
from softmax_xent._softmax.functional import softmax
from softmax_xent._softmax.op import softmax_op


@overload
def softmax_with_cross_entropy(
    logits: Tensor, label: Tensor, soft_label: bool = ..., ignore_index: int = ...,
    numeric_stable_mode: bool = ..., return_softmax: Literal[False] = ..., axis: int = ...,
    use_softmax: bool = ...,
) -> Tensor: ...  # fmt: skip
@overload
def softmax_with_cross_entropy(
    logits: Tensor, label: Tensor, soft_label: bool = ..., ignore_index: int = ...,
    numeric_stable_mode: bool = ..., *, return_softmax: Literal[True], axis: int = ...,
    use_softmax: bool = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def softmax_with_cross_entropy(
    logits: Tensor, label: Tensor, soft_label: bool = ..., ignore_index: int = ...,
    numeric_stable_mode: bool = ..., return_softmax: bool = ..., axis: int = ...,
    use_softmax: bool = ...,
) -> Any: ...  # fmt: skip
def softmax_with_cross_entropy(
    logits: Tensor,
    label: Tensor,
    soft_label: bool = False,
    ignore_index: int = -100,
    numeric_stable_mode: bool = True,
    return_softmax: bool = False,
    axis: int = -1,
    use_softmax: bool = True,
) -> Any:
    """PaddlePaddle's `softmax_with_cross_entropy`: each row's loss, and optionally the softmax.

    Args:
        logits: The logits, with the classes on `axis`.
        label: Class indices, with the class axis at size 1 or without it. Or, with `soft_label`,
            probabilities in the shape of `logits`.
        soft_label: Whether `label` holds probabilities.
        ignore_index: The label of rows that have no loss.
        numeric_stable_mode: Has no effect, since the result is always stable.
        return_softmax: Also returns the softmax, from the same pass over the logits.
        axis: The class axis.
        use_softmax: False if `logits` already holds probabilities.

    Returns:
        The unreduced loss, in the shape of `logits` with the class axis at size 1. With
        `return_softmax`, the pair of that and the softmax.

    Raises:
        ValueError: `label` has the wrong shape.
        TypeError: The dtype of `label` does not match `soft_label`.
        IndexError: A label is out of range. On a GPU the next call or `check_labels` raises it.
    """
    checks.check_tensor("logits", logits, logits)
    checks.check_tensor("label", label, logits)
    checks.check_float_dtype("logits", logits.dtype)
    checks.check_flags(
        soft_label=soft_label,
        numeric_stable_mode=numeric_stable_mode,
        return_softmax=return_softmax,
        use_softmax=use_softmax,
    )
    axis = checks.class_axis(checks.as_integer("axis", axis), logits.dim(), "axis")
    ignore_index = -100 if soft_label else checks.as_integer("ignore_index", ignore_index)
    checks.check_ignore_index(ignore_index)
    target = _as_target(label, soft_label, logits.shape, axis)
    dtype = logits.dtype
    if checks.under_autocast(logits.device.type):
        dtype = accumulator(dtype)

    if (
        return_softmax
        and use_softmax
        and logits.dim() <= _C.MAX_STRIDED_RANK
        and logits.shape[axis] > 0
    ):
        loss, probabilities = loss_and_softmax_op((axis, ignore_index, dtype), logits, target)
        return loss.unsqueeze(axis), probabilities
    loss = cross_entropy(
        logits,
        target,
        ignore_index=ignore_index,
        reduction="none",
        dim=axis,
        from_logits=use_softmax,
        loss_dtype=dtype,
    ).unsqueeze(axis)
    if not return_softmax:
        return loss
    return loss, softmax(logits, axis, logits.dtype) if use_softmax else logits.clone()


def _as_target(label: Tensor, soft_label: bool, shape: torch.Size, axis: int) -> Tensor:
    if label.dtype not in (checks.FLOAT_DTYPES if soft_label else checks.LABEL_DTYPES):
        kind = "probabilities in floats" if soft_label else "class indices in integers"
        raise TypeError(f"with soft_label={soft_label}, label must hold {kind}, not {label.dtype}")
    expected = (*shape[:axis], shape[axis] if soft_label else 1, *shape[axis + 1 :])
    if shapes_match(label.shape, expected):
        return label if soft_label else label.squeeze(axis)
    if soft_label or not shapes_match(label.shape, row_shape(shape, axis)):
        raise ValueError(
            f"label has shape {list(label.shape)}, but with soft_label={soft_label}, logits of "
            f"shape {list(shape)} and axis {axis} it must have shape {list(expected)}"
        )
    return label


_Options = tuple[int, int, torch.dtype]


class LossAndSoftmax(Op[_Options]):
    """The softmax is the logsumexp's gradient, so one pass of the loss kernel gives both."""

    name = "loss_and_softmax"
    tensor_schema = "Tensor logits, Tensor label"
    options_schema = "int axis, int ignore_index, ScalarType dtype"
    make_options = staticmethod(lambda *fields: fields)
    takes_labels = True
    saved_names = "logits", "label", "softmax"

    def forward(
        self, options: _Options, tensors: Tensors, needs: Sequence[bool], may_keep: bool
    ) -> Forward:
        logits, target = tensors
        of_loss, ignored = _loss_options(*options)._replace(return_stats=True), None
        if not target.is_floating_point():
            # The kernels would skip an ignored row, whose softmax is still wanted.
            target = target.long()
            ignored = target == of_loss.ignore_index
            target = target.masked_fill(ignored, 0)
            if of_loss.ignore_index == 0:
                of_loss = of_loss._replace(ignore_index=IGNORE_NOTHING)
        # The upstream gradients are 1 for the logsumexp, and 0 for the loss.
        ones = logits.new_ones(
            row_shape(logits.shape, of_loss.dim), dtype=accumulator(logits.dtype)
        )
        call = logits, target, None, None, of_loss, kernels.Extras(logsumexp_upstream=ones)
        probabilities, zero = torch.empty_like(logits), torch.zeros((), device="cpu")
        loss, _ = kernels.forward(_C.Pass.LOSS_AND_GRADIENT, *call, probabilities, zero)
        if ignored is not None:
            loss.masked_fill_(ignored, 0)
        return (loss, probabilities), None, None

    def backward(
        self,
        options: _Options,
        tensors: Tensors,
        state: Any,
        saved: Any,
        needs: Sequence[bool],
        upstreams: Tensors,
    ) -> Gradients:
        (logits, target, probabilities), (of_loss, of_softmax) = tensors, upstreams
        grad = grad_target = None
        if of_loss is not None:
            no_state = logits.new_empty(0, dtype=torch.float64)
            grad, grad_target, *_ = cross_entropy_op.backward(
                _loss_options(*options), (logits, target, None, None, None), no_state, None,
                (*needs, False, False, False), [of_loss],
            )  # fmt: skip
        elif needs[1]:
            grad_target = torch.zeros_like(target)
        if of_softmax is not None and needs[0]:
            call = (options[0], False), [probabilities], None, None, needs[:1], [of_softmax]
            through: Any = softmax_op.backward(*call)[0]
            grad = through if grad is None else grad.add_(through)
        return grad, grad_target

    def fake(self, options: _Options, tensors: Tensors) -> Sequence[Tensor]:
        (loss,) = cross_entropy_op.fake(_loss_options(*options), tensors)
        return loss, torch.empty_like(tensors[0])

    def reference(self, options: _Options, tensors: Tensors) -> Sequence[Tensor]:
        (loss,) = cross_entropy_op(_loss_options(*options), *tensors, None, None, None)
        return loss, *softmax_op((options[0], False), tensors[0])

    def tensors_to_save(self, tensors: Tensors, results: Sequence[Tensor]) -> Tensors:
        return *tensors, results[1]


def _loss_options(axis: int, ignore_index: int, dtype: torch.dtype) -> Options:
    return Options(axis, ignore_index, 0.0, NONE, True, dtype)


loss_and_softmax_op = LossAndSoftmax()
