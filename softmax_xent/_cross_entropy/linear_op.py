"""`linear_cross_entropy` as an `Op`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softmax_xent._cross_entropy import linear_small, reference
from softmax_xent._cross_entropy.labels import checked_labels
from softmax_xent._cross_entropy.linear_loss import CrossEntropy
from softmax_xent._cross_entropy.op import cross_entropy_op
from softmax_xent._cross_entropy.options import SCHEMA, UNRECORDED, Options
from softmax_xent._linear import engine
from softmax_xent._linear.gemm_fp8 import UNDER_TRANSFORM, warn_unserved
from softmax_xent._linear.layer import Layer, Settings, logits_like
from softmax_xent._runtime.op import Forward, Gradients, Tensors


class LinearCrossEntropy(engine.LinearOp[Settings]):
    """The tensors are `Operands`, and the results are the loss and then any stats."""

    name = "linear_cross_entropy"
    tensor_schema = (
        "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor target, Tensor? weight, "
        "Tensor? sample_weight, Tensor? normalizer"
    )
    options_schema = (
        f"ScalarType dtype, SymInt? memory_limit, {SCHEMA}, bool fp8_backward=False, "
        "SymInt padding=0"
    )
    unrecorded_options = *engine.UNRECORDED, *UNRECORDED, "num_classes"
    takes_labels = True
    loss = CrossEntropy

    @staticmethod
    def make_options(dtype: torch.dtype, memory_limit: int | None, *values: Any) -> Settings:
        return Settings(dtype, memory_limit, False, Options(*values[:10]), None, *values[10:])

    def flatten_options(self, settings: Settings) -> Sequence[object]:
        return *settings[:2], *settings.options[:10], settings.fp8_backward, settings.padding

    def forward(
        self, settings: Settings, tensors: Tensors, needs: Sequence[bool], may_keep: bool
    ) -> Forward:
        if not linear_small.serves(settings, tensors):
            return super().forward(settings, tensors, needs, may_keep)
        loss, kept = linear_small.forward(settings, tensors)
        return [loss], None, [kept] * may_keep

    def backward(
        self, settings: Settings, tensors: Tensors, state: Any, saved: Any, *rest: Any
    ) -> Gradients:
        is_small = linear_small.serves(settings, tensors) if saved is None else type(saved) is list
        if not is_small:
            return super().backward(settings, tensors, state, saved, *rest)
        # Backward overwrites the logits, so a second one must make them again.
        kept = saved.pop() if saved else linear_small.forward(settings, tensors)[1]
        return linear_small.backward(settings, tensors, kept, *rest)

    def fake(self, settings: Settings, tensors: Tensors) -> Sequence[Tensor]:
        logits = logits_like(tensors[0], tensors[1], settings.dtype)
        return cross_entropy_op.fake(settings.options, [logits])

    def reference(self, settings: Settings, tensors: Tensors) -> Sequence[Tensor]:
        input, linear_weight, linear_bias, target, weight, sample_weight, normalizer = tensors
        if settings.fp8_backward:
            warn_unserved(UNDER_TRANSFORM)
        counts = None
        if not target.is_floating_point():
            counts = target.long() != settings.options.ignore_index
            counts = counts.flatten(input.dim() - 1).any(-1) if linear_weight.dim() > 2 else counts
        layer = Layer(input, linear_weight, linear_bias)
        logits = layer.logits(settings.dtype, counts, settings.padding)
        call = logits, target, weight, normalizer, sample_weight
        return reference.cross_entropy(settings.options, *call)

    def check_labels(self, settings: Settings, tensors: Tensors) -> Tensors:
        classes = tensors[1].shape[0] - settings.padding
        target = checked_labels(tensors[3], classes, settings.options.ignore_index)
        return *tensors[:3], target, *tensors[4:]


linear_op = LinearCrossEntropy()
