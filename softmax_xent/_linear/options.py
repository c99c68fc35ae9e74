"""The arguments of a linear call, once they have been checked."""

from typing import NamedTuple

import torch
from torch import Tensor

from softmax_xent._cross_entropy.options import Options
from softmax_xent._parallel.shard import Shard


class Operands(NamedTuple):
    input: Tensor  # (*batch, H)
    linear_weight: Tensor  # (C, *positions, H); only torch's K-dimensional form has positions
    linear_bias: Tensor | None
    target: Tensor
    weight: Tensor | None
    sample_weight: Tensor | None
    normalizer: Tensor | None


class Needs(NamedTuple):
    """Which of the operands get a gradient."""

    input: bool = False
    linear_weight: bool = False
    linear_bias: bool = False
    target: bool = False
    weight: bool = False
    sample_weight: bool = False
    normalizer: bool = False

    @classmethod
    def of(cls, operands: Operands) -> "Needs":
        enabled = torch.is_grad_enabled()
        return cls(*(enabled and t is not None and t.requires_grad for t in operands))

    @property
    def through_logits(self) -> bool:
        return self.input or self.linear_weight or self.linear_bias


class Settings(NamedTuple):
    dtype: torch.dtype  # of the logits, and of the GEMMs' operands
    memory_limit: int | None
    skip_ignored: bool
    options: Options
    shard: Shard | None = None


def logits_like(input: Tensor, linear_weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a stand-in with the logits' shape, dtype and device, which takes no memory."""
    shape = *input.shape[:-1], *linear_weight.shape[:-1]
    return torch.empty((), dtype=dtype, device=input.device).expand(shape)


def whole_logits_like(operands: Operands, settings: Settings) -> Tensor:
    """Like `logits_like`, with the classes of all ranks."""
    logits = logits_like(operands.input, operands.linear_weight, settings.dtype)
    shard = settings.shard
    return shard.stand_ins(logits, operands.target, settings.options.dim)[0] if shard else logits
