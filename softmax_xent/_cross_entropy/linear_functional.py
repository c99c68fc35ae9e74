"""The public function of the linear form of cross-entropy."""

from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor

from softmax_xent._cross_entropy.functional import SharedKeywords
from softmax_xent._cross_entropy.linear_checks import check_arguments
from softmax_xent._cross_entropy.linear_op import linear_op
from softmax_xent._linear.main_grad import call_eagerly
from softmax_xent._stats import RowStats, with_stats

if TYPE_CHECKING:
    from typing_extensions import Unpack


class LinearKeywords(SharedKeywords, total=False):
    """For type checkers: the keywords of `linear_cross_entropy` that its sharded form shares."""

    linear_bias: Tensor | None
    weight: Tensor | None
    reduction: str
    ignore_index: int | None
    label_smoothing: float
    options: object
    memory_limit: int | None
    skip_ignored: bool
    fp8_backward: bool
    accumulate_main_grad: bool


@overload
def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, num_classes: int | None = ...,
    return_stats: Literal[False] = ..., **keywords: "Unpack[LinearKeywords]",
) -> Tensor: ...  # fmt: skip
@overload
def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, num_classes: int | None = ...,
    return_stats: Literal[True], **keywords: "Unpack[LinearKeywords]",
) -> tuple[Tensor, RowStats]: ...  # fmt: skip
@overload
def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, num_classes: int | None = ...,
    return_stats: bool, **keywords: "Unpack[LinearKeywords]",
) -> Any: ...  # fmt: skip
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
    fp8_backward: bool = False,
    num_classes: int | None = None,
    accumulate_main_grad: bool = False,
) -> Any:
    """Computes the cross-entropy of a linear layer's output, without holding all its logits.

    The result is `cross_entropy(F.linear(input, linear_weight, linear_bias), target, dim=-1)`. The
    logits are made one tile at a time, so the workspace does not grow with the number of rows.

    Args:
        input: The hidden states, of shape (..., H).
        linear_weight: The layer's weight, of shape (C, H) for C classes.
        target: Class labels of shape (...), or class probabilities of shape (..., C).
        linear_bias: The layer's bias, of shape (C,).
        ignore_index: The label of rows that have no loss. None means −100.
        options: Accepted for compatibility with torch's function of this name, and not used.
        memory_limit: The most bytes of workspace, beyond the returned gradients and one float32
            copy of the input's. By default the tiles are chosen for speed.
        skip_ignored: Lets a large eager call wait for the GPU once, to leave ignored rows out of
            its GEMMs.
        fp8_backward: Multiplies the softmax's tail in FP8 for the gradients, on an H100 or H200.
            The loss is as exact as without it. A call that it cannot serve warns.
        num_classes: Only this many of the weight's first rows count. The others are padding: they
            are not read, and their gradient is 0.
        accumulate_main_grad: Backward adds the weight's gradient to `linear_weight.main_grad`, as
            Megatron's layers do. The call is then never compiled.

    The other arguments are those of `cross_entropy`.

    Returns:
        The loss: a scalar, or a tensor of shape (...) if `reduction` is "none". With
        `return_stats`, the pair of the loss and a `RowStats`.

    Raises:
        ValueError: `memory_limit` is too small for any tile. The message gives one that works.
        IndexError: A label is out of range. On a GPU the next call or `check_labels` raises it.
    """
    operands, settings = check_arguments(
        input, linear_weight, target, linear_bias, weight, reduction, ignore_index, label_smoothing,
        sample_weight, normalizer, logit_scale, softcap, z_loss, loss_dtype, return_stats,
        memory_limit, skip_ignored, fp8_backward, num_classes, accumulate_main_grad,
    )  # fmt: skip
    if settings.main_grad_of is not None:
        return with_stats(call_eagerly(linear_op, settings, *operands))
    return with_stats(linear_op(settings, *operands))
