"""Refuses a tensor whose storage is too small for it, as FSDP leaves a parameter that it has freed.

torch's own operations read such a tensor without a check. So `checks.metadata` checks a function's
arguments, and `Op` checks what an operator or a backward pass is given.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.compiler import is_compiling
from torch.func import debug_unwrap

from softmax_xent._C import have_storage
from softmax_xent._runtime import torch_private


def check(
    names: Sequence[str], tensors: Sequence[Tensor | None], upstreams: Sequence[Tensor | None] = ()
) -> None:
    """Raises a RuntimeError that names the first such tensor."""
    if is_compiling() or have_storage(*tensors, *upstreams):
        return
    for name, tensor in *zip(names, tensors, strict=False), *(("upstream", t) for t in upstreams):
        if tensor is not None:
            _check(name, debug_unwrap(tensor))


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
