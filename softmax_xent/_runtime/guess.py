"""The buffer in which forward writes the gradient for a guessed upstream value.

Only one large buffer on each device may wait for its backward, so that several heads or
micro-batches do not hold one each. A call without a buffer reads the logits again in backward.
"""

import weakref

from torch import Tensor, empty_like

# Smaller buffers are always granted, and do not block a later call.
LARGE_BYTES = 16 << 20
# A waiting buffer does not block a call whose own is this many times as large.
_MUCH_LARGER = 4


class Guess:
    """One call's claim on a buffer. It lasts until backward takes it, or the graph is dropped."""

    __slots__ = ("__weakref__", "_holder", "_is_abandoned", "grad")

    def __init__(self, grad: Tensor | None, holder: "weakref.ref[Guess] | None" = None) -> None:
        self.grad = grad
        self._holder = holder  # the call that had the buffer, if this one got none
        self._is_abandoned = False

    def take(self) -> Tensor | None:
        """Hands the buffer over, since autograd clones a gradient that has other references."""
        if self._holder is not None and (holder := self._holder()) is not None:
            # This later loss is being differentiated before the holder. If the holder has still not
            # run backward by the next call, it was probably kept only for its value.
            holder._is_abandoned = True
        grad, self.grad = self.grad, None
        return grad


_holders: dict[int, weakref.ref[Guess]] = {}  # by device index


def reserve(input: Tensor) -> Guess:
    """Returns a Guess whose `grad` is a buffer like `input`, or None if another call has it."""
    size = input.nbytes
    if size < LARGE_BYTES:
        return Guess(empty_like(input))
    device = input.get_device()
    reference = _holders.get(device)
    holder = None if reference is None else reference()
    if holder is not None and holder._is_abandoned:
        holder.grad = None
    held = None if holder is None else holder.grad
    if held is not None and held.nbytes * _MUCH_LARGER > size:
        return Guess(None, reference)
    guess = Guess(empty_like(input))
    _holders[device] = weakref.ref(guess)
    return guess
