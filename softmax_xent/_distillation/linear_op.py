"""`linear_distillation_loss` as an `Op`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softmax_xent._cross_entropy.op import cross_entropy_op
from softmax_xent._distillation import op, reference
from softmax_xent._distillation.linear_loss import Divergence
from softmax_xent._linear import engine
from softmax_xent._linear import layer as linear
from softmax_xent._linear.layer import Layer, logits_like
from softmax_xent._runtime.op import Tensors


class Settings(NamedTuple):
    student: linear.Settings
    teacher_dtype: torch.dtype  # of its logits, and of its GEMM's operands

    @property
    def main_grad_of(self) -> Any:
        return self.student.main_grad_of


class LinearDistillation(engine.LinearOp[Settings]):
    """The results are the loss and then any stats. The caller has removed the teacher's padding."""

    name = "linear_distillation_loss"
    tensor_schema = (
        "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor teacher_input, "
        "Tensor teacher_weight, Tensor? teacher_bias, Tensor? mask, Tensor? normalizer"
    )
    options_schema = (
        f"ScalarType dtype, ScalarType teacher_dtype, SymInt? memory_limit, {op.SCHEMA}, "
        "SymInt padding=0"
    )
    unrecorded_options = *engine.UNRECORDED, "fp8_backward", "num_classes", *op.UNRECORDED

    @staticmethod
    def make_options(
        dtype: torch.dtype, teacher_dtype: torch.dtype, memory_limit: int | None, *values: Any
    ) -> Settings:
        options = op.options_of_schema(*values[:9])
        student = linear.Settings(dtype, memory_limit, False, options, None, False, *values[9:])
        return Settings(student, teacher_dtype)

    @staticmethod
    def loss(settings: Settings, tensors: Tensors, needs: Sequence[bool]) -> Divergence:
        return Divergence(*settings, tensors, needs)

    def fake(self, settings: Settings, tensors: Tensors) -> Sequence[Tensor]:
        logits = logits_like(tensors[0], tensors[1], settings.student.dtype)
        return cross_entropy_op.fake(settings.student.options, [logits])

    def reference(self, settings: Settings, tensors: Tensors) -> Sequence[Tensor]:
        mask, normalizer = tensors[6:]
        logits = Layer(*tensors[:3]).logits(settings.student.dtype, mask, settings.student.padding)
        teacher = Layer(*tensors[3:6]).logits(settings.teacher_dtype, None)
        return reference.distillation_loss(
            settings.student.options, logits, teacher, mask, normalizer
        )

    def flatten_options(self, settings: Settings) -> Sequence[object]:
        student, teacher_dtype = settings
        values = op.values_of_schema(student.options)
        return student.dtype, teacher_dtype, student.memory_limit, *values, student.padding


linear_distillation_op = LinearDistillation()
