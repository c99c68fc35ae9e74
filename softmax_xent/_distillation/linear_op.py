"""`linear_distillation_loss` as an `Op`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softmax_xent._cross_entropy.op import cross_entropy_op
from softmax_xent._distillation import op, reference
from softmax_xent._distillation.checks import MASKED
from softmax_xent._distillation.passes import DistillationPasses
from softmax_xent._linear import options as linear
from softmax_xent._linear import reference as linear_reference
from softmax_xent._linear.op import forward_in_tiles
from softmax_xent._linear.options import Needs, Operands, logits_like
from softmax_xent._linear.saved import Saved, prepare
from softmax_xent._linear.sizes import Sizes
from softmax_xent._runtime import storage
from softmax_xent._runtime.op import Forward, Gradients, Op, Tensors


class Settings(NamedTuple):
    student: linear.Settings
    teacher_dtype: torch.dtype  # of its logits, and of its GEMM's operands


class LinearDistillation(Op[Settings]):
    """The results are the loss and then any stats."""

    name = "linear_distillation_loss"
    tensor_schema = (
        "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor teacher_input, "
        "Tensor teacher_weight, Tensor? teacher_bias, Tensor? mask, Tensor? normalizer"
    )
    options_schema = (
        f"ScalarType dtype, ScalarType teacher_dtype, SymInt? memory_limit, {op.SCHEMA}"
    )
    gradient_format = torch.contiguous_format

    @staticmethod
    def make_options(
        dtype: torch.dtype, teacher_dtype: torch.dtype, memory_limit: int | None, *values: Any
    ) -> Settings:
        student = linear.Settings(dtype, memory_limit, False, op.options_of_schema(*values))
        return Settings(student, teacher_dtype)

    def forward(
        self, settings: Settings, tensors: Tensors, needs: Sequence[bool], may_keep: bool
    ) -> Forward:
        student, teacher, sizes = self._describe(settings, tensors, needs)
        passes = functools.partial(DistillationPasses, teacher=teacher)
        return forward_in_tiles(student, settings.student, sizes, passes, may_keep)

    def backward(
        self,
        settings: Settings,
        tensors: Tensors,
        state: Any,
        saved: Saved | None,
        needs: Sequence[bool],
        upstreams: Tensors,
    ) -> Gradients:
        student, teacher, sizes = self._describe(settings, tensors, needs)
        saved = saved or prepare(student, settings.student, sizes, sizes.may_skip)
        passes = DistillationPasses(student, settings.student, saved, teacher)
        return *passes.backward(*upstreams[:3])[:3], *[None] * 5

    def fake(self, settings: Settings, tensors: Tensors) -> Sequence[Tensor]:
        logits = logits_like(tensors[0], tensors[1], settings.student.dtype)
        return cross_entropy_op.fake(settings.student.options, [logits])

    def reference(self, settings: Settings, tensors: Tensors) -> Sequence[Tensor]:
        input, weight, bias, teacher_input, teacher_weight, teacher_bias, mask, normalizer = tensors
        logits = linear_reference.logits(input, weight, bias, settings.student.dtype, mask)
        teacher = linear_reference.logits(
            teacher_input, teacher_weight, teacher_bias, settings.teacher_dtype, None
        )
        return reference.distillation_loss(
            settings.student.options, logits, teacher, mask, normalizer
        )

    def flatten_options(self, settings: Settings) -> Sequence[object]:
        student, teacher_dtype = settings
        values = op.values_of_schema(student.options)
        return student.dtype, teacher_dtype, student.memory_limit, *values

    def on_dtensors(self, settings: Settings, tensors: Tensors) -> Sequence[Tensor]:
        from softmax_xent._parallel import dtensor_post_training  # slow to import

        results: Sequence[Tensor] = dtensor_post_training.linear_distillation_loss(
            settings, tensors
        )
        return results

    def _describe(
        self, settings: Settings, tensors: Tensors, needs: Sequence[bool]
    ) -> tuple[Operands, Operands, Sizes]:
        """Returns each model as a linear call whose labels mark the masked rows."""
        storage.check(**self.by_name(tensors))
        input, weight, bias, teacher_input, teacher_weight, teacher_bias, mask, normalizer = tensors
        label = 0 if len(weight) else MASKED
        labels = input.new_full(input.shape[:-1], label, dtype=torch.int64)
        if mask is not None:
            labels.masked_fill_(~mask, MASKED)
        student = Operands(input, weight, bias, labels, None, None, normalizer)
        teacher = Operands(teacher_input, teacher_weight, teacher_bias, labels, None, None, None)
        of_teacher = settings.student._replace(dtype=settings.teacher_dtype)
        sizes = Sizes.of(student, settings.student, Needs(*needs[:3]))
        return student, teacher, sizes._replace(teacher=Sizes.of(teacher, of_teacher, Needs()))


linear_distillation_op = LinearDistillation()
