"""The linear form as an `Op`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softmax_xent._cross_entropy.labels import checked_labels
from softmax_xent._cross_entropy.op import cross_entropy_op
from softmax_xent._cross_entropy.options import SCHEMA, Options
from softmax_xent._linear import reference
from softmax_xent._linear.options import Needs, Operands, Settings, logits_like
from softmax_xent._linear.passes import Passes, Saved
from softmax_xent._runtime.op import Forward, Gradients, Op, Tensors


def _traced_settings(dtype: torch.dtype, memory_limit: int | None, *options: Any) -> Settings:
    # A traced call must never wait for the GPU, so it does not skip ignored rows.
    return Settings(dtype, memory_limit, False, Options(*options))


class LinearCrossEntropy(Op[Settings]):
    """The tensors are `Operands`, and the results are the loss and then any stats."""

    name = "linear_cross_entropy"
    tensor_schema = (
        "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor target, Tensor? weight, "
        "Tensor? sample_weight, Tensor? normalizer"
    )
    options_schema = f"ScalarType dtype, SymInt? memory_limit, {SCHEMA}"
    make_options = staticmethod(_traced_settings)
    takes_labels = True
    gradient_format = torch.contiguous_format

    def forward(
        self, options: Settings, tensors: Tensors, needs: Sequence[bool], may_keep: bool
    ) -> Forward:
        passes = Passes(Operands(*tensors), options, Needs(*needs))
        return passes.forward(may_keep), None, passes.saved

    def backward(
        self,
        options: Settings,
        tensors: Tensors,
        state: Any,
        saved: Saved | None,
        needs: Sequence[bool],
        upstreams: Tensors,
    ) -> Gradients:
        return Passes(Operands(*tensors), options, Needs(*needs), saved).backward(*upstreams[:3])

    def fake(self, options: Settings, tensors: Tensors) -> Sequence[Tensor]:
        logits = logits_like(tensors[0], tensors[1], options.dtype)
        return cross_entropy_op.fake(options.options, [logits])

    def reference(self, options: Settings, tensors: Tensors) -> Sequence[Tensor]:
        return reference.linear_cross_entropy(options, Operands(*tensors))

    def flatten_options(self, options: Settings) -> Sequence[object]:
        return options.dtype, options.memory_limit, *options.options

    def check_labels(self, options: Settings, tensors: Tensors) -> Tensors:
        target = checked_labels(tensors[3], tensors[1].shape[0], options.options.ignore_index)
        return *tensors[:3], target, *tensors[4:]

    def on_dtensors(self, options: Settings, tensors: Tensors) -> Sequence[Tensor]:
        from softmax_xent._parallel import dtensor  # slow to import

        results: Sequence[Tensor] = dtensor.linear_cross_entropy(options, Operands(*tensors))
        return results


linear_op = LinearCrossEntropy()
