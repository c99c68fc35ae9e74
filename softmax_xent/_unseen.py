"""Hands buffers from a compiled graph's forward to its backward, out of the compiler's sight.

Inductor copies a saved tensor that backward writes to. So such a buffer is tied to the memory of a
small tensor that the graph does save, and is freed with that. Backward must be able to do without.
"""

from typing import Any

from torch import Tensor, cuda


def is_allowed(device_of: Tensor) -> bool:
    # A compiler's CUDA graphs must see all that they allocate, and never run on the default stream.
    device = device_of.device
    return not device_of.is_cuda or cuda.current_stream(device) == cuda.default_stream(device)


def identity(input: Tensor) -> tuple[object, ...]:
    return input.data_ptr(), input.shape, input.stride(), input.dtype


def tie(saved: Tensor, buffers: object, call: object) -> None:
    vars(saved.untyped_storage())["unseen"] = buffers, call


def untie(saved: Tensor, call: object) -> Any:
    """Returns the buffers, if they are there and were tied for an equal `call`."""
    buffers, own_call = vars(saved.untyped_storage()).pop("unseen", (None, None))
    return buffers if own_call == call else None
