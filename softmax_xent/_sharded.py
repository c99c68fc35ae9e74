"""The autograd.Function of logits whose classes are sharded."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softmax_xent import _C, _eager, _kernels
from softmax_xent._kernels import Extras, Part, Recipe
from softmax_xent._operation import needs_reference
from softmax_xent._options import Options, accumulator, row_shape
from softmax_xent._shard import Shard, refuse_second_derivatives


class _ShardedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        input, target, weight, normalizer, sample_weight, (options, inplace, shard) = arguments
        recipe, rows = Recipe.of(input.shape, options), row_shape(input.shape, options.dim)
        carries = input.new_zeros(*rows, _C.CARRY_VALUES, dtype=accumulator(input.dtype))
        part = Part(carries, None, shard.first_class, shard.all_classes)
        _kernels.forward(_kernels.LOSS, input, target, weight, None, recipe, Extras(part=part))
        extras = Extras.of_forward(input, sample_weight, options, ctx.needs_input_grad[4])
        labels = None if target.is_floating_point() else target
        loss, state = shard.join(carries, input.dtype, labels, weight, normalizer, options, extras)

        ctx.save_for_backward(*arguments[:5])
        ctx.set_materialize_grads(False)
        inplace = inplace and _eager.may_overwrite(input, target, weight, sample_weight)
        ctx.call = recipe, state, inplace, extras.results.bare_loss, part
        ctx.guess, ctx.shard = None, shard
        return loss, *extras.results.stats

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        if needs_reference(upstreams):
            refuse_second_derivatives()
        grad, grad_target, grad_weight, *others = _eager.CrossEntropy.backward(ctx, *upstreams)
        if grad_weight is not None:
            grad_weight = ctx.shard.whole_of(grad_weight)
        return grad, grad_target, grad_weight, *others


def results(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    normalizer: Tensor | None,
    sample_weight: Tensor | None,
    options: Options,
    inplace_backward: bool,
    shard: Shard | None,
) -> Sequence[Tensor]:
    """The loss and any stats. Without a `shard`, this rank has all the classes."""
    if input.dim() > _C.MAX_STRIDED_RANK:
        input, target = input.contiguous(), target.contiguous()
    if not torch.is_grad_enabled():  # or forward would prepare for a backward pass
        input = input.detach()
    tensors = input, target, weight, normalizer, sample_weight
    if shard is None:
        outputs = _eager.apply(*tensors, (Recipe.of(input.shape, options), inplace_backward))
        return outputs if options.return_stats else [outputs]
    return tuple(_ShardedCrossEntropy.apply(*tensors, (options, inplace_backward, shard)))
