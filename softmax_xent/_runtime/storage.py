"""Refuses a tensor whose storage is too small for it, as FSDP leaves a parameter that it has freed.

torch's own operations read such a tensor without a check. `csrc/binding/describer.h` makes the
same check, so the quickest paths leave it out for tensors that go straight to a kernel.
"""

from collections.abc import Iterable

from torch import Tensor
from torch.compiler import is_compiling
from torch.func import debug_unwrap

from softmax_xent._runtime import torch_private


def check(**tensors: Tensor | None) -> None:
    """Raises a RuntimeError that names the first such tensor by its keyword."""
    if is_compiling():
        return
    for name, tensor in tensors.items():
        if tensor is not None:
            _check(name, debug_unwrap(tensor))


def check_upstreams(upstreams: Iterable[Tensor | None]) -> None:
    for upstream in upstreams:
        check(upstream=upstream)


def _check(name: str, tensor: Tensor) -> None:
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        if hasattr(tensor, "__tensor_flatten__"):  # a wrapper, such as a DTensor
            for part in (getattr(tensor, field) for field in tensor.__tensor_flatten__()[0]):
                if isinstance(part, Tensor):
                    _check(name, part)
        return
    if not (tensor.is_cuda or tensor.is_cpu) or not torch_private.has_storage(tensor):
        return
    extent = tensor.numel()
    if extent and not tensor.is_contiguous():
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        extent = 1 + sum((size - 1) * stride for size, stride in axes)
    needed = (tensor.storage_offset() + extent) * tensor.itemsize
    held = tensor.untyped_storage().nbytes()
    if extent and held < needed and not torch_private.is_zero_tensor(tensor):
        raise RuntimeError(
            f"{name} needs {needed} bytes of storage, but has {held}: it has been freed or shrunk"
        )
