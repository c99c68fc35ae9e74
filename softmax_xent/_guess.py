"""The buffer in which forward writes the gradient for a guessed upstream value."""

import weakref

from torch import Tensor, cuda, empty_like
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


# Inductor copies a saved tensor that backward writes to. So in a compiled graph the buffer stays
# out of its sight, tied to the memory of the state that it does save, and is freed with that.


def reserve_unseen(input: Tensor) -> Guess | None:
    # A compiler's CUDA graphs must see all that they allocate, and never run on the default stream.
    if input.is_cuda and cuda.current_stream(input.device) != cuda.default_stream(input.device):
        return None
    return reserve(input)


def _identity(input: Tensor) -> tuple[object, ...]:
    return input.data_ptr(), input.shape, input.stride(), input.dtype


def tie_to(state: Tensor, guess: Guess, input: Tensor) -> None:
    vars(state.untyped_storage())["guess"] = guess, len(state), _identity(input)


def untie_from(state: Tensor, input: Tensor) -> tuple[Tensor, Tensor] | None:
    """Returns the whole state and the guessed gradient, if they are there and are this input's."""
    guess, length, identity = vars(state.untyped_storage()).pop("guess", (None, 0, None))
    return (state.as_strided((length,), (1,)), guess.grad) if identity == _identity(input) else None
