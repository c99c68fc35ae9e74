"""`linear_log_probs` over a support. It needs no GEMM: each id takes one row of the weight."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softmax_xent._cross_entropy import kernels
from softmax_xent._cross_entropy.kernels import Extras
from softmax_xent._linear import main_grad
from softmax_xent._linear.gemm_fp8 import warn_unserved
from softmax_xent._linear.layer import Layer, Settings
from softmax_xent._linear.plan import refuse_limit, with_allocator_rounding
from softmax_xent._linear.sparse import SparseRows
from softmax_xent._log_probs import sorted_ids
from softmax_xent._log_probs.linear_op import LinearSubsetLogProbs
from softmax_xent._log_probs.sorted_ids import SortedIds
from softmax_xent._runtime.op import Forward, Gradients, Tensors

# The peak workspace for each id and each token, in values of the results' dtype.
_VALUES_PER_ID, _VALUES_PER_TOKEN = 14, 16


class LinearSupportLogProbs(LinearSubsetLogProbs):
    name = "linear_support_log_probs"

    def forward(
        self, settings: Settings, tensors: Tensors, needs: Sequence[bool], may_keep: bool
    ) -> Forward:
        (target, temperature), options = tensors[3:], settings.options
        input, weight, bias = Layer(*tensors[:3]).without(settings.padding)
        self.check_limit(settings, tensors, needs)
        if settings.fp8_backward and any(needs[:3]):
            warn_unserved("a support takes no GEMM")
        extras = _extras_of(settings, tensors)
        labels = sorted_ids.checked_row_labels(target, temperature, extras.all_classes, options)
        ids = SortedIds.of(target, labels, extras.all_classes, options)
        own = SparseRows.within(extras.first_class, len(weight), ids.ids, ids.id_logits)
        own.take_logits(_as_matrix(input, settings.dtype), weight, bias)
        if settings.shard:
            settings.shard.all_reduce(ids.id_logits)
        extras = extras.with_results(ids.id_logits, labels.shape, False, options.return_stats)
        return (ids.log_probs(options, extras), *extras.stats), None, ids

    def backward(
        self,
        settings: Settings,
        tensors: Tensors,
        state: Any,
        saved: Any,
        needs: Sequence[bool],
        upstreams: Tensors,
    ) -> Gradients:
        (input, padded, bias, *_), dtype, main = tensors, settings.dtype, settings.main_grad_of
        weight = padded[: len(padded) - settings.padding]
        ids: SortedIds = saved or self.forward(settings, tensors, needs, False)[2]
        extras: Any = _extras_of(settings, tensors)
        _, extras, of_temperature = ids.gradient(upstreams, settings.options, extras, needs[4])
        entries = SparseRows.within(
            extras.first_class, len(weight), extras.entry_classes, extras.entry_values
        )
        grads: list[Any] = [None, None, None, None, of_temperature]
        tokens = len(entries.indices)
        if needs[0]:
            sums = entries.values.new_zeros(input.shape)
            entries.add_times_weight(sums.view(tokens, input.shape[-1]), weight, dtype)
            shard = settings.shard if settings.reduce_input_grad else None
            grads[0] = (shard.all_reduce(sums) if shard else sums).to(input.dtype)
        if needs[1]:
            if main is None:
                sums = padded.new_zeros(padded.shape, dtype=settings.grad_dtype)
            else:
                sums = main_grad.destination(main)
            entries.add_times_input(sums[: len(weight)], _as_matrix(input, dtype))
            grads[1] = sums if main is None else main_grad.gradient_for_autograd(main, sums)
        if needs[2]:
            grads[2] = bias.new_zeros(bias.shape, dtype=settings.grad_dtype)
            ones = input.new_ones(tokens, 1, dtype=dtype)
            entries.add_times_input(grads[2][: len(weight), None], ones)
        return grads

    def check_limit(
        self, settings: Settings, tensors: Tensors, needs: Sequence[bool] | None = None
    ) -> None:
        if settings.memory_limit is None:
            return
        (input, weight, _, target, _), wide = tensors, settings.options.loss_dtype.itemsize
        needs = needs or self.needs_of(tensors)
        values = target.numel() * _VALUES_PER_ID + input.shape[:-1].numel() * _VALUES_PER_TOKEN
        total = values * wide
        total += SparseRows.workspace(target.numel(), input.shape[-1], any(needs[1:3]), wide)
        if input.dtype != settings.dtype or not input.is_contiguous():
            total += input.numel() * (settings.dtype.itemsize + input.itemsize)
        total += input.numel() * (wide - 4) * needs[0]  # `memory_limit` exempts float32 sums
        if input.is_cuda:
            total = with_allocator_rounding(total, 2 * input.nbytes + weight.nbytes)
        if settings.memory_limit < total:
            refuse_limit(settings.memory_limit, total)


def _extras_of(settings: Settings, tensors: Tensors) -> Extras:
    classes = len(tensors[1]) - settings.padding
    first_class, all_classes = settings.shard[:2] if settings.shard else (0, classes)
    temperature = kernels.contiguous(tensors[4])
    return Extras(temperature=temperature, first_class=first_class, all_classes=all_classes)


def _as_matrix(input: Tensor, dtype: torch.dtype) -> Tensor:
    return input.reshape(input.shape[:-1].numel(), input.shape[-1]).to(dtype)


linear_support_op = LinearSupportLogProbs()
