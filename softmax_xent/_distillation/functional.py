"""The public functions for distillation."""

from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

from torch import Tensor

from softmax_xent._cross_entropy.checks import without_padding
from softmax_xent._distillation.checks import check_arguments
from softmax_xent._distillation.linear_op import Settings, linear_distillation_op
from softmax_xent._distillation.op import distillation_op
from softmax_xent._linear import checks as linear_checks
from softmax_xent._linear.main_grad import call_eagerly
from softmax_xent._runtime import checks
from softmax_xent._runtime.checks import metadata
from softmax_xent._runtime.padding import check_num_classes, unpadded
from softmax_xent._runtime.rows import MEAN
from softmax_xent._stats import RowStats, with_stats

if TYPE_CHECKING:
    from typing_extensions import Unpack

_TEACHER_NAMES = "teacher_input", "teacher_weight", "teacher_bias"


class _SharedKeywords(TypedDict, total=False):
    beta: float
    temperature: float
    mask: Tensor | None
    reduction: str
    normalizer: float | Tensor | None
    num_classes: int | None


class _Keywords(_SharedKeywords, total=False):
    dim: int
    inplace_backward: bool


class _LinearKeywords(_SharedKeywords, total=False):
    linear_bias: Tensor | None
    teacher_bias: Tensor | None
    logit_scale: float
    softcap: float | None
    teacher_logit_scale: float
    teacher_softcap: float | None
    memory_limit: int | None
    skip_ignored: bool
    accumulate_main_grad: bool


@overload
def distillation_loss(
    input: Tensor, teacher: Tensor, *,
    return_stats: Literal[False] = ..., **keywords: "Unpack[_Keywords]",
) -> Tensor: ...  # fmt: skip
@overload
def distillation_loss(
    input: Tensor, teacher: Tensor, *, return_stats: Literal[True], **keywords: "Unpack[_Keywords]"
) -> tuple[Tensor, RowStats]: ...
@overload
def distillation_loss(
    input: Tensor, teacher: Tensor, *, return_stats: bool, **keywords: "Unpack[_Keywords]"
) -> Any: ...
def distillation_loss(
    input: Tensor,
    teacher: Tensor,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
    dim: int = -1,
    num_classes: int | None = None,
    inplace_backward: bool = False,
    return_stats: bool = False,
) -> Any:
    """Computes the divergence of a student's softmax S from a teacher's T, from their logits.

    A row's loss is KL(T‖S) for β = 0, and KL(S‖T) for β = 1. Between them it is
    β·KL(T‖M) + (1 − β)·KL(S‖M), with M = β·T + (1 − β)·S. There is no factor of temperature².

    Args:
        input: The student's logits, with the classes on the axis `dim`.
        teacher: The teacher's logits, in the same shape and any float dtype. They get no gradient.
        beta: β, from 0 to 1.
        temperature: Divides both models' logits.
        mask: Booleans in the shape of the rows. A row that is False is not read, has no loss and
            no gradient, and is left out of the mean.
        reduction: "mean", "sum" or "none".
        normalizer: Replaces the mean's denominator, such as with a count over all micro-batches.
        dim: The class axis.
        num_classes: Only this many of the first classes count. The others are padding, of which
            the two models may have different amounts.
        inplace_backward: Lets backward overwrite `input` with its gradient, where that is safe.
        return_stats: Also returns the logsumexp, entropy and argmax of S.

    Returns:
        The loss as float32, or float64 for a float64 student: a scalar, or one value for each row
        if `reduction` is "none". With `return_stats`, the pair of the loss and a `RowStats`.

    Raises:
        ValueError: The models' class counts or shapes differ, or a number is out of range.
    """
    logits, of_teacher = metadata("input", input), metadata("teacher", teacher)
    if num_classes is not None:
        logits, dim = without_padding(input, dim, num_classes)
        if teacher.dim() == input.dim():
            of_teacher = check_num_classes(num_classes, of_teacher, dim, "teacher")
    options, divisor = check_arguments(
        input, logits, of_teacher, beta=beta,
        temperature=temperature, mask=mask, reduction=reduction, normalizer=normalizer, dim=dim,
        inplace_backward=inplace_backward, return_stats=return_stats,
    )  # fmt: skip
    if num_classes is not None:
        options = options._replace(num_classes=logits[0][dim])
        teacher = unpadded(teacher, dim, options.num_classes)
    if divisor is None and mask is not None and options.reduction == MEAN:
        divisor = checks.check_number("mask", mask.sum(), input)
    return with_stats(distillation_op(options, input, teacher.detach(), mask, divisor))


