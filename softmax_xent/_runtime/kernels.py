"""What every call into `_C` shares. Its kernel functions take only keywords."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._runtime import paths, torch_private

GRADIENT_KEYWORDS = "output", "second_output", "third_output", "fourth_output"
_OUTPUTS = "loss", *GRADIENT_KEYWORDS  # what a kernel may write, in the layout that it is given


def before_cuda_call(takes_labels: bool) -> None:
    """Raises if the CUDA kernels were not built. With `takes_labels`, it also raises the IndexError
    of an earlier call's bad label, unless a graph is being captured."""
    if _C.CUDA_BUILD is None:
        raise RuntimeError(
            "input is a CUDA tensor, but softmax_xent was built without its CUDA kernels. Leave "
            "SOFTMAX_XENT_CPU_ONLY unset, and rebuild it on this machine, where pip will fetch any "
            "missing nvcc. From its source folder: pip install --force-reinstall --no-deps ."
        )
    # A capture would record the report's reset in its graph. The report stays for a later call.
    if takes_labels and _C.has_bad_label() and not torch.cuda.is_current_stream_capturing():
        _C.raise_bad_label(False)


def for_shape(function: Callable[..., None], shape: Sequence[int]) -> Callable[..., None]:
    """Returns a kernel function, or one that copies its tensors if the input has too many axes."""
    if len(shape) <= _C.MAX_STRIDED_RANK:
        return function
    return lambda **fields: run_on_copies(Tensor.contiguous, function, fields)


def _run_materialized(name: str, /, **fields: Any) -> None:
    """A kernel function calls this when a tensor's values are not in its memory."""
    tensors = {name: value for name, value in fields.items() if isinstance(value, Tensor)}
    if any(map(torch_private.is_fake, tensors.values())):
        return  # the outputs have no values either
    if not any(map(_is_lazy, tensors.values())):
        raise RuntimeError(f"one of {', '.join(tensors)} has no memory, or too little")
    run_on_copies(lambda t: t.clone() if _is_lazy(t) else t, getattr(_C, name), fields)


def _is_lazy(tensor: Tensor) -> bool:
    return tensor.is_neg() or torch_private.is_zero_tensor(tensor)


def run_on_copies(
    copy: Callable[[Tensor], Tensor], function: Callable[..., None], fields: dict[str, Any]
) -> None:
    tensors = {name: value for name, value in fields.items() if isinstance(value, Tensor)}
    copies = {name: copy(tensor) for name, tensor in tensors.items()}
    function(**fields | copies)
    for name in _OUTPUTS:
        if copies.get(name) is not tensors.get(name):
            tensors[name].copy_(copies[name])


_C.connect(
    torch_private.new_tensor_handle, torch_private.has_storage, paths.PLAIN_TYPES, _run_materialized
)
