"""The public pointwise losses, and their checks."""

import math

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._pointwise.op import pointwise_op
from softmax_xent._pointwise.options import Options
from softmax_xent._runtime import checks, storage, torch_private
from softmax_xent._runtime.checks import Metadata
from softmax_xent._runtime.rows import accumulator, promoted
from softmax_xent._runtime.symbolic import shapes_match

_BINARY, _HINGE = _C.Function.BINARY, _C.Function.HINGE
_REAL_DTYPES = checks.FLOAT_DTYPES | checks.LABEL_DTYPES | {torch.bool}


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
    *,
    ignore_index: int | None = None,
) -> Tensor:
    """Computes −t·log σ(x) − (1 − t)·log σ(−x) for each logit x and target t, and reduces it.

    It is a drop-in for `torch.nn.functional.binary_cross_entropy_with_logits`.

    Args:
        input: The logits, of any shape.
        target: Probabilities in the shape of `input`. Integers and bools are allowed too.
        weight: A factor on each element's loss. It must broadcast to `input`.
        size_average: Deprecated by torch, in favour of `reduction`.
        reduce: Deprecated by torch, in favour of `reduction`.
        reduction: "mean", "sum" or "none".
        pos_weight: A factor on the first term only. It must broadcast to `input`.
        ignore_index: Elements with this target have no loss, and the mean does not count them.

    Returns:
        The loss: a scalar, or a tensor in the shape of `input` if `reduction` is "none".

    Raises:
        ValueError: `target` does not have the shape of `input`.
        RuntimeError: A weight does not broadcast, or requires a gradient.
    """
    if size_average is not None or reduce is not None:
        reduction = torch_private.reduction_of_legacy_flags(size_average, reduce)
    if ignore_index is not None:
        ignore_index = checks.as_integer("ignore_index", ignore_index)
    options = _check(_BINARY, input, target, reduction, 0.0, ignore_index)
    if weight is not None:
        weight = _check_weight("weight", weight, input)
    if pos_weight is not None:
        pos_weight = _check_weight("pos_weight", pos_weight, input)
    return pointwise_op(options, input, target, weight, pos_weight)[0]


def hinge_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", *, margin: float = 1.0
) -> Tensor:
    """Computes max(0, margin − input·target) for each element, and reduces it.

    Args:
        input: The scores, of any shape.
        target: −1 or 1 for each score, in a signed dtype.
        reduction: "mean", "sum" or "none".
        margin: The product input·target from which on the loss is 0. The gradient there is 0 too.

    Returns:
        The loss: a scalar, or a tensor in the shape of `input` if `reduction` is "none".

    Raises:
        ValueError: `target` does not have the shape of `input`, or `margin` is not finite.
        TypeError: The dtype of `target` cannot hold −1.
    """
    options = _check(_HINGE, input, target, reduction, checks.as_constant("margin", margin), None)
    return pointwise_op(options, input, target, None, None)[0]


def _check(
    function: int,
    input: Tensor,
    target: Tensor,
    reduction: str,
    margin: float,
    ignore_index: int | None,
) -> Options:
    of_input, of_target = checks.metadata("input", input), checks.metadata("target", target)
    may_widen = of_input[1] in checks.FLOAT16_DTYPES or of_target[1] in checks.FLOAT16_DTYPES
    autocast = may_widen and checks.under_autocast(of_input[2].type)
    code = checks.as_reduction(reduction)
    return _check_options(function, of_input, of_target, autocast, code, margin, ignore_index)


@checks.cached
def _check_options(
    function: int,
    input: Metadata,
    target: Metadata,
    autocast: bool,
    reduction: int,
    margin: float,
    ignore_index: int | None,
) -> Options:
    (shape, input_dtype, device, _), (target_shape, target_dtype, *_) = input, target
    checks.check_placement("input", input, device)
    checks.check_placement("target", target, device)
    _check_real("target", target_dtype)
    if not shapes_match(target_shape, shape):
        raise ValueError(
            f"target has shape {list(target_shape)}, but must have that of input, {list(shape)}"
        )
    checks.check_float_dtype("input", input_dtype)
    if ignore_index is not None:
        checks.check_ignore_index(ignore_index)
    if not -math.inf < margin < math.inf:
        raise ValueError(f"margin must be finite, but got {margin}")

    if function == _BINARY:
        dtype = target_dtype if target_dtype.is_floating_point else input_dtype
    elif target_dtype.is_signed:
        dtype = promoted(input_dtype, target_dtype)
    else:
        raise TypeError(f"target must hold −1 and 1, which {target_dtype} cannot")
    return Options(
        function, reduction, accumulator(dtype) if autocast else dtype, margin, ignore_index
    )


def _check_real(name: str, dtype: torch.dtype) -> None:
    if dtype not in _REAL_DTYPES:
        raise RuntimeError(f"{name} must hold floats, integers or bools, not {dtype}")


def _check_weight(name: str, weight: Tensor, input: Tensor) -> Tensor:
    # torch lets a 0-d tensor on the CPU stand beside tensors on a GPU.
    if isinstance(weight, Tensor) and weight.is_cpu and weight.dim() == 0:
        storage.check(**{name: weight})
        weight = weight.to(input.device, non_blocking=True)
    checks.check_tensor(name, weight, input)
    _check_real(name, weight.dtype)
    checks.check_broadcast(name, weight.shape, input.shape, "the shape of input")
    if weight.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(f"{name} gets no gradient, so it must not require one; detach it")
    return weight
