"""What the passes of every pointwise loss share, those that users write included."""

from typing import Any

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._runtime import guess, kernels, memory
from softmax_xent._runtime.rows import NONE, accumulator


def new_state(input: Tensor) -> Tensor:
    return input.new_empty_strided((_C.state_doubles(input.numel()),), (1,), dtype=torch.float64)


def new_loss(input: Tensor, reduction: int, dtype: torch.dtype) -> Tensor:
    if reduction == NONE:
        return torch.empty_like(input, dtype=dtype)
    return input.new_empty_strided((), (), dtype=dtype)


def forward_pass(guessed: guess.Guess | None) -> tuple[int, Tensor | None]:
    """Returns the pass, and the buffer for the input's gradient if it writes one."""
    grad = None if guessed is None else guessed.grad
    return _C.Pass.LOSS if grad is None else _C.Pass.LOSS_AND_GUESS, grad


def backward_pass(guessed: guess.Guess | None, tensor: Tensor) -> tuple[int, Tensor]:
    """Returns the pass, and the buffer for the gradient of `tensor`."""
    if guessed is None or (grad := guessed.take()) is None:
        return _C.Pass.GRADIENT, torch.empty_like(tensor)
    return _C.Pass.GRADIENT_UNLESS_GUESSED, grad


def fold_upstream(upstream: Tensor, weight: Tensor | None, input: Tensor) -> Tensor:
    """Returns upstream·weight. An unreduced loss has the gradient of a sum with that weight."""
    return upstream if weight is None else upstream.to(accumulator(input.dtype)) * weight


def broadcast(weight: Tensor | None, input: Tensor) -> Tensor | None:
    return None if weight is None else weight.expand(input.shape)


def run(settings: _C.Settings, which_pass: int, **fields: Any) -> None:
    """`_C.pointwise`, which copies the tensors if their strides leave too many axes."""
    if (rank := fields["input"].dim()) >= _C.MAX_STRIDED_RANK:
        arrays = [t for t in fields.values() if t is not None and t.dim() == rank]
        if memory.merged_rank(arrays) >= _C.MAX_STRIDED_RANK:
            fields |= {"settings": settings, "which_pass": which_pass}
            return kernels.run_on_copies(Tensor.contiguous, _C.pointwise, fields)
    _C.pointwise(settings=settings, which_pass=which_pass, **fields)
