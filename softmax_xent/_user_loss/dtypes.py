"""The dtype that torch would give each value of a user's function.

The kernel computes everything in one float type. For floats that is only more precise than torch.
But it could change the results of comparisons, bools and integers.
"""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch

from softmax_xent._runtime.rows import promoted
from softmax_xent._user_loss.recording import NeedsTorch

COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne"
# Integers below this are exact in float32, and far from those that float32 has to round.
_SMALL = 2**20
# These return one of their arguments or a small constant, so they cannot overflow.
_CHOICES = (
    "where",
    "clamp",
    "clamp_min",
    "clamp_max",
    "maximum",
    "minimum",
    "relu",
    "detach",
    "sign",
)
_ON_INTEGERS = *_CHOICES, "add", "sub", "mul", "neg", "abs", "pow", "square"

_INTEGERS = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
_OF_INTEGERS = {(a, b): torch.promote_types(a, b) for a in _INTEGERS for b in _INTEGERS}

# torch's promotion ranks. A value of a later rank changes the dtype only if it is of a higher
# category, such as a float beside an integer.
TENSOR, SCALAR_TENSOR, NUMBER = range(3)


class Kind(NamedTuple):
    dtype: torch.dtype
    rank: int
    bound: float = math.inf  # the largest magnitude that an integer can have
    is_stored: bool = False  # whether the kernel's value equals torch's exactly


def of_tensor(dtype: torch.dtype, is_scalar: bool) -> Kind:
    bound = 1 if dtype is torch.bool else 2 ** (8 * dtype.itemsize)
    return Kind(dtype, SCALAR_TENSOR if is_scalar else TENSOR, bound, True)


def class_of(number: Any) -> Any:
    """Returns all that a number's Kind depends on: None for a float, and an integer's range."""
    if type(number) is float:
        return None
    if number is None or isinstance(number, (bool, str)):
        return repr(number)
    if not isinstance(number, (int, Integral, torch.SymInt)):
        return None if isinstance(number, (float, Real, torch.SymFloat)) else type(number).__name__
    integer: Any = number
    if 0 <= integer < 256:
        return 127 if integer < 128 else 255
    return _SMALL if -_SMALL <= integer <= _SMALL else 2**63


def of_number(number_class: int | str | None) -> Kind:
    if isinstance(number_class, str):
        return Kind(torch.bool, NUMBER, 1, True)
    return Kind(torch.int64, NUMBER, number_class) if number_class else Kind(torch.float32, NUMBER)


def common_dtype(kinds: Sequence[Kind]) -> torch.dtype:
    first, *others = sorted(kinds, key=lambda kind: kind.rank)
    dtype, rank = first.dtype, first.rank
    for kind in others:
        if kind.rank == rank or _category(kind.dtype) > _category(dtype):
            dtype, rank = _promoted(dtype, kind.dtype), kind.rank
    return dtype


def _promoted(dtype: torch.dtype, other: torch.dtype) -> torch.dtype:
    """Like `torch.promote_types`. Export would record that call, on which torch.compile fails."""
    if dtype.is_floating_point or other.is_floating_point:
        return promoted(dtype, other) if dtype.is_floating_point else promoted(other, dtype)
    if dtype is other:
        return dtype
    return _OF_INTEGERS.get((dtype, other)) or torch.promote_types(dtype, other)  # which raises


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype is not torch.bool)


def of_result(name: str, kinds: Sequence[Kind]) -> Kind:
    """Returns the Kind of an operation's result. Raises NeedsTorch if floats would not give what
    torch's integers do."""
    rank = min(kind.rank for kind in kinds)
    kinds = kinds[1:] if name == "where" else kinds
    dtype, is_bitwise = common_dtype(kinds), name.startswith("bitwise")
    if dtype is torch.bool and rank == NUMBER and name in (*_ON_INTEGERS, "bitwise_not"):
        dtype = torch.int64  # in Python, bools add as integers
    if _category(dtype) == 1 and (is_bitwise or name in (*_ON_INTEGERS, *COMPARISONS)):
        _check_integers(name, kinds, dtype, rank)
    if is_bitwise or name.startswith("logical") or name in COMPARISONS:
        return Kind(torch.bool, rank, 1, True)
    if dtype.is_floating_point:
        keeps_bits = name in (*_CHOICES, "neg", "abs")
        is_stored = keeps_bits and all(k.is_stored and k.dtype is dtype for k in kinds)
        return Kind(dtype, rank, is_stored=is_stored)
    if name not in _ON_INTEGERS or (dtype is torch.bool and name in ("sub", "neg")):
        return Kind(torch.float32, rank)  # torch has no difference of bools, and ours is 0 or ±1
    bounds = [kind.bound for kind in kinds]
    bound = max(bounds) if name in _CHOICES else sum(bounds) if name != "mul" else math.prod(bounds)
    return Kind(dtype, rank, 1 if dtype is torch.bool else math.inf if name == "pow" else bound)


def _check_integers(name: str, kinds: Sequence[Kind], dtype: torch.dtype, rank: int) -> None:
    if name.startswith("bitwise"):
        raise NeedsTorch(f"uses {name} on integers")
    # Python computes operations on numbers alone, so they need no check.
    if rank == NUMBER:
        return
    may_wrap = name in ("pow", "square") or (
        name not in (*_CHOICES, *COMPARISONS) and dtype is not torch.int64
    )
    largest_number = min(torch.iinfo(dtype).max, _SMALL)
    if may_wrap or any(k.rank == NUMBER and k.bound > largest_number for k in kinds):
        raise NeedsTorch(f"uses {name} on {dtype}, in which it could wrap around or need all bits")
    if sum(kind.bound > _SMALL for kind in kinds) > 1:
        raise NeedsTorch(f"uses {name} on two tensors of integers, which floats cannot hold")


def to_round(name: str, kinds: Sequence[Kind]) -> list[torch.dtype | None]:
    """Returns the dtype to which torch would round each side of a comparison, where that matters.

    A sentinel such as −999 was rounded when it was stored in a 16-bit tensor, so the number must be
    rounded too. Computed values are compared at the kernel's precision.
    """
    dtype = common_dtype(kinds)
    if not dtype.is_floating_point or all(kind.rank == NUMBER for kind in kinds):
        return [None, None]
    is_exact = [k.dtype is torch.bool or (k.is_stored and k.dtype is dtype) for k in kinds]
    is_computed = [k.rank != NUMBER and k.dtype is dtype and not k.is_stored for k in kinds]
    if name not in ("eq", "ne") and any(is_computed):
        return [None, None]
    return [None if exact else dtype for exact in is_exact]
