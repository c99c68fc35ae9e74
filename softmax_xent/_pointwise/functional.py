"""The public pointwise losses, and their checks. Pickles name this module."""

import math

from torch import Tensor

from softmax_xent import _C
from softmax_xent._pointwise.checks import check_real, check_weight
from softmax_xent._pointwise.op import focal_op, pointwise_op
from softmax_xent._pointwise.options import Options, focal_options
from softmax_xent._runtime import checks, torch_private
from softmax_xent._runtime.checks import Metadata
from softmax_xent._runtime.rows import accumulator, promoted
from softmax_xent._runtime.symbolic import shapes_match

_BINARY, _HINGE, _FOCAL = _C.Function.BINARY, _C.Function.HINGE, _C.Function.FOCAL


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
        weight = check_weight("weight", weight, input)
    if pos_weight is not None:
        pos_weight = check_weight("pos_weight", pos_weight, input)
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


def sigmoid_focal_loss(
    inputs: Tensor, targets: Tensor, alpha: float = 0.25, gamma: float = 2, reduction: str = "none"
) -> Tensor:
    """Computes the binary cross-entropy times αₜ·(1 − pₜ)^γ, which plays down easy examples.

    It is a drop-in for `torchvision.ops.sigmoid_focal_loss`. With p = σ(x),
    pₜ = t·p + (1 − t)·(1 − p) and αₜ = t·α + (1 − t)·(1 − α).

    Args:
        inputs: The logits, of any shape.
        targets: Probabilities in the shape of `inputs`. Integers and bools are allowed too.
        alpha: The weight of the positive class, in [0, 1]. With −1, both classes have weight 1.
        gamma: The exponent, which must not be negative.
        reduction: "none", "mean" or "sum".

    Returns:
        The loss: a tensor in the shape of `inputs`, or a scalar if it is reduced.

    Raises:
        ValueError: `targets` does not have the shape of `inputs`, or a number is out of its range.
    """
    alpha, gamma = checks.as_constant("alpha", alpha), checks.as_constant("gamma", gamma)
    if not (0 <= alpha <= 1 or alpha == -1):
        raise ValueError(f"alpha must be in [0, 1], or -1 for no weights, but got {alpha}")
    if not 0 <= gamma < math.inf:
        raise ValueError(f"gamma must be finite and not negative, but got {gamma}")
    checked = _check(_FOCAL, inputs, targets, reduction, 0.0, None)
    weights = (1.0, 1.0) if alpha < 0 else (alpha, 1 - alpha)
    options = focal_options(checked.reduction, checked.loss_dtype, *weights, gamma)
    return focal_op(options, inputs, targets, None, None)[0]


def _check(
    function: int,
    input: Tensor,
    target: Tensor,
    reduction: str,
    margin: float,
    ignore_index: int | None,
) -> Options:
    input_name, target_name = _names(function)
    of_input, of_target = checks.metadata(input_name, input), checks.metadata(target_name, target)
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
    input_name, target_name = _names(function)
    checks.check_placement(input_name, input, device)
    checks.check_placement(target_name, target, device)
    check_real(target_name, target_dtype)
    if not shapes_match(target_shape, shape):
        raise ValueError(
            f"{target_name} has shape {list(target_shape)}, but must have that of {input_name}, "
            f"{list(shape)}"
        )
    checks.check_float_dtype(input_name, input_dtype)
    if ignore_index is not None:
        checks.check_ignore_index(ignore_index)
    if not -math.inf < margin < math.inf:
        raise ValueError(f"margin must be finite, but got {margin}")

    if function == _BINARY:
        dtype = target_dtype if target_dtype.is_floating_point else input_dtype
    elif function == _FOCAL or target_dtype.is_signed:
        dtype = promoted(input_dtype, target_dtype)
    else:
        raise TypeError(f"target must hold −1 and 1, which {target_dtype} cannot")
    return Options(
        function, reduction, accumulator(dtype) if autocast else dtype, margin, ignore_index
    )


def _names(function: int) -> tuple[str, str]:
    return ("inputs", "targets") if function == _FOCAL else ("input", "target")
