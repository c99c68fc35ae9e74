"""`linear_log_probs` as an `Op`."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softmax_xent._cross_entropy.labels import checked_labels
from softmax_xent._linear import reference as linear_reference
from softmax_xent._linear.op import forward_in_tiles
from softmax_xent._linear.options import Needs, Operands, Settings, logits_like
from softmax_xent._linear.saved import Saved
from softmax_xent._linear.sizes import Sizes
from softmax_xent._linear.torch_gemm import multiply
from softmax_xent._log_probs import op, reference
from softmax_xent._log_probs.ids import as_ids, choose_labels
from softmax_xent._log_probs.passes import passes_of
from softmax_xent._log_probs.temperature import LOGITS_AT_A_TIME, Results, check_values
from softmax_xent._runtime import storage
from softmax_xent._runtime.op import Forward, Gradients, Op, Tensors

# What the variance holds for each logit of a slice, and for each element of that slice's weight.
_BYTES_PER_VARIANCE_LOGIT = 48


class _Saved(NamedTuple):
    tiles: Saved
    labels: Tensor | None  # if there are several ids
    results: Results | None


def _sizes_of(settings: Settings, tensors: Tensors, needs: Sequence[bool]) -> Sizes:
    input, linear_weight, linear_bias, target, _ = tensors
    operands = Operands(input, linear_weight, linear_bias, target, None, None, None)
    ids = target.shape[-1] if target.dim() == input.dim() else None
    return Sizes.of(operands, settings, Needs(*needs[:3]))._replace(ids=ids)


class LinearLogProbs(Op[Settings]):
    """Its target and its results are those of `LogProbs`. Even a small call takes the tiles, since
    `F.linear` would give a row other bits."""

    name = "linear_log_probs"
    tensor_schema = (
        "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor target, "
        "Tensor? temperature"
    )
    options_schema = f"ScalarType dtype, SymInt? memory_limit, {op.SCHEMA}"
    takes_labels = True
    gradient_format = torch.contiguous_format

    @staticmethod
    def make_options(dtype: torch.dtype, memory_limit: int | None, *values: Any) -> Settings:
        return Settings(dtype, memory_limit, False, op.options_of_schema(*values))

    def forward(
        self, settings: Settings, tensors: Tensors, needs: Sequence[bool], may_keep: bool
    ) -> Forward:
        *layer, labels, temperature = tensors
        sizes, ids = _sizes_of(settings, tensors, needs), None
        if sizes.ids is not None:
            ids = as_ids(labels)
            labels = choose_labels(ids, sizes.all_classes, settings.options)
        storage.check(target=labels, temperature=temperature)
        check_values(temperature, labels, settings.options.ignore_index)
        operands = _operands(layer, labels)
        passes = functools.partial(passes_of, temperature=temperature, ids=ids)
        results, _, saved = forward_in_tiles(operands, settings, sizes, passes, may_keep)
        copies = Results.of(results) if needs[4] else None
        return results, None, _Saved(saved, None if ids is None else labels, copies)

    def backward(
        self,
        settings: Settings,
        tensors: Tensors,
        state: Any,
        saved: Any,
        needs: Sequence[bool],
        upstreams: Tensors,
    ) -> Gradients:
        *layer, target, temperature = tensors
        saved = saved or self.forward(settings, tensors, needs, True)[2]
        operands = _operands(layer, target if saved.labels is None else saved.labels)
        storage.check(**operands._asdict(), temperature=temperature)
        grads: Gradients = [None] * 3
        if any(needs[:3]):
            ids = None if saved.labels is None else as_ids(target)
            passes = passes_of(operands, settings, saved.tiles, temperature, ids)
            grads = passes.backward(*upstreams[:3])[:3]
        grad_temperature = None
        if needs[4]:
            slices = functools.partial(_slices, operands, settings, saved.tiles.tiling.sizes)
            call = temperature, target, upstreams, settings.options, slices, settings.shard
            grad_temperature = saved.results.gradient(*call).contiguous()
        return *grads, None, grad_temperature

    def fake(self, settings: Settings, tensors: Tensors) -> Sequence[Tensor]:
        logits = logits_like(tensors[0], tensors[1], settings.dtype)
        return op.empty_results(settings.options, logits, tensors[3])

    def reference(self, settings: Settings, tensors: Tensors) -> Sequence[Tensor]:
        input, linear_weight, linear_bias, target, temperature = tensors
        counts = target.long() != settings.options.ignore_index
        counts = counts.any(-1) if target.dim() == input.dim() else counts
        logits = linear_reference.logits(input, linear_weight, linear_bias, settings.dtype, counts)
        return reference.log_probs(settings.options, logits, target, temperature)

    def flatten_options(self, settings: Settings) -> Sequence[object]:
        return settings.dtype, settings.memory_limit, *op.values_of_schema(settings.options)

    def on_dtensors(self, settings: Settings, tensors: Tensors) -> Sequence[Tensor]:
        from softmax_xent._parallel import dtensor_post_training  # slow to import

        results: Sequence[Tensor] = dtensor_post_training.linear_log_probs(settings, tensors)
        return results

    def check_labels(self, settings: Settings, tensors: Tensors) -> Tensors:
        target = checked_labels(tensors[3], tensors[1].shape[0], settings.options.ignore_index)
        return *tensors[:3], target, tensors[4]


def _operands(layer: Tensors, labels: Tensor) -> Operands:
    return Operands(layer[0], layer[1], layer[2], labels, None, None, None)


def _slices(operands: Operands, settings: Settings, sizes: Sizes) -> Iterator[Tensor]:
    """Yields the logits, a few classes at a time, rounded as forward's were."""
    input, weight, bias, *_ = operands
    logits = LOGITS_AT_A_TIME
    if settings.memory_limit is not None:
        logits = min(logits, settings.memory_limit // _BYTES_PER_VARIANCE_LOGIT)
    width = max(logits // max(sizes.tokens, sizes.hidden, 1), 1)
    matrix = input.reshape(sizes.tokens, sizes.hidden).to(sizes.dtype)
    for first in range(0, sizes.classes, width):
        own = weight[first : first + width].to(sizes.dtype)
        products = matrix.new_empty(sizes.tokens, len(own), dtype=settings.options.loss_dtype)
        multiply(products, matrix, own.T)
        if bias is not None:
            products += bias[first : first + width].to(sizes.dtype)
        products = products if sizes.own_gemm else products.to(sizes.dtype)
        yield products.view(*input.shape[:-1], len(own))


linear_log_probs_op = LinearLogProbs()
