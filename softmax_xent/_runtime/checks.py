"""Argument checks that the families share. Where torch raises too, the error's type is torch's."""

import functools
import operator
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from softmax_xent._C import have_storage
from softmax_xent._runtime import storage, torch_private
from softmax_xent._runtime.rows import MEAN, NONE, SUM
from softmax_xent._runtime.symbolic import as_tensor, is_known, shapes_match

FLOAT16_DTYPES = frozenset({torch.float16, torch.bfloat16})
FLOAT_DTYPES = FLOAT16_DTYPES | {torch.float32, torch.float64}
LABEL_DTYPES = frozenset(
    {torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.uint8, torch.uint16, torch.uint32, torch.uint64}
)
_REDUCTIONS = {"none": NONE, "mean": MEAN, "sum": SUM}

# A tensor's shape, dtype, device and layout.
Metadata = tuple[torch.Size, torch.dtype, torch.device, torch.layout]
_Result = TypeVar("_Result")


def cached(check: Callable[..., _Result]) -> Callable[..., _Result]:
    """Remembers the results of a pure check, whose arguments are immutable and hold no tensor.

    Checking again at every call would double the host time of a small one.
    """
    remembered = functools.lru_cache(maxsize=1024)(check)

    def cached_check(*arguments: Any) -> _Result:
        if not is_compiling():
            try:
                return remembered(*arguments)
            except TypeError:  # a symbolic size has no hash; a TypeError of the check recurs below
                pass
        return check(*arguments)

    return cached_check


def metadata(name: str, tensor: Tensor) -> Metadata:
    """Returns a tensor's `Metadata`. Every tensor argument is checked here before it is read."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a Tensor, not {type(tensor).__name__}")
    if tensor.is_nested:
        raise NotImplementedError(f"{name} must be a dense tensor, not a nested one")
    if not (is_compiling() or have_storage(tensor)):
        storage.check([name], [tensor])
    return tensor.shape, tensor.dtype, tensor.device, tensor.layout


def check_placement(name: str, tensor: Metadata, input_device: torch.device) -> None:
    *_, device, layout = tensor
    if layout is not torch.strided:
        raise NotImplementedError(f"{name} must be a dense tensor, not one of layout {layout}")
    if device != input_device:
        raise RuntimeError(f"{name} is on {device}, but input is on {input_device}")


def check_tensor(name: str, tensor: Tensor, input: Tensor) -> None:
    """Raises unless `tensor` is a dense tensor with its memory, on the device of `input`."""
    check_placement(name, metadata(name, tensor), input.device)


def check_float_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise NotImplementedError(f"{name} must be float16, bfloat16, float32 or float64: {dtype}")


def check_flags(**flags: object) -> None:
    for name, flag in flags.items():
        if type(flag) is not bool:
            raise TypeError(f"{name} must be a bool, not {type(flag).__name__}")


def check_ignore_index(ignore_index: int) -> None:
    if not -(2**63) <= ignore_index < 2**63:
        raise ValueError(f"ignore_index must fit in 64 bits, but got {ignore_index}")


def check_broadcast(name: str, own: Sequence[int], shape: Sequence[int], meaning: str) -> None:
    """Raises unless the shape `own` broadcasts to `shape`, which the error calls `meaning`."""
    sizes = zip(reversed(own), reversed(shape), strict=False)
    if len(own) > len(shape) or not all(
        is_known(a == 1) or shapes_match((a,), (b,)) for a, b in sizes
    ):
        raise RuntimeError(
            f"{name} has shape {list(own)}, which does not broadcast to {list(shape)}, {meaning}"
        )


def check_number(name: str, number: float | Tensor, input: Tensor) -> Tensor:
    """Returns a 0-d floating point tensor, on the input's device or on the CPU."""
    if not isinstance(number, Tensor):
        # A CPU tensor would keep a compiled graph from being captured.
        device = input.device if input.is_cuda and torch.compiler.is_compiling() else "cpu"
        return as_tensor(as_float(name, number), device)
    if number.requires_grad:
        raise TypeError(f"{name} gets no gradient, so it must not require one; detach it")
    if number.dim() != 0:
        raise ValueError(f"{name} must be a number or a 0-d tensor, not {list(number.shape)}")
    if number.is_complex():
        raise TypeError(f"{name} must be real, not {number.dtype}")
    metadata(name, number)
    if number.dtype not in FLOAT_DTYPES:
        number = number.to(torch.float32 if number.is_mps else torch.float64)
    return number if number.is_cpu else number.to(input.device)


def class_axis(dim: int | None, rank: int, name: str = "dim") -> int:
    """Returns `dim` counted from the front. None is torch's default."""
    if rank == 0:
        raise IndexError("input has no dimensions, so it has no class axis")
    if dim is None:
        return 1 if rank > 1 else 0
    if not -rank <= dim < rank:
        raise IndexError(f"{name} must be in [{-rank}, {rank - 1}] for this input, but got {dim}")
    return dim % rank


def under_autocast(device_type: str) -> bool:
    return device_type != "meta" and torch.is_autocast_enabled(device_type)


def as_integer(name: str, value: int) -> int:
    if type(value) is int or isinstance(value, torch.SymInt):  # `index` would fix a symbol's value
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    return operator.index(value)


def as_float(name: str, value: object) -> float:
    if isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad:
        return float(value)
    if isinstance(value, torch.SymInt):  # such as a size, under torch.export
        symbolic: Any = torch.sym_float(value)
        return symbolic  # type: ignore[no-any-return]
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(value)


def as_constant(name: str, value: object) -> float:
    """Like `as_float`, but refuses a tensor, since the caller might expect a gradient for it."""
    if isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Python number, not a Tensor: it gets no gradient")
    return value if type(value) is float else as_float(name, value)


def as_reduction(name: str) -> int:
    code = _REDUCTIONS.get(name) if type(name) is str else None
    # torch warns of a deprecated name, and raises for an unknown one.
    return torch_private.reduction_of_name(name) if code is None else code
