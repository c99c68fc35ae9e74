"""`log_probs` as an `Op`. Forward stores each row's record, so backward sums nothing."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._C import Pass
from softmax_xent._cross_entropy import in_place, kernels
from softmax_xent._cross_entropy import options as loss_options
from softmax_xent._cross_entropy.kernels import NO_EXTRAS, Extras
from softmax_xent._cross_entropy.labels import checked_labels
from softmax_xent._cross_entropy.options import Options
from softmax_xent._log_probs import reference
from softmax_xent._log_probs.ids import Ids, choose_labels
from softmax_xent._log_probs.temperature import LOGITS_AT_A_TIME, Results, check_values
from softmax_xent._runtime.op import Forward, Gradients, Op, Tensors
from softmax_xent._runtime.padding import unpadded
from softmax_xent._runtime.rows import NONE, row_shape
from softmax_xent._runtime.shard import Shard

SCHEMA = (
    "SymInt dim, SymInt ignore_index, ScalarType result_dtype, float logit_scale, float softcap, "
    "bool return_stats"
)
SUBSET_SCHEMA = "SymInt? targets, bool append_rest"

# The options that the schema leaves out, since they are constant for log-probabilities.
UNRECORDED = "smoothing", "reduction", "from_logits", "z_loss", *loss_options.UNRECORDED


def options_of_schema(
    dim: int,
    ignore_index: int,
    dtype: torch.dtype,
    scale: float,
    cap: float,
    stats: bool,
    num_classes: int | None = None,
    targets: int | None = None,
    append_rest: bool = False,
) -> Options:
    return Options(
        dim, ignore_index, 0.0, NONE, True, dtype, scale, cap, 0.0, stats, num_classes,
        gives_log_probs=True, targets=targets, append_rest=append_rest,
    )  # fmt: skip


def values_of_schema(options: Options) -> Sequence[object]:
    transform = options.logit_scale, options.softcap
    return options.dim, options.ignore_index, options.loss_dtype, *transform, options.return_stats


def empty_results(options: Options, logits: Tensor, target: Tensor) -> Sequence[Tensor]:
    rows = row_shape(logits.shape, options.dim)
    stats = NO_EXTRAS.with_results(logits, rows, False, options.return_stats).stats
    shape = tuple(target.shape)
    if options.has_subset():
        shape = *rows, shape[-1] + 1 if options.targets is None else options.targets
    return logits.new_empty(shape, dtype=options.loss_dtype), *stats


class Settings(NamedTuple):
    options: Options
    shard: Shard | None = None


class Saved(NamedTuple):
    """What forward saves. It holds no argument of the call, whose memory a compiler may reuse."""

    records: Tensor
    inplace: bool
    results: Results | None
    labels: Tensor | None = None  # these two are for several ids
    id_logits: Tensor | None = None


class LogProbs(Op[Settings]):
    """The target has the shape of the rows, or that and then an axis of ids. The results are the
    log-probabilities in that shape, and then any stats."""

    name = "log_probs"
    tensor_schema = "Tensor input, Tensor target, Tensor? temperature"
    options_schema = f"{SCHEMA}, {loss_options.NUM_CLASSES}"
    unrecorded_options = *UNRECORDED, "shard"
    takes_labels = True

    @staticmethod
    def make_options(*values: Any) -> Settings:
        return Settings(options_of_schema(*values))

    def forward(
        self, settings: Settings, tensors: Tensors, needs: Sequence[bool], may_keep: bool
    ) -> Forward:
        (options, shard), (padded, target, temperature) = settings, tensors
        input = unpadded(padded, options.dim, options.num_classes)
        rows, wide = row_shape(input.shape, options.dim), options.loss_dtype
        allocate = input.new_zeros if shard else input.new_empty
        records = allocate(*rows, _C.SLICE_RECORD_VALUES, dtype=wide)
        own_slice = slice_of(settings, input, records, temperature)
        labels, ids = target, None
        if target.dim() == input.dim():
            ids = Ids.of(target.long().contiguous(), wide, shard is not None)
            labels = choose_labels(ids.ids, own_slice.all_classes, options)
        check_values(temperature, labels, options.ignore_index)

        extras = own_slice.with_results(input, rows, False, options.return_stats)
        result, _ = kernels.forward(Pass.LOSS, input, labels, None, None, options, extras)
        if shard:
            # `join_slices` runs on an empty slice at class 0.
            whole = extras._replace(first_class=0)
            call = input.dtype, labels, None, None, options, whole
            result, _ = kernels.join_slices(records, shard, shard.all_classes, *call)
        if ids is not None:
            if shard:
                ids.gather(input, labels, options, own_slice)
                shard.all_reduce(ids.id_logits)
            result = ids.log_probs(input, labels, options, own_slice)

        results = result, *extras.stats
        if not any(needs):
            return results, None, None
        inplace = options.inplace_backward and may_keep
        inplace = inplace and in_place.may_overwrite(padded, target, temperature)
        saved = Saved(records, inplace, Results.of(results) if needs[2] else None)
        if ids is not None:
            saved = saved._replace(labels=labels, id_logits=ids.id_logits)
        return results, None, saved

    def backward(
        self,
        settings: Settings,
        tensors: Tensors,
        state: Any,
        saved: Any,
        needs: Sequence[bool],
        upstreams: Tensors,
    ) -> Gradients:
        (options, shard), (input, target, temperature) = settings, tensors
        saved = saved or self.forward(settings, tensors, needs, False)[2]
        extras = slice_of(settings, input, saved.records, temperature)
        extras = extras.with_upstreams(upstreams[1:])
        grad_temperature = None
        if needs[2]:  # first, since the logits may be overwritten next
            call = upstreams, options, slices_of(input, temperature, options), shard
            grad_temperature = saved.results.gradient(temperature, target, *call)
        if not needs[0]:
            return None, None, grad_temperature

        upstream, labels = upstreams[0], target
        if upstream is None:
            upstream = saved.records.new_zeros(()).expand(target.shape)
        if saved.id_logits is not None:
            ids, labels = Ids(target.long().contiguous(), saved.id_logits), saved.labels
            upstream, extras = ids.for_backward(upstream, labels, options, extras)
        no_state = input.new_empty(0, dtype=torch.float64)
        grad = in_place.output_for(input, saved.inplace, upstreams)
        kernels.backward(
            Pass.GRADIENT, input, labels, None, upstream, no_state, options, extras, grad
        )
        return grad, None, grad_temperature

    def fake(self, settings: Settings, tensors: Tensors) -> Sequence[Tensor]:
        return empty_results(settings.options, tensors[0], tensors[1])

    def reference(self, settings: Settings, tensors: Tensors) -> Sequence[Tensor]:
        return reference.log_probs(settings.options, *tensors)

    def flatten_options(self, settings: Settings) -> Sequence[object]:
        return *values_of_schema(settings.options), settings.options.num_classes

    def check_labels(self, settings: Settings, tensors: Tensors) -> Tensors:
        (input, target, temperature), options = tensors, settings.options
        target = checked_labels(target, options.classes_of(input), options.ignore_index)
        return input, target, temperature


def slice_of(
    settings: Settings, input: Tensor, records: Tensor | None, temperature: Tensor | None
) -> Extras:
    options, shard = settings
    return Extras(
        temperature=kernels.contiguous(temperature),
        slice_records=records,
        first_class=shard.first_class if shard else 0,
        all_classes=shard.all_classes if shard else options.classes_of(input),
    )


def slices_of(
    input: Tensor, temperature: Tensor, options: Options
) -> Callable[[], Sequence[Tensor]]:
    """Returns the `slices` argument of `temperature.gradient`, for logits that exist."""
    width = max(LOGITS_AT_A_TIME // max(temperature.numel(), 1), 1)
    logits = unpadded(input, options.dim, options.num_classes)
    return lambda: logits.movedim(options.dim, -1).split(width, -1)


log_probs_op = LogProbs()
