"""Losses whose classes are sharded over the ranks of a process group (vocabulary parallelism)."""

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor

from softmax_xent import _stats
from softmax_xent._cross_entropy import checks as _loss_checks
from softmax_xent._cross_entropy import linear_checks as _linear_checks
from softmax_xent._cross_entropy import linear_functional as _linear
from softmax_xent._cross_entropy.functional import SharedKeywords as _SharedKeywords
from softmax_xent._linear import layer as _layer
from softmax_xent._log_probs import functional as _unsharded
from softmax_xent._parallel import agreement as _agreement
from softmax_xent._parallel import bad_labels as _bad_labels
from softmax_xent._parallel import log_probs as _log_probs
from softmax_xent._parallel import op as _op
from softmax_xent._runtime import checks as _checks
from softmax_xent._runtime import shard as _shard

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["cross_entropy", "linear_cross_entropy", "linear_log_probs", "log_probs"]

_LINEAR_SIGNATURE = inspect.signature(_linear.linear_cross_entropy)


class _Keywords(_SharedKeywords, total=False):
    dim: int
    weight: Tensor | None
    ignore_index: int
    reduction: str
    label_smoothing: float
    from_logits: bool
    inplace_backward: bool


@overload
def cross_entropy(
    input: Tensor, target: Tensor, *, num_classes: int, class_offset: int | None = ...,
    group: Any = ..., return_stats: Literal[False] = ..., **keywords: "Unpack[_Keywords]",
) -> Tensor: ...  # fmt: skip
@overload
def cross_entropy(
    input: Tensor, target: Tensor, *, num_classes: int, class_offset: int | None = ...,
    group: Any = ..., return_stats: Literal[True], **keywords: "Unpack[_Keywords]",
) -> tuple[Tensor, _stats.RowStats]: ...  # fmt: skip
@overload
def cross_entropy(
    input: Tensor, target: Tensor, *, num_classes: int, class_offset: int | None = ...,
    group: Any = ..., return_stats: bool, **keywords: "Unpack[_Keywords]",
) -> Any: ...  # fmt: skip
@torch.compiler.disable  # type: ignore[untyped-decorator]
def cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    num_classes: int,
    class_offset: int | None = None,
    group: Any = None,
    dim: int = -1,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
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
    """Computes the cross-entropy of logits of which each rank holds a slice of the classes.

    Every rank of `group` must make the same call. The ranks exchange a few numbers for each row,
    and never the logits.

    Args:
        input: This rank's logits, with its slice of the classes on the axis `dim`.
        target: Labels in [0, num_classes), the same on every rank. Or probabilities, sliced like
            `input`.
        num_classes: The number of classes over all ranks. Any that a rank holds beyond are padding.
        class_offset: This rank's first class. The default is where `torch.chunk` puts it.
        group: The process group that shares the classes. The default is all ranks.
        dim: The class axis. Unlike in `softmax_xent.cross_entropy`, the default is the last.
        weight: A weight for each of the `num_classes` classes, the same on every rank.

    The other arguments are those of `softmax_xent.cross_entropy`.

    Returns:
        The whole loss on every rank, or with `return_stats` the pair of it and a `RowStats`.
        Backward gives each rank the gradient of its own slice.

    Raises:
        ValueError: The ranks disagree on the call, or another rank has refused its arguments. A
            label out of range gives a warning and a NaN loss instead of an error.
    """

    def check() -> tuple[tuple[Any, ...], _agreement.Call]:
        _checks.check_tensor("input", input, input)
        axis = dim if dim is None else _checks.as_integer("dim", dim)
        axis = _checks.class_axis(axis, input.dim())
        shard = _shard.Shard.of(input.shape[axis], num_classes, class_offset, group)
        own_target = shard.unpadded_target(input, target, axis)
        whole, whole_target = shard.stand_ins(input, own_target, axis)
        options, divisor, weights = _loss_checks.check_arguments(
            whole, whole_target, weight, normalizer, sample_weight,
            ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing,
            dim=axis, logit_scale=logit_scale, softcap=softcap, z_loss=z_loss,
            loss_dtype=loss_dtype, from_logits=from_logits, return_stats=return_stats,
            inplace_backward=inplace_backward,
        )  # fmt: skip
        _op.check_plain(input, target, weight, divisor, weights)
        call = _agreement.Call(
            shard, input, target, weight, options, sample_weight=weights, normalizer=divisor
        )
        options = _op.for_shard(options, input, shard)
        return (shard, whole, own_target, options, divisor, weights), call

    checked = _agreement.check_on_all_ranks(check, group, input)
    shard, whole, own_target, options, divisor, weights = checked

    def run(target: Tensor) -> Sequence[Tensor]:
        tensors = input, target, weight, divisor, weights
        return _op.sharded_cross_entropy_op.run_eager((options, shard), tensors)

    if input.dim() == 1:
        own_target = _loss_checks.target_of_lone_row(own_target)
    return _stats.with_stats(_bad_labels.warning_of_bad_labels(run, whole, own_target, options))


