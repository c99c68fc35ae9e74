"""The public functions of cross-entropy on logits."""

from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._cross_entropy.checks import (
    check_arguments,
    target_of_lone_row,
    unpadded_like,
    without_padding,
)
from softmax_xent._cross_entropy.loss_and_grad import check_out, loss_and_grad_op
from softmax_xent._cross_entropy.op import cross_entropy_op
from softmax_xent._runtime.checks import check_number
from softmax_xent._runtime.paths import DeferredLogits, pass_to_deferred
from softmax_xent._runtime.torch_private import reduction_of_legacy_flags
from softmax_xent._stats import RowStats, with_stats

if TYPE_CHECKING:
    from typing_extensions import Unpack


class SharedKeywords(TypedDict, total=False):
    """For type checkers: the keywords that every form of cross-entropy takes."""

    sample_weight: Tensor | None
    normalizer: float | Tensor | None
    logit_scale: float
    softcap: float | None
    z_loss: float
    loss_dtype: torch.dtype | None


class _Keywords(SharedKeywords, total=False):
    num_classes: int | None
    dim: int | None
    from_logits: bool
    inplace_backward: bool


@overload
def cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = ..., size_average: bool | None = ...,
    ignore_index: int = ..., reduce: bool | None = ..., reduction: str = ...,
    label_smoothing: float = ..., *, return_stats: Literal[False] = ...,
    **keywords: "Unpack[_Keywords]",
) -> Tensor: ...  # fmt: skip
@overload
def cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = ..., size_average: bool | None = ...,
    ignore_index: int = ..., reduce: bool | None = ..., reduction: str = ...,
    label_smoothing: float = ..., *, return_stats: Literal[True],
    **keywords: "Unpack[_Keywords]",
) -> tuple[Tensor, RowStats]: ...  # fmt: skip
@overload
def cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = ..., size_average: bool | None = ...,
    ignore_index: int = ..., reduce: bool | None = ..., reduction: str = ...,
    label_smoothing: float = ..., *, return_stats: bool,
    **keywords: "Unpack[_Keywords]",
) -> Any: ...  # fmt: skip
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    dim: int | None = None,
    num_classes: int | None = None,
    sample_weight: Tensor | None = None,
    normalizer: float | Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    from_logits: bool = True,
    loss_dtype: torch.dtype | None = None,
    inplace_backward: bool = False,
    return_stats: bool = False,
) -> Any:
    """Computes the softmax cross-entropy of logits, as `torch.nn.functional.cross_entropy` does.

    torch's arguments come first and mean the same. 16-bit floats are summed in float32.

    Args:
        input: The logits, of shape (C,), (N, C) or (N, C, ...) for C classes.
        target: Class labels, in the shape of `input` without its class axis. Or class
            probabilities, in the shape of `input`.
        weight: A weight for each class, of shape (C,).
        size_average: Deprecated by torch, in favour of `reduction`.
        ignore_index: A row with this label has no loss and no gradient, and the mean leaves it out.
        reduce: Deprecated by torch, in favour of `reduction`.
        reduction: "mean", "sum" or "none".
        label_smoothing: The share of the target that is spread evenly over all classes.
        dim: The class axis. The default is 1, or 0 for a 1-D input. Use -1 for (B, T, C) logits.
        num_classes: Only this many of the first classes count. The others are padding: they are
            not read, and their gradient is 0.
        sample_weight: A factor on each row's loss. It does not change the mean's denominator.
        normalizer: Replaces the mean's denominator, such as with a count over all micro-batches.
        logit_scale: Multiplies the logits.
        softcap: After the scale, replaces each logit z by softcap·tanh(z / softcap).
        z_loss: Adds z_loss·logsumexp(z)² to each row's loss.
        from_logits: False if `input` already holds probabilities.
        loss_dtype: The dtype of the loss. The default is the one that torch would return.
        inplace_backward: Lets backward overwrite `input` with its gradient, where that is safe.
        return_stats: Also returns each row's logsumexp, entropy and argmax.

    Returns:
        The loss: a scalar, or one value for each row if `reduction` is "none". With
        `return_stats`, the pair of the loss and a `RowStats`.

    Raises:
        IndexError: A label is out of range. On a GPU the loss is NaN instead, and the next call
            or `check_labels` raises. Other bad arguments raise the type of error that torch does.
    """
    if size_average is not None or reduce is not None:
        reduction = reduction_of_legacy_flags(size_average, reduce)
    if isinstance(input, DeferredLogits):
        return pass_to_deferred(
            input, cross_entropy, input, target, weight=weight, ignore_index=ignore_index,
            reduction=reduction, label_smoothing=label_smoothing, dim=dim, num_classes=num_classes,
            sample_weight=sample_weight, normalizer=normalizer, logit_scale=logit_scale,
            softcap=softcap, z_loss=z_loss, from_logits=from_logits, loss_dtype=loss_dtype,
            inplace_backward=inplace_backward, return_stats=return_stats,
        )  # fmt: skip
    logits = None
    if num_classes is not None:
        logits, dim = without_padding(input, dim, num_classes)
        num_classes = logits[0][dim]
        target, weight = unpadded_like(target, weight, input.shape, dim, num_classes)
    options, normalizer, sample_weight = check_arguments(
        input, target, weight, normalizer, sample_weight, logits=logits, num_classes=num_classes,
        ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing, dim=dim,
        logit_scale=logit_scale, softcap=softcap, z_loss=z_loss, loss_dtype=loss_dtype,
        from_logits=from_logits, return_stats=return_stats, inplace_backward=inplace_backward,
    )  # fmt: skip
    if input.dim() == 1:
        target = target_of_lone_row(target)
    results = cross_entropy_op(options, input, target, weight, normalizer, sample_weight)
    return with_stats(results) if return_stats else results[0]


