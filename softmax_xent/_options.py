"""A call's options, once they have been checked."""

from typing import NamedTuple

import torch

# The values are torch's, and those of Reduction in csrc/core/problem.h.
NONE, MEAN, SUM = range(3)

# An ignore_index that no label has, not even a float that overflows.
IGNORE_NOTHING = 1 - 2**63


class Options(NamedTuple):
    dim: int  # not negative
    ignore_index: int
    smoothing: float
    reduction: int
    from_logits: bool
    loss_dtype: torch.dtype
    logit_scale: float = 1.0
    softcap: float = 0.0  # none
    z_loss: float = 0.0
    return_stats: bool = False

    @property
    def has_extras(self) -> bool:
        return self.logit_scale != 1 or self.softcap != 0 or self.z_loss != 0 or self.return_stats

    @property
    def result_count(self) -> int:
        """The loss, and any stats."""
        return 4 if self.return_stats else 1

    def without_denominator(self) -> "Options":
        """For a backward pass through the stats alone, which a mean over nothing must not spoil."""
        return self._replace(reduction=SUM)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def row_shape(shape: torch.Size, dim: int) -> tuple[int, ...]:
    sizes = tuple(shape)
    return sizes[:dim] + sizes[dim + 1 :]