@overload
def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, num_classes: int,
    class_offset: int | None = ..., group: Any = ..., reduce_input_grad: bool = ...,
    return_stats: Literal[False] = ..., **keywords: "Unpack[_linear.LinearKeywords]",
) -> Tensor: ...  # fmt: skip
@overload
def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, num_classes: int,
    class_offset: int | None = ..., group: Any = ..., reduce_input_grad: bool = ...,
    return_stats: Literal[True], **keywords: "Unpack[_linear.LinearKeywords]",
) -> tuple[Tensor, _stats.RowStats]: ...  # fmt: skip
@overload
def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, num_classes: int,
    class_offset: int | None = ..., group: Any = ..., reduce_input_grad: bool = ...,
    return_stats: bool, **keywords: "Unpack[_linear.LinearKeywords]",
) -> Any: ...  # fmt: skip
@torch.compiler.disable  # type: ignore[untyped-decorator]
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    num_classes: int,
    class_offset: int | None = None,
    group: Any = None,
    reduce_input_grad: bool = True,
    **options: Any,
) -> Any:
    """Computes the loss of a linear layer of which each rank holds a slice of the classes.

    Every rank of `group` must make the same call. No rank ever holds all of its own logits.

    Args:
        input: The hidden states, of shape (..., H), the same on every rank.
        linear_weight: This rank's rows of the weight. A `linear_bias` is sliced in the same way.
        target: Labels in [0, num_classes), the same on every rank. Or this rank's slice of the
            probabilities.
        num_classes: The number of classes over all ranks. Any that a rank holds beyond are padding.
        class_offset: This rank's first class. The default is where `torch.chunk` puts it.
        group: The process group that shares the classes. The default is all ranks.
        reduce_input_grad: False leaves each rank its own classes' part of the gradient of `input`,
            for a caller that sums the parts, as sequence parallelism does.
        **options: The keywords of `softmax_xent.linear_cross_entropy`.

    Returns:
        The whole loss on every rank, or with `return_stats` the pair of it and a `RowStats`.
        Backward gives each rank the whole gradient of `input`, and that of its own weights.

    Raises:
        ValueError: The ranks disagree on the call, or another rank has refused its arguments. A
            label out of range gives a warning and a NaN loss instead of an error.
    """

    def check() -> tuple[tuple[_linear_checks.Operands, _layer.Settings], _agreement.Call]:
        call = _LINEAR_SIGNATURE.bind(input, linear_weight, target, **options)
        call.apply_defaults()
        del call.arguments["options"]
        operands, settings = _linear_checks.check_arguments(
            **call.arguments,
            shard_of=lambda classes: _shard.Shard.of(classes, num_classes, class_offset, group),
            reduce_input_grad=reduce_input_grad,
        )
        _op.check_plain(*operands)
        return (operands, settings), _op.describe_linear_call(operands, settings)

    operands, settings = _agreement.check_on_all_ranks(check, group, input)

    def run(target: Tensor) -> Sequence[Tensor]:
        return _op.sharded_linear_op.run_eager(settings, operands._replace(target=target))

    own = _layer.logits_like(operands.input, operands.linear_weight, settings.dtype)
    assert settings.shard is not None
    whole, _ = settings.shard.stand_ins(own, operands.target, settings.options.dim)
    return _stats.with_stats(
        _bad_labels.warning_of_bad_labels(run, whole, operands.target, settings.options)
    )


