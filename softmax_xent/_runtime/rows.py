"""The shape, dtype and reduction of a result that has one value for each row."""

import torch
from torch import Tensor

from softmax_xent import _C

NONE, MEAN, SUM = _C.Reduction.NONE, _C.Reduction.MEAN, _C.Reduction.SUM


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype that sums of `dtype` are kept in."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def promoted(dtype: torch.dtype, other: torch.dtype) -> torch.dtype:
    """`torch.promote_types` for a float `dtype`. Export would record a call of that function, and
    `torch.compile` then fails on the program."""
    if other == dtype or not other.is_floating_point:
        return dtype
    return torch.float64 if torch.float64 in (dtype, other) else torch.float32


def row_shape(shape: tuple[int, ...], dim: int) -> tuple[int, ...]:
    """Returns `shape` without its class axis."""
    sizes = tuple(shape)
    return sizes[:dim] + sizes[dim + 1 :]


def reduce(rows: Tensor, denominator: Tensor, normalizer: Tensor | None, reduction: int) -> Tensor:
    """Reduces the rows' losses in torch operations. A `normalizer` replaces the `denominator`."""
    if reduction == NONE:
        return rows
    if reduction == SUM:
        return rows.sum()
    if normalizer is None:
        return rows.sum() / denominator
    empty = normalizer == 0
    return torch.where(empty, torch.nan, rows.sum() / normalizer.where(~empty, 1))
