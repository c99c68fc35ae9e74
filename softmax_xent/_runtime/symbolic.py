"""Numbers and sizes that a compiler knows only as symbols.

A plain comparison of a size that depends on data, as after `x[mask]`, cannot be compiled. The
imports are within the functions, since sympy is slow to load and an eager call needs none of it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from softmax_xent._runtime.torch_private import assert_in_graph


def is_symbolic(number: float) -> bool:
    """Whether the compiler has seen this number change, and will pass it in at run time."""
    if not is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(number)


def as_tensor(number: float, device: torch.device | str) -> Tensor:
    """Returns a 0-d float64 tensor. Multiplying a tensor keeps a symbolic number symbolic."""
    if is_symbolic(number):
        return torch.ones((), dtype=torch.float64, device=device) * number
    return torch.scalar_tensor(number, dtype=torch.float64, device=device)


def is_known(condition: bool) -> bool:
    """Returns `condition`, or False if it depends on data."""
    if not is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def shapes_match(shape: Sequence[int], expected: Sequence[int]) -> bool:
    """Sizes that depend on data count as equal, and the graph checks that at run time."""
    if not is_compiling():
        return shape == expected
    pairs = list(zip(shape, expected, strict=False))
    if len(shape) != len(expected) or any(is_known(own != wanted) for own, wanted in pairs):
        return False
    for own, wanted in pairs:
        assert_in_graph(own == wanted)
    return True
