"""Passes buffers from a compiled graph's forward to its backward, out of the compiler's sight.

Inductor copies a saved tensor that backward writes to. So such a buffer is not saved. It is stashed
on the storage of the small state tensor that the graph does save, and is freed with that. A
compiler may copy or recompute the state, so backward must also work without the stash.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, cuda

_ATTRIBUTE = "softmax_xent_stash"
_PACK_BYTES = 16


def is_allowed(input: Tensor) -> bool:
    """Whether a stash is safe. It is not under `mode="reduce-overhead"`, whose CUDA graphs must see
    all allocations. Those never run on the default stream, which is how this tells."""
    device = input.device
    return not input.is_cuda or cuda.current_stream(device) == cuda.default_stream(device)


def put(state: Tensor, saved: object, input: Tensor, needs: Sequence[bool]) -> None:
    # Store only the state's length. The tensor itself would keep its own storage alive.
    vars(state.untyped_storage())[_ATTRIBUTE] = saved, len(state), _key(input, needs)


def take(state: Tensor | None, input: Tensor, needs: Sequence[bool]) -> tuple[Tensor | None, Any]:
    """Returns the whole state and what was stashed on it, or else `state` and None."""
    if state is not None:
        saved, length, key = vars(state.untyped_storage()).pop(_ATTRIBUTE, (None, 0, None))
        if key == _key(input, needs):
            return state.as_strided((length,), (1,)), saved
    return state, None


def _key(input: Tensor, needs: Sequence[bool]) -> object:
    """Returns what the kernel's plan depends on. That leaves out the input's address, since
    backward may get a copy."""
    return input.shape, input.stride(), input.dtype, input.data_ptr() % _PACK_BYTES, tuple(needs)
