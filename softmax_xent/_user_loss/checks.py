"""Checks of a call of a user's loss."""

from collections.abc import Sequence

import torch
from torch import Tensor

from softmax_xent._cross_entropy.checks import check_loss_dtype, check_use_of_normalizer
from softmax_xent._pointwise.checks import beside, check_real
from softmax_xent._runtime import checks
from softmax_xent._runtime.checks import Metadata
from softmax_xent._runtime.rows import accumulator
from softmax_xent._runtime.symbolic import is_known, shapes_match


def check_arguments(
    names: tuple[str, ...],
    tensors: Sequence[Tensor],
    reduction: int,
    has_normalizer: bool,
    loss_dtype: torch.dtype | None,
) -> tuple[Sequence[Tensor], torch.dtype]:
    """Returns the operands as the Op takes them, in one shape, and the result's dtype."""
    check_use_of_normalizer(has_normalizer, reduction)
    check_loss_dtype(loss_dtype)
    input, device = tensors[0], checks.metadata(names[0], tensors[0])[2]
    operands = [beside(name, tensor, input) for name, tensor in zip(names, tensors, strict=True)]
    described = tuple([checks.metadata(*pair) for pair in zip(names, operands, strict=True)])
    dtype, takes_float64, broadcasts = _check_operands(names, described)
    if takes_float64:
        operands[0] = input.double()
    if loss_dtype is None:
        loss_dtype = accumulator(dtype) if checks.under_autocast(device.type) else dtype
    return _broadcast(operands) if broadcasts else operands, loss_dtype


@checks.cached
def _check_operands(
    names: tuple[str, ...], operands: tuple[Metadata, ...]
) -> tuple[torch.dtype, bool, bool]:
    """Returns the result's dtype, whether a later operand asks for float64, and whether any must
    be broadcast."""
    shape, dtype, device, _ = operands[0]
    checks.check_float_dtype(names[0], dtype)
    for place, (name, operand) in enumerate(zip(names, operands, strict=True)):
        checks.check_placement(name, operand, device)
        check_real(name, operand[1])
        for other, (other_shape, *_) in zip(names[:place], operands, strict=False):
            if not _broadcast_together(operand[0], other_shape):
                raise RuntimeError(
                    f"{name} has shape {list(operand[0])}, which does not broadcast with that of "
                    f"{other}, {list(other_shape)}"
                )
    # As in torch, a 0-d tensor does not raise the precision.
    takes_float64 = any([own[1] is torch.float64 and len(own[0]) > 0 for own in operands[1:]])
    broadcasts = not all([_is_same(own[0], shape) for own in operands[1:]])
    if len(operands) > 1 and operands[1][1].is_floating_point:
        dtype = operands[1][1]
    return dtype, takes_float64 and operands[0][1] is not torch.float64, broadcasts


def _broadcast_together(shape: Sequence[int], other: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(other), strict=False)
    return all([is_known(a == 1) or is_known(b == 1) or shapes_match((a,), (b,)) for a, b in pairs])


def _is_same(shape: Sequence[int], other: Sequence[int]) -> bool:
    pairs = zip(shape, other, strict=False)
    return len(shape) == len(other) and all([is_known(a == b) for a, b in pairs])


def _broadcast(operands: Sequence[Tensor]) -> list[Tensor]:
    """Broadcasts the operands. One that needs a gradient is widened first, since its terms could
    underflow in 16 bits before autograd sums them."""
    expanded = list(torch.broadcast_tensors(*operands))
    for place, operand in enumerate(operands):
        is_summed = operand.requires_grad and not _is_same(operand.shape, expanded[place].shape)
        if is_summed and operand.dtype in checks.FLOAT16_DTYPES:
            expanded[place] = operand.float().expand_as(expanded[place])
    return expanded