@overload
def linear_distillation_loss(
    input: Tensor, linear_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor, *,
    return_stats: Literal[False] = ..., **keywords: "Unpack[_LinearKeywords]",
) -> Tensor: ...  # fmt: skip
@overload
def linear_distillation_loss(
    input: Tensor, linear_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor, *,
    return_stats: Literal[True], **keywords: "Unpack[_LinearKeywords]",
) -> tuple[Tensor, RowStats]: ...  # fmt: skip
@overload
def linear_distillation_loss(
    input: Tensor, linear_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor, *,
    return_stats: bool, **keywords: "Unpack[_LinearKeywords]",
) -> Any: ...  # fmt: skip
def linear_distillation_loss(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    return_stats: bool = False,
    memory_limit: int | None = None,
    skip_ignored: bool = True,
    num_classes: int | None = None,
    accumulate_main_grad: bool = False,
) -> Any:
    """Computes `distillation_loss` of two linear layers' outputs, a tile of rows at a time.

    Args:
        input: The student's hidden states, of shape (..., H).
        linear_weight: The student's weight, of shape (C, H) for C classes.
        teacher_input: The teacher's hidden states, of shape (..., H'). Its dtype may differ too.
        teacher_weight: The teacher's weight, of shape (C, H'). The teacher gets no gradient.
        linear_bias: The student's bias, of shape (C,).
        teacher_bias: The teacher's bias, of shape (C,).
        logit_scale: Multiplies the student's logits.
        softcap: After the scale and before the temperature, replaces each of the student's logits z
            by softcap·tanh(z / softcap).
        teacher_logit_scale: The same as `logit_scale`, for the teacher.
        teacher_softcap: The same as `softcap`, for the teacher.
        memory_limit: The most bytes of workspace, as in `linear_cross_entropy`. A trained head
            needs room for a float32 copy of its gradient.
        skip_ignored: Lets a large eager call with a mask wait for the GPU once, to leave masked
            rows out of its GEMMs.
        accumulate_main_grad: As in `linear_cross_entropy`.

    The other arguments are those of `distillation_loss`.

    Returns:
        The loss, or with `return_stats` the pair of it and a `RowStats`, as `distillation_loss`.

    Raises:
        ValueError: The models' class counts or rows differ, a number is out of range, or
            `memory_limit` is too small for any tile. That message gives a limit that works.
    """
    logits = linear_checks.check_layer(input, linear_weight, linear_bias, num_classes)
    teacher = teacher_input, teacher_weight, teacher_bias
    checks.check_placement("teacher_input", metadata("teacher_input", teacher_input), input.device)
    of_teacher = linear_checks.check_layer(*teacher, num_classes, names=_TEACHER_NAMES)
    options, divisor = check_arguments(
        input, logits, of_teacher, beta=beta, temperature=temperature, mask=mask,
        reduction=reduction, normalizer=normalizer, return_stats=return_stats,
        transform=(logit_scale, softcap), teacher_transform=(teacher_logit_scale, teacher_softcap),
    )  # fmt: skip
    student = linear_checks.check_settings(
        linear_weight, logits, options, memory_limit, skip_ignored, False, accumulate_main_grad
    )
    student = student if mask is not None else student._replace(skip_ignored=False)
    head = [t if t is None else unpadded(t.detach(), 0, logits[0][-1]) for t in teacher[1:]]
    tensors = input, linear_weight, linear_bias, teacher_input.detach(), *head, mask, divisor
    settings = Settings(student, of_teacher[1])
    if student.main_grad_of is not None:
        return with_stats(call_eagerly(linear_distillation_op, settings, *tensors))
    return with_stats(linear_distillation_op(settings, *tensors))