def loss_and_grad(
    input: Tensor,
    target: Tensor,
    *,
    out: Tensor | None = None,
    accumulate: bool = False,
    grad_scale: float | Tensor = 1.0,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dim: int | None = None,
    num_classes: int | None = None,
    sample_weight: Tensor | None = None,
    normalizer: float | Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    from_logits: bool = True,
    loss_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Computes the loss of `cross_entropy` and its gradient in one pass, without autograd.

    Args:
        input: The logits, of shape (C,), (N, C) or (N, C, ...) for C classes.
        target: Class labels, or class probabilities in the shape of `input`.
        out: Receives the gradient. It has the shape and dtype of `input`, and may be `input` itself
            unless `accumulate` is set.
        accumulate: Adds the gradient to `out`.
        grad_scale: Multiplies the gradient before it is rounded, as a loss scaler would.

    The other arguments are those of `cross_entropy`.

    Returns:
        The loss, and the gradient of `input`. With `reduction="none"` that is the gradient of the
        sum of the rows' losses.

    Raises:
        RuntimeError: `out` has the wrong shape or dtype, or overlaps another argument.
        IndexError: A label is out of range. On a GPU the next call or `check_labels` raises it.
    """
    with torch.no_grad():
        logits = None
        if num_classes is not None:
            logits, dim = without_padding(input, dim, num_classes)
            num_classes = logits[0][dim]
            target, weight = unpadded_like(target, weight, input.shape, dim, num_classes)
        options, normalizer, sample_weight = check_arguments(
            input, target, weight, normalizer, sample_weight,
            ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing,
            dim=dim, logit_scale=logit_scale, softcap=softcap, z_loss=z_loss,
            loss_dtype=loss_dtype, from_logits=from_logits, logits=logits, num_classes=num_classes,
        )  # fmt: skip
        if input.dim() == 1:
            target = target_of_lone_row(target)
        if isinstance(grad_scale, Tensor):
            grad_scale = grad_scale.detach()
        scale = check_number("grad_scale", grad_scale, input)
        check_out(out, accumulate, input)
        tensors = input, target, weight, normalizer, sample_weight, scale, out
        loss, grad = loss_and_grad_op((accumulate, options), *tensors)
    return loss, grad


def check_labels() -> None:
    """Waits for the GPU, and raises `IndexError` if an earlier call had a label out of range.

    A call on a GPU does not wait for its kernel, so it cannot raise that error itself. Call this
    where you want it at once, such as in a test or before saving a checkpoint.
    """
    _C.raise_bad_label(True)
