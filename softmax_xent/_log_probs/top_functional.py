"""The public functions for the largest log-probabilities of each row."""

from typing import Any

from torch import Tensor, return_types

from softmax_xent._cross_entropy.checks import without_padding
from softmax_xent._linear import checks as linear_checks
from softmax_xent._log_probs.checks import check_top_arguments
from softmax_xent._log_probs.op import Settings
from softmax_xent._log_probs.top_op import linear_top_log_probs_op, top_log_probs_op
from softmax_xent._runtime.checks import metadata
from softmax_xent._runtime.padding import unpadded


def top_log_probs(
    input: Tensor,
    k: int,
    *,
    dim: int = -1,
    temperature: float | Tensor = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    num_classes: int | None = None,
    append_rest: bool = False,
) -> return_types.topk:
    """Computes `log_softmax(z / temperature).topk(k)`, for the scaled and capped logits z.

    The largest comes first, and among equal logits the lower id. The results have no gradient.

    Args:
        input: The logits, with the classes on the axis `dim`.
        k: How many classes to return for each row, from 1 to 1024.
        num_classes: Only this many of the first classes count. The others are not read.
        append_rest: Ends `values` with the log-probability of all the other classes.

    The other arguments are those of `log_probs`.

    Returns:
        The named pair `(values, indices)`, with k in the class axis's place. The values are
        float32, or float64 for float64 logits, and the indices int64.

    Raises:
        ValueError: `k` is above 1024 or above the number of classes.
    """
    logits = metadata("input", input)
    if num_classes is not None:
        logits = without_padding(input, dim, num_classes)[0]
    options, temperatures = check_top_arguments(
        input, logits, k, dim, temperature, logit_scale, softcap, append_rest
    )
    own = unpadded(input.detach(), options.dim, logits[0][options.dim])
    values, indices = top_log_probs_op(Settings(options), own, temperatures)
    return return_types.topk((values.movedim(-1, options.dim), indices.movedim(-1, options.dim)))


def linear_top_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    k: int,
    *,
    linear_bias: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    num_classes: int | None = None,
    append_rest: bool = False,
    memory_limit: int | None = None,
) -> return_types.topk:
    """Computes `top_log_probs` of a linear layer's output, holding one tile of logits at a time.

    It rounds no logit to 16 bits, so its classes are those of the exact products.

    Args:
        input: The hidden states, of shape (..., H).
        linear_weight: The layer's weight, of shape (C, H) for C classes.
        linear_bias: The layer's bias, of shape (C,).
        memory_limit: The most bytes of workspace, as in `linear_cross_entropy`.

    The other arguments are those of `top_log_probs`.

    Returns:
        The named pair `(values, indices)`, of shape (..., k).

    Raises:
        ValueError: `memory_limit` has no room for one row's logits, or as in `top_log_probs`.
    """
    logits = linear_checks.check_layer(input, linear_weight, linear_bias, num_classes)
    options, temperatures = check_top_arguments(
        input, logits, k, -1, temperature, logit_scale, softcap, append_rest
    )
    classes, given = logits[0][-1], (linear_weight, linear_bias)
    head: Any = [each if each is None else unpadded(each.detach(), 0, classes) for each in given]
    settings = linear_checks.check_settings(head[0], logits, options, memory_limit, False)
    values, indices = linear_top_log_probs_op(settings, input.detach(), *head, temperatures)
    return return_types.topk((values, indices))
