"""A call's arguments, once they have been checked."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from softmax_xent._options import Options
from softmax_xent._shard import Shard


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
    dtype: torch.dtype  # of the logits, and of what is multiplied
    memory_limit: int | None
    skip_ignored: bool
    options: Options
    shard: Shard | None = None

    def flat(self) -> tuple[Any, ...]:
        return self.dtype, self.memory_limit, *self.options

    @classmethod
    def of_flat(cls, dtype: torch.dtype, memory_limit: int | None, *options: Any) -> "Settings":
        """A traced call never waits for the GPU, so it skips nothing."""
        return cls(dtype, memory_limit, False, Options(*options))


def logits_like(input: Tensor, linear_weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Has the logits' shape, dtype and device, and none of their memory."""
    shape = *input.shape[:-1], *linear_weight.shape[:-1]
    return torch.empty((), dtype=dtype, device=input.device).expand(shape)


def whole_logits_like(operands: Operands, settings: Settings) -> Tensor:
    """With the classes of all ranks."""
    logits = logits_like(operands.input, operands.linear_weight, settings.dtype)
    shard = settings.shard
    return shard.stand_ins(logits, operands.target, settings.options.dim)[0] if shard else logits
