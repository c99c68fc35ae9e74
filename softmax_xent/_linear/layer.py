"""A linear layer and a call's settings, once they have been checked."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from softmax_xent._runtime.shard import Shard


class Layer(NamedTuple):
    input: Tensor  # (*batch, H)
    weight: Tensor  # (C, *positions, H); only torch's K-dimensional form has positions
    bias: Tensor | None

    def without(self, padding: int) -> "Layer":
        """Returns the layer without its last `padding` classes."""
        input, weight, bias = self
        classes = weight.shape[0] - padding
        return Layer(input, weight[:classes], None if bias is None else bias[:classes])

    def logits(self, dtype: torch.dtype, counts: Tensor | None, padding: int = 0) -> Tensor:
        """Makes all the logits in torch operations. `counts` marks the tokens that count, since a
        NaN in another must not reach the weight."""
        input, weight, bias = self.without(padding) if padding else self
        input = input if counts is None else input.where(counts.unsqueeze(-1), 0)
        bias = None if bias is None else bias.flatten().to(dtype)
        flat = functional.linear(input.to(dtype), weight.flatten(0, -2).to(dtype), bias)
        return flat.reshape(*input.shape[:-1], *weight.shape[:-1])


class Budget(NamedTuple):
    """A soft `memory_limit`. It can only lower the default workspace, and a call exceeds it rather
    than slow down too much. Forward keeps no tile, since another model may run before backward."""

    size: int  # in bytes


class Settings(NamedTuple):
    dtype: torch.dtype  # of the GEMMs' operands
    memory_limit: int | None
    skip_ignored: bool
    options: Any  # the loss's options
    shard: Shard | None = None
    fp8_backward: bool = False
    padding: int = 0  # how many of the weight's last classes do not count
    # The weight's `grad_dtype`, if that is wider than the weight.
    grad_dtype: torch.dtype | None = None
    main_grad_of: Any = None  # the weight itself, if its gradient is added to its `main_grad`
    reduce_input_grad: bool = True  # whether to all-reduce the input's gradient over the shards
    budget: int | None = None


def logits_like(input: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a stand-in with the logits' shape, dtype and device, which takes no memory."""
    shape = *input.shape[:-1], *weight.shape[:-1]
    return torch.empty((), dtype=dtype, device=input.device).expand(shape)
