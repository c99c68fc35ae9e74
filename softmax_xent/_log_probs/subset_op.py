"""`log_probs` with a support or with the rest, as an `Op`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._C import Pass
from softmax_xent._cross_entropy import in_place, kernels
from softmax_xent._log_probs import op, sorted_ids
from softmax_xent._log_probs.op import Settings, slice_of, slices_of
from softmax_xent._log_probs.sorted_ids import SortedIds
from softmax_xent._log_probs.temperature import Results
from softmax_xent._runtime.op import Forward, Gradients, Tensors
from softmax_xent._runtime.padding import unpadded


class Saved(NamedTuple):
    ids: SortedIds
    records: Tensor | None  # the rest's
    inplace: bool
    results: Results | None


class SubsetLogProbs(op.LogProbs):
    """Its target always ends in an axis of ids. A support's follow the targets there."""

    name = "subset_log_probs"
    options_schema = f"{op.SCHEMA}, SymInt? num_classes, {op.SUBSET_SCHEMA}"

    def flatten_options(self, settings: Settings) -> Sequence[object]:
        options = settings.options
        return *super().flatten_options(settings), options.targets, options.append_rest

    def forward(
        self, settings: Settings, tensors: Tensors, needs: Sequence[bool], may_keep: bool
    ) -> Forward:
        (options, shard), (padded, target, temperature) = settings, tensors
        input = unpadded(padded, options.dim, options.num_classes)
        extras = slice_of(settings, input, None, temperature)
        labels = sorted_ids.checked_row_labels(target, temperature, extras.all_classes, options)
        ids = SortedIds.of(target, labels, extras.all_classes, options)
        ids.as_ids.gather(input, labels, options, extras)
        if shard:
            shard.all_reduce(ids.id_logits)
        if options.append_rest:
            records = ids.id_logits.new_empty(*labels.shape, _C.SLICE_RECORD_VALUES)
            extras = extras._replace(slice_records=records)
            sorted_ids.sum_rest(input, labels, options, extras, left_out=ids.ids)
            if shard:
                call = input.dtype, labels, None, None, options, extras._replace(first_class=0)
                kernels.join_slices(records, shard, shard.all_classes, *call)

        extras = extras.with_results(input, labels.shape, False, options.return_stats)
        results = ids.log_probs(options, extras), *extras.stats
        if not any(needs):
            return results, None, None
        inplace = options.inplace_backward and may_keep
        inplace = inplace and in_place.may_overwrite(padded, target, temperature)
        copies = Results.of(results) if needs[2] and options.append_rest else None
        return results, None, Saved(ids, extras.slice_records, inplace, copies)

    def backward(
        self,
        settings: Settings,
        tensors: Tensors,
        state: Any,
        saved: Any,
        needs: Sequence[bool],
        upstreams: Tensors,
    ) -> Gradients:
        (options, shard), (input, _, temperature) = settings, tensors
        ids, records, inplace, results = saved or self.forward(settings, tensors, needs, False)[2]
        extras = slice_of(settings, input, records, temperature)
        grad = in_place.output_for(input, inplace, upstreams) if needs[0] else None
        if records is None:
            output = None
            if grad is not None:
                output = unpadded(grad.zero_(), options.dim, options.num_classes)
            return grad, None, ids.gradient(upstreams, options, extras, needs[2], output)[2]

        upstream, extras, of_temperature = ids.gradient(upstreams, options, extras, needs[2])
        if needs[2]:  # first, since the logits may be overwritten next
            slices = slices_of(input, temperature, options)
            of_temperature += results.through_entropy(
                temperature, upstreams, options, slices, shard
            )
        if grad is not None:
            extras = sorted_ids.with_records_for_gradient(ids.labels, options, extras)
            call = input, ids.labels, None, upstream, input.new_empty(0, dtype=torch.float64)
            kernels.backward(Pass.GRADIENT, *call, options, extras, grad)
        return grad, None, of_temperature


subset_log_probs_op = SubsetLogProbs()
