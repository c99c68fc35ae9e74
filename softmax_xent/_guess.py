"""The buffer in which forward writes the gradient for a guessed upstream value."""

import weakref

from torch import Tensor, empty_like
from torch._C._autograd import _top_saved_tensors_default_hooks


class Guess:
    """Holds a guessed gradient from forward until backward takes it, or the graph is dropped."""

    __slots__ = ("__weakref__", "grad")
    grad: Tensor


# One for each device, so that several heads or micro-batches never hold a buffer each.
_latest: dict[int, weakref.ref[Guess]] = {}


def under_saved_tensor_hooks() -> bool:
    return _top_saved_tensors_default_hooks(True) is not None


def reserve(input: Tensor) -> Guess | None:
    device = input.get_device()
    latest = _latest.get(device)
    # Checkpointing and offloading are there to free what a guess would hold.
    if (latest is not None and latest() is not None) or under_saved_tensor_hooks():
        return None
    guess = Guess()
    guess.grad = empty_like(input)
    _latest[device] = weakref.ref(guess)
    return guess
