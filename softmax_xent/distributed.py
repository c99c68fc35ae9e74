"""The losses for classes that are sharded over the ranks of a process group."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softmax_xent import _agreement, _checks, _routing, _shard, _sharded, _stats, _storage
from softmax_xent._linear import autograd as _autograd
from softmax_xent._linear import call as _call
from softmax_xent._linear import functional as _linear

__all__ = ["cross_entropy", "linear_cross_entropy"]

_LINEAR_SIGNATURE = inspect.signature(_linear.linear_cross_entropy)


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
    """`softmax_xent.cross_entropy` of logits of which each rank holds a slice of the classes.

    Labels and `weight` are whole on every rank, and probability targets are sliced like `input`.
    Every rank gets the whole loss, and the gradient of its slice.

    Args:
        num_classes: Over all ranks.
        class_offset: This rank's first class. By default where `torch.chunk` puts it.
        group: The ranks that share the classes. By default all.
    """

    def check() -> tuple[tuple[Any, ...], _agreement.Call]:
        _checks.check_tensor("input", input, input)
        axis = dim if dim is None else _checks.as_integer("dim", dim)
        axis = _checks.class_axis(axis, input.dim())
        shard = _shard.Shard.of(input.shape[axis], num_classes, class_offset, group)
        whole, whole_target = shard.stand_ins(input, target, axis)
        options = _checks.check_facts(*_checks.gather_facts(
            whole, whole_target, weight, normalizer,
            ignore_index, reduction, label_smoothing, axis, from_logits, loss_dtype,
            logit_scale, softcap, z_loss, return_stats,
        ))  # fmt: skip
        _storage.check(target=target, weight=weight)
        _checks.check_flags(inplace_backward=inplace_backward)
        divisor = weights = None
        if normalizer is not None:
            divisor = _checks.check_number("normalizer", normalizer, input)
        if sample_weight is not None:
            weights = _checks.check_sample_weight(sample_weight, input, axis)
        _check_plain(input, target, weight, divisor, weights)
        call = _agreement.Call(shard, input, target, weight, options)
        return (shard, whole, options, divisor, weights), call

    shard, whole, options, divisor, weights = _agreement.check_on_all_ranks(check, group, input)

    def run(target: Tensor) -> Sequence[Tensor]:
        tensors = input, target, weight, divisor, weights
        return _sharded.results(*tensors, options, inplace_backward, shard)

    own_target = _checks.target_of_lone_row(target) if input.dim() == 1 else target
    return _stats.present(_shard.warning_of_bad_labels(run, whole, own_target, options))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    num_classes: int,
    class_offset: int | None = None,
    group: Any = None,
    **options: Any,
) -> Any:
    """`softmax_xent.linear_cross_entropy`, with its `options`, where each rank holds a slice of the
    classes of `linear_weight` and `linear_bias`. See `cross_entropy` for the other arguments.

    `input` is whole on every rank, and so is its gradient.
    """

    def check() -> tuple[tuple[_call.Operands, _call.Settings], _agreement.Call]:
        call = _LINEAR_SIGNATURE.bind(input, linear_weight, target, **options)
        call.apply_defaults()
        del call.arguments["options"]
        operands, settings = _linear.check(
            **call.arguments,
            shard_of=lambda classes: _shard.Shard.of(classes, num_classes, class_offset, group),
        )
        _check_plain(*operands)
        return (operands, settings), _autograd.check_sharded(operands, settings)

    operands, settings = _agreement.check_on_all_ranks(check, group, input)

    def run(target: Tensor) -> Sequence[Tensor]:
        return _autograd.eager(operands._replace(target=target), settings)

    whole = _call.whole_logits_like(operands, settings)
    return _stats.present(
        _shard.warning_of_bad_labels(run, whole, operands.target, settings.options)
    )


def _check_plain(input: Tensor, *others: Tensor | None) -> None:
    if not _routing.suits_kernels(input, (input, *others), tracing=False):
        raise NotImplementedError(
            "input and the other tensors must be plain CPU or CUDA tensors, outside torch.func and "
            "forward mode. A DTensor goes to the functions of softmax_xent itself"
        )
