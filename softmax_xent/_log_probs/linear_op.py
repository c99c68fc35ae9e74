"""`linear_log_probs` as an `Op`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softmax_xent._cross_entropy.labels import checked_labels
from softmax_xent._linear import engine
from softmax_xent._linear.gemm_fp8 import UNDER_TRANSFORM, warn_unserved
from softmax_xent._linear.layer import Layer, Settings, logits_like
from softmax_xent._log_probs import op, reference
from softmax_xent._log_probs.linear_loss import LogProbs
from softmax_xent._runtime.op import Tensors


class LinearLogProbs(engine.LinearOp[Settings]):
    """Its target and its results are those of `log_probs`."""

    name = "linear_log_probs"
    tensor_schema = (
        "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor target, "
        "Tensor? temperature"
    )
    options_schema = (
        f"ScalarType dtype, SymInt? memory_limit, {op.SCHEMA}, bool fp8_backward=False, "
        "SymInt padding=0"
    )
    unrecorded_options = *engine.UNRECORDED, *op.UNRECORDED, "num_classes"
    takes_labels = True
    loss = LogProbs

    @staticmethod
    def make_options(dtype: torch.dtype, memory_limit: int | None, *values: Any) -> Settings:
        of_loss: Any = *values[:6], None, *values[8:]
        options = op.options_of_schema(*of_loss)
        return Settings(dtype, memory_limit, False, options, None, *values[6:8])

    def fake(self, settings: Settings, tensors: Tensors) -> Sequence[Tensor]:
        logits = logits_like(tensors[0], tensors[1], settings.dtype)
        return op.empty_results(settings.options, logits, tensors[3])

    def reference(self, settings: Settings, tensors: Tensors) -> Sequence[Tensor]:
        input, linear_weight, linear_bias, target, temperature = tensors
        if settings.fp8_backward:
            warn_unserved(UNDER_TRANSFORM)
        counts = target.long() != settings.options.ignore_index
        counts = counts.any(-1) if target.dim() == input.dim() else counts
        layer = Layer(input, linear_weight, linear_bias)
        logits = layer.logits(settings.dtype, counts, settings.padding)
        return reference.log_probs(settings.options, logits, target, temperature)

    def flatten_options(self, settings: Settings) -> Sequence[object]:
        of_loss = op.values_of_schema(settings.options)
        return *settings[:2], *of_loss, settings.fp8_backward, settings.padding

    def check_labels(self, settings: Settings, tensors: Tensors) -> Tensors:
        classes = tensors[1].shape[0] - settings.padding
        target = checked_labels(tensors[3], classes, settings.options.ignore_index)
        return *tensors[:3], target, tensors[4]


class LinearSubsetLogProbs(LinearLogProbs):
    """The base of the linear Ops whose options are those of `SubsetLogProbs`."""

    options_schema = (
        f"ScalarType dtype, SymInt? memory_limit, {op.SCHEMA}, bool fp8_backward, "
        f"SymInt padding, {op.SUBSET_SCHEMA}"
    )

    def flatten_options(self, settings: Settings) -> Sequence[object]:
        options = settings.options
        return *super().flatten_options(settings), options.targets, options.append_rest


linear_log_probs_op = LinearLogProbs()