@overload
def log_probs(
    input: Tensor, target: Tensor, *, num_classes: int,
    class_offset: int | None = ..., group: Any = ...,
    return_stats: Literal[False] = ..., **keywords: "Unpack[_unsharded.Keywords]",
) -> Tensor: ...  # fmt: skip
@overload
def log_probs(
    input: Tensor, target: Tensor, *, num_classes: int,
    class_offset: int | None = ..., group: Any = ...,
    return_stats: Literal[True], **keywords: "Unpack[_unsharded.Keywords]",
) -> tuple[Tensor, _stats.RowStats]: ...  # fmt: skip
@overload
def log_probs(
    input: Tensor, target: Tensor, *, num_classes: int,
    class_offset: int | None = ..., group: Any = ...,
    return_stats: bool, **keywords: "Unpack[_unsharded.Keywords]",
) -> Any: ...  # fmt: skip
@torch.compiler.disable  # type: ignore[untyped-decorator]
def log_probs(
    input: Tensor,
    target: Tensor,
    *,
    num_classes: int,
    class_offset: int | None = None,
    group: Any = None,
    **options: Any,
) -> Any:
    """Computes log-probabilities from logits of which each rank holds a slice of the classes.

    Every rank of `group` must make the same call.

    Args:
        input: This rank's logits, with its slice of the classes on the axis `dim`.
        target: Ids in [0, num_classes), the same on every rank.
        num_classes: The number of classes over all ranks. Any that a rank holds beyond are padding.
        class_offset: This rank's first class. The default is where `torch.chunk` puts it.
        group: The process group that shares the classes. The default is all ranks.
        **options: The keywords of `softmax_xent.log_probs`. A temperature must be the same on
            every rank, and each rank gets its whole gradient.

    Returns:
        The log-probabilities on every rank, or with `return_stats` the pair of them and a
        `RowStats`. Backward gives each rank the gradient of its own slice.

    Raises:
        ValueError: The ranks disagree on the call, or another rank has refused its arguments. An
            id out of range gives a warning and NaN instead of an error.
    """
    return _log_probs.of_logits(input, target, num_classes, class_offset, group, options)


@overload
def linear_log_probs(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, num_classes: int,
    class_offset: int | None = ..., group: Any = ..., reduce_input_grad: bool = ...,
    return_stats: Literal[False] = ..., **keywords: "Unpack[_unsharded.LinearKeywords]",
) -> Tensor: ...  # fmt: skip
@overload
def linear_log_probs(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, num_classes: int,
    class_offset: int | None = ..., group: Any = ..., reduce_input_grad: bool = ...,
    return_stats: Literal[True], **keywords: "Unpack[_unsharded.LinearKeywords]",
) -> tuple[Tensor, _stats.RowStats]: ...  # fmt: skip
@overload
def linear_log_probs(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, num_classes: int,
    class_offset: int | None = ..., group: Any = ..., reduce_input_grad: bool = ...,
    return_stats: bool, **keywords: "Unpack[_unsharded.LinearKeywords]",
) -> Any: ...  # fmt: skip
@torch.compiler.disable  # type: ignore[untyped-decorator]
def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    num_classes: int,
    class_offset: int | None = None,
    group: Any = None,
    reduce_input_grad: bool = True,
    **options: Any,
) -> Any:
    """Computes log-probabilities from a linear layer of which each rank holds some classes.

    Every rank of `group` must make the same call. No rank ever holds all of its own logits.

    Args:
        input: The hidden states, of shape (..., H), the same on every rank.
        linear_weight: This rank's rows of the weight. A `linear_bias` is sliced in the same way.
        target: Ids in [0, num_classes), the same on every rank.
        num_classes: The number of classes over all ranks. Any that a rank holds beyond are padding.
        class_offset: This rank's first class. The default is where `torch.chunk` puts it.
        group: The process group that shares the classes. The default is all ranks.
        reduce_input_grad: False leaves each rank its own classes' part of the gradient of `input`,
            for a caller that sums the parts, as sequence parallelism does.
        **options: The keywords of `softmax_xent.linear_log_probs`. A temperature must be the same
            on every rank, and each rank gets its whole gradient.

    Returns:
        The log-probabilities on every rank, or with `return_stats` the pair of them and a
        `RowStats`. Backward gives each rank the whole gradient of `input`, and
        of its own weights.

    Raises:
        ValueError: The ranks disagree on the call, or another rank has refused its arguments. An
            id out of range gives a warning and NaN instead of an error.
    """
    call = input, linear_weight, target, num_classes, class_offset, group
    return _log_probs.of_layer(*call, reduce_input_grad, options)
