"""`distillation_loss` as an `Op`. Forward writes the gradient for a guessed upstream value."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softmax_xent._cross_entropy import kernels
from softmax_xent._cross_entropy import op as loss
from softmax_xent._cross_entropy.kernels import Extras
from softmax_xent._cross_entropy.options import NUM_CLASSES, Divergence, Options
from softmax_xent._distillation import reference
from softmax_xent._distillation.checks import MASKED
from softmax_xent._runtime.op import Forward, Gradients, Op, Tensors
from softmax_xent._runtime.rows import MEAN, SUM, row_shape

SCHEMA = (
    "SymInt dim, SymInt reduction, ScalarType loss_dtype, float logit_scale, float softcap, "
    "bool return_stats, float beta, float teacher_logit_scale, float teacher_softcap"
)

# The options that the schema leaves out. They are constant for a divergence, except for
# `inplace_backward`, which does not apply under a compiler.
UNRECORDED = (
    "ignore_index",
    "smoothing",
    "from_logits",
    "z_loss",
    "gives_log_probs",
    "targets",
    "append_rest",
    "inplace_backward",
)


def options_of_schema(
    dim: int,
    reduction: int,
    dtype: torch.dtype,
    scale: float,
    cap: float,
    stats: bool,
    beta: float,
    teacher_scale: float,
    teacher_cap: float,
    num_classes: int | None = None,
) -> Options:
    return Options(
        dim, MASKED, 0.0, reduction, True, dtype, scale, cap, 0.0, stats, num_classes,
        divergence=Divergence(beta, teacher_scale, teacher_cap),
    )  # fmt: skip


def values_of_schema(options: Options) -> Sequence[object]:
    assert options.divergence is not None
    of_student = options.logit_scale, options.softcap, options.return_stats
    return options.dim, options.reduction, options.loss_dtype, *of_student, *options.divergence


class Distillation(Op[Options]):
    """The results are the loss and then any stats. A mean with a mask must have a normalizer.
    The teacher has no padding."""

    name = "distillation_loss"
    tensor_schema = "Tensor input, Tensor teacher, Tensor? mask, Tensor? normalizer"
    options_schema = f"{SCHEMA}, {NUM_CLASSES}"
    unrecorded_options = UNRECORDED
    make_options = staticmethod(options_of_schema)

    def forward(
        self, options: Options, tensors: Tensors, needs: Sequence[bool], may_keep: bool
    ) -> Forward:
        input, teacher, mask, normalizer = tensors
        rows = row_shape(input.shape, options.dim)
        extras = Extras(mask=kernels.contiguous(mask))
        extras = extras.with_results(input, rows, False, options.return_stats)
        which_pass, saved = loss.plan_forward(options, input, needs[0], may_keep, teacher)
        grad = saved.guessed.grad if saved.guessed else None
        call = input, teacher, None, normalizer, options, extras, grad
        value, state = kernels.forward(which_pass, *call)
        return (value, *extras.stats), state, saved if needs[0] else None

    def backward(
        self,
        options: Options,
        tensors: Tensors,
        state: Any,
        saved: loss.Saved | None,
        needs: Sequence[bool],
        upstreams: Tensors,
    ) -> Gradients:
        input, teacher, mask, _ = tensors
        extras = Extras(mask=kernels.contiguous(mask)).with_upstreams(upstreams[1:])
        upstream = upstreams[0]
        # If only the stats have a gradient, avoid the mean's factor, which may be infinite.
        if upstream is None:
            upstream, options = state.new_zeros(()), options._replace(reduction=SUM)
        call = input, teacher, None, upstream, state, options, extras
        return loss.input_gradient(call, saved or loss.Saved(), upstreams), None, None, None

    def fake(self, options: Options, tensors: Tensors) -> Sequence[Tensor]:
        return loss.cross_entropy_op.fake(options, tensors)

    def reference(self, options: Options, tensors: Tensors) -> Sequence[Tensor]:
        return reference.distillation_loss(options, *tensors)

    def flatten_options(self, options: Options) -> Sequence[object]:
        return *values_of_schema(options), options.num_classes

    def state_size(self, options: Options) -> int:
        return int(options.reduction == MEAN)  # the mean's factor


distillation_op = Distillation()
