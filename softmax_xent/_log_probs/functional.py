"""The public functions for log-probabilities."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import torch
from torch import Tensor

from softmax_xent._cross_entropy.options import Options
from softmax_xent._linear import checks as linear_checks
from softmax_xent._linear.main_grad import call_eagerly
from softmax_xent._log_probs.checks import check_arguments
from softmax_xent._log_probs.linear_op import LinearLogProbs, linear_log_probs_op
from softmax_xent._log_probs.linear_rest import linear_rest_op
from softmax_xent._log_probs.linear_support import linear_support_op
from softmax_xent._log_probs.op import LogProbs, Settings, log_probs_op
from softmax_xent._log_probs.subset_op import subset_log_probs_op
from softmax_xent._runtime.checks import metadata
from softmax_xent._runtime.paths import DeferredLogits, pass_to_deferred
from softmax_xent._runtime.symbolic import is_known
from softmax_xent._stats import RowStats, with_stats

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _SharedKeywords(TypedDict, total=False):
    temperature: float | Tensor
    ignore_index: int
    logit_scale: float
    softcap: float | None
    append_rest: bool
    support: Tensor | None


class Keywords(_SharedKeywords, total=False):
    """For type checkers: the keywords of `log_probs` that its sharded form shares."""

    dim: int
    inplace_backward: bool


class LinearKeywords(_SharedKeywords, total=False):
    """The same for `linear_log_probs`."""

    linear_bias: Tensor | None
    memory_limit: int | None
    skip_ignored: bool
    fp8_backward: bool
    accumulate_main_grad: bool


@overload
def log_probs(
    input: Tensor, target: Tensor, *, num_classes: int | None = ...,
    return_stats: Literal[False] = ..., **keywords: "Unpack[Keywords]",
) -> Tensor: ...  # fmt: skip
@overload
def log_probs(
    input: Tensor, target: Tensor, *, num_classes: int | None = ...,
    return_stats: Literal[True], **keywords: "Unpack[Keywords]",
) -> tuple[Tensor, RowStats]: ...  # fmt: skip
@overload
def log_probs(
    input: Tensor, target: Tensor, *, num_classes: int | None = ...,
    return_stats: bool, **keywords: "Unpack[Keywords]",
) -> Any: ...  # fmt: skip
def log_probs(
    input: Tensor,
    target: Tensor,
    *,
    dim: int = -1,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    inplace_backward: bool = False,
    return_stats: bool = False,
    append_rest: bool = False,
    support: Tensor | None = None,
    num_classes: int | None = None,
) -> Any:
    """Computes log softmax(z / temperature) at `target`, for the scaled and capped logits z.

    With the classes on the last axis, a row's bits depend on that row alone: not on the batch, nor
    on whether a gradient or the stats are wanted.

    Args:
        input: The logits, with the classes on the axis `dim`.
        target: One class id for each row, in the shape of `input` without its class axis. Or K ids
            for each row, in the class axis's place, as in `torch.gather`. Ids may repeat.
        dim: The class axis.
        temperature: A positive number, or a tensor that broadcasts to the rows. A tensor may
            require a gradient.
        ignore_index: This id gives 0. A row with no other id is not read, and gets no gradient.
        logit_scale: Multiplies the logits.
        softcap: After the scale, replaces each logit z by softcap·tanh(z / softcap).
        inplace_backward: Lets backward overwrite `input` with its gradient, where that is safe.
        return_stats: Also returns the tempered softmax's logsumexp, entropy and argmax.
        append_rest: Adds one more result after a row's K: the log-probability of all the classes
            that its ids do not name. A lone id counts as K = 1.
        support: K ids for each row, in the class axis's place, padded with `ignore_index`. The
            softmax and the stats are then over those classes and the target's alone.
        num_classes: Only this many of the first classes count. The others are padding: they are
            not read, and their gradient is 0.

    Returns:
        The log-probabilities in the shape of `target`, as float32, or float64 for float64 logits.
        With `return_stats`, the pair of them and a `RowStats`.

    Raises:
        IndexError: An id is out of range. On a GPU its row's results are NaN instead, and the next
            call or `check_labels` raises.
        ValueError: `target` has another shape, or a temperature is not positive and finite. In a
            tensor on a GPU, such a temperature gives NaN instead.
    """
    if isinstance(input, DeferredLogits):
        return pass_to_deferred(
            input, log_probs, input, target, dim=dim, temperature=temperature,
            ignore_index=ignore_index, logit_scale=logit_scale, softcap=softcap,
            inplace_backward=inplace_backward, return_stats=return_stats, append_rest=append_rest,
            support=support, num_classes=num_classes,
        )  # fmt: skip
    options, temperatures = check_arguments(
        input, metadata("input", input), target, dim, temperature, ignore_index, logit_scale,
        softcap, return_stats, inplace_backward, append_rest, support, num_classes,
    )  # fmt: skip
    input = input if support is not None else with_adjacent_classes(input, options.dim)
    results = with_ids_last(
        lambda ids: op_for(options)(Settings(options), input, ids, temperatures),
        target, support, input.dim(), options,
    )  # fmt: skip
    return with_stats(results) if return_stats else results[0]


@overload
def linear_log_probs(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, num_classes: int | None = ...,
    return_stats: Literal[False] = ..., **keywords: "Unpack[LinearKeywords]",
) -> Tensor: ...  # fmt: skip
@overload
def linear_log_probs(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, num_classes: int | None = ...,
    return_stats: Literal[True], **keywords: "Unpack[LinearKeywords]",
) -> tuple[Tensor, RowStats]: ...  # fmt: skip
@overload
def linear_log_probs(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, num_classes: int | None = ...,
    return_stats: bool, **keywords: "Unpack[LinearKeywords]",
) -> Any: ...  # fmt: skip
def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    return_stats: bool = False,
    memory_limit: int | None = None,
    skip_ignored: bool = True,
    fp8_backward: bool = False,
    append_rest: bool = False,
    support: Tensor | None = None,
    num_classes: int | None = None,
    accumulate_main_grad: bool = False,
) -> Any:
    """Computes `log_probs` of a linear layer's output, without holding all its logits.

    On our own GEMM, a row's bits depend on that row alone: not on the batch or `memory_limit`, nor
    on whether a gradient or the stats are wanted.

    Args:
        input: The hidden states, of shape (..., H).
        linear_weight: The layer's weight, of shape (C, H) for C classes.
        target: Class ids, of shape (...) or (..., K).
        linear_bias: The layer's bias, of shape (C,).
        memory_limit: The most bytes of workspace, as in `linear_cross_entropy`.
        skip_ignored: Lets a large eager call wait for the GPU once, to leave ignored rows out of
            its GEMMs.
        fp8_backward: Multiplies the softmax's tail in FP8 for the gradients, on an H100 or H200.
            The results are as exact as without it. A call that it cannot serve warns.
        accumulate_main_grad: As in `linear_cross_entropy`.

    The other arguments are those of `log_probs`. With a `support` it takes no GEMM, and reads only
    those rows of the weight.

    Returns:
        The log-probabilities in the shape of `target`, as float32, or float64 for float64 operands.
        With `return_stats`, the pair of them and a `RowStats`.

    Raises:
        IndexError: An id is out of range. On a GPU the next call or `check_labels` raises it.
        ValueError: `memory_limit` is too small for any tile, or as in `log_probs`.
    """
    logits = linear_checks.check_layer(input, linear_weight, linear_bias, num_classes)
    options, temperatures = check_arguments(
        input, logits, target, -1, temperature, ignore_index, logit_scale, softcap, return_stats,
        False, append_rest, support,
    )  # fmt: skip
    settings = linear_checks.check_settings(
        linear_weight, logits, options, memory_limit, skip_ignored, fp8_backward,
        accumulate_main_grad,
    )  # fmt: skip
    layer, has_subset = (input, linear_weight, linear_bias), append_rest or support is not None
    op: Any = linear_op_for(options) if has_subset else linear_log_probs_op
    if settings.main_grad_of is not None:
        op = functools.partial(call_eagerly, op)
    if target.dim() < input.dim() and not has_subset:
        results = op(settings, *layer, target, temperatures)
    else:
        results = with_ids_last(
            lambda ids: op(settings, *layer, ids, temperatures),
            target, support, input.dim(), options,
        )  # fmt: skip
    return with_stats(results) if return_stats else results[0]


def op_for(options: Options) -> LogProbs:
    return subset_log_probs_op if options.has_subset() else log_probs_op


def linear_op_for(options: Options) -> LinearLogProbs:
    if options.targets is not None:
        return linear_support_op
    return linear_rest_op if options.append_rest else linear_log_probs_op


def with_adjacent_classes(input: Tensor, dim: int) -> Tensor:
    """Copies logits whose last axis is strided. Another kernel would take those, and its order of
    summing would give other bits."""
    if dim < input.dim() - 1 or input.stride(dim) == 1:
        return input
    return input.contiguous()


def all_ids(target: Tensor, support: Tensor | None, rank: int, options: Options) -> Tensor:
    """Returns the target ids followed by the support's, on the last axis, for a subset's Op."""
    if not options.has_subset():
        return target
    ids = target.movedim(options.dim, -1) if target.dim() == rank else target.unsqueeze(-1)
    if support is None:
        return ids
    # A row without a target is not read, whatever its support.
    counts = (ids.long() != options.ignore_index).any(-1, keepdim=True)
    support = support.movedim(options.dim, -1).long().where(counts, options.ignore_index)
    return torch.cat([ids.long(), support], -1)


def with_ids_last(
    run: Callable[[Tensor], Sequence[Tensor]],
    target: Tensor,
    support: Tensor | None,
    rank: int,
    options: Options,
) -> Sequence[Tensor]:
    """Runs an Op with the target as it expects it: K ids on the last axis, or one id with no
    axis."""
    dim = options.dim
    if options.has_subset():
        result, *stats = run(all_ids(target, support, rank, options))
        has_axis = target.dim() == rank or options.append_rest
        return result.movedim(-1, dim) if has_axis else result.squeeze(-1), *stats
    if target.dim() < rank:
        return run(target)
    if is_known(target.shape[dim] == 1):
        result, *stats = run(target.squeeze(dim))
        return result.unsqueeze(dim), *stats
    if dim == rank - 1:
        return run(target)
    result, *stats = run(target.movedim(dim, -1))
    return result.movedim(-1, dim), *stats
