"""A call's options, once they have been checked."""

from typing import NamedTuple

import torch

# The values are torch's, and those of Reduction in csrc/core/problem.h.
NONE, MEAN, SUM = range(3)


class Options(NamedTuple):
    dim: int  # not negative
    ignore_index: int
    smoothing: float
    reduction: int
    from_logits: bool
    loss_dtype: torch.dtype


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def row_shape(shape: torch.Size, dim: int) -> tuple[int, ...]:
    sizes = tuple(shape)
    return sizes[:dim] + sizes[dim + 1 :]
