"""Checks the arguments of `distillation_loss` and `linear_distillation_loss`."""

import torch
from torch import Tensor

from softmax_xent._cross_entropy import checks as loss_checks
from softmax_xent._cross_entropy.options import Divergence, Options
from softmax_xent._runtime import checks
from softmax_xent._runtime.checks import Metadata, cached
from softmax_xent._runtime.rows import accumulator, row_shape
from softmax_xent._runtime.symbolic import shapes_match

# The linear form marks a masked row with this label, and the others with 0.
MASKED = -1

Transform = tuple[float, float | None]  # a scale and a cap
_PLAIN = 1.0, None


def check_arguments(
    input: Tensor,
    logits: Metadata,
    teacher: Metadata,
    *,
    beta: float,
    temperature: float,
    mask: Tensor | None,
    reduction: str,
    normalizer: float | Tensor | None,
    return_stats: bool,
    dim: int = -1,
    inplace_backward: bool = False,
    transform: Transform = _PLAIN,
    teacher_transform: Transform = _PLAIN,
) -> tuple[Options, Tensor | None]:
    """Returns the options and the normalizer. `logits` and `teacher` describe both models' logits,
    and `input` only gives their device."""
    checks.check_flags(return_stats=return_stats, inplace_backward=inplace_backward)
    options = _check_options(
        logits,
        teacher,
        checks.as_integer("dim", dim),
        checks.as_constant("beta", beta),
        checks.as_constant("temperature", temperature),
        checks.as_reduction(reduction),
        normalizer is not None,
        _as_constants(transform, ""),
        _as_constants(teacher_transform, "teacher_"),
        return_stats,
        inplace_backward,
    )
    if mask is not None:
        _check_mask(mask, input, row_shape(logits[0], options.dim))
    return options, None if normalizer is None else checks.check_number(
        "normalizer", normalizer, input
    )


def _as_constants(transform: Transform, prefix: str) -> Transform:
    scale, cap = transform
    return (
        checks.as_constant(f"{prefix}logit_scale", scale),
        None if cap is None else checks.as_constant(f"{prefix}softcap", cap),
    )


@cached
def _check_options(
    logits: Metadata,
    teacher: Metadata,
    dim: int,
    beta: float,
    temperature: float,
    reduction: int,
    has_normalizer: bool,
    transform: Transform,
    teacher_transform: Transform,
    return_stats: bool,
    inplace_backward: bool,
) -> Options:
    dim = loss_checks.check_logits(logits, dim)
    checks.check_placement("teacher", teacher, logits[2])
    checks.check_float_dtype("teacher", teacher[1])
    _check_teacher_shape(teacher[0], logits[0], dim)
    loss_checks.check_use_of_normalizer(has_normalizer, reduction)
    if not 0 <= beta <= 1:
        raise ValueError(f"beta must be between 0 and 1, but got {beta}")
    wide = accumulator(logits[1])
    scale, cap = loss_checks.tempered_scale_and_cap(*transform, temperature, wide)
    of_teacher = loss_checks.tempered_scale_and_cap(
        *teacher_transform, temperature, wide, "teacher_"
    )
    return Options(
        dim, MASKED, 0.0, reduction, True, wide, scale, cap, 0.0, return_stats, None,
        inplace_backward, divergence=Divergence(beta, *of_teacher),
    )  # fmt: skip


def _check_teacher_shape(teacher: torch.Size, student: torch.Size, dim: int) -> None:
    if shapes_match(teacher, student):
        return
    if len(teacher) == len(student) and not shapes_match((teacher[dim],), (student[dim],)):
        raise ValueError(
            f"the teacher has {teacher[dim]} classes, but the student has {student[dim]}. If one "
            "head is only padded, pass num_classes"
        )
    raise ValueError(
        f"the teacher's logits have shape {list(teacher)}, but the student's have {list(student)}"
    )


def _check_mask(mask: Tensor, input: Tensor, rows: tuple[int, ...]) -> None:
    checks.check_tensor("mask", mask, input)
    if mask.dtype != torch.bool:
        raise TypeError(f"mask must be boolean, not {mask.dtype}; try mask.bool()")
    if not shapes_match(mask.shape, rows):
        raise ValueError(f"mask has shape {list(mask.shape)}, but the rows have {list(rows)}")
