"""When forward writes the gradient for a guessed upstream value, and who holds it meanwhile."""

import weakref

import torch
from torch import Tensor

from softmax_xent import _C, _kernels
from softmax_xent._options import Options


class Guess:
    """Holds a guessed gradient from forward until backward takes it, or the graph is dropped."""

    __slots__ = ("__weakref__", "grad")
    grad: Tensor


# One for each device, so that several heads or micro-batches never hold a buffer each.
_latest: dict[int, weakref.ref[Guess]] = {}


def pays(input: Tensor, target: Tensor, options: Options) -> bool:
    """It depends on the problem alone, so the loss's bits never depend on the guess."""
    return (
        _kernels.count_rows(input, target, options) <= _C.GUESS_UP_TO_ROWS
        or input.nbytes >= _C.GUESS_FROM_BYTES
        or input.is_cpu
    )


def under_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def reserve(input: Tensor) -> Guess | None:
    device = input.get_device()
    latest = _latest.get(device)
    # Checkpointing and offloading are there to free what a guess would hold.
    if (latest is not None and latest() is not None) or under_saved_tensor_hooks():
        return None
    guess = Guess()
    guess.grad = torch.empty_like(input)
    _latest[device] = weakref.ref(guess)
    return guess
