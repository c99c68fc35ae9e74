"""Which tensors share memory, judged from their addresses and strides."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    """Returns (stride in bytes, size) for each axis longer than 1, smallest stride first."""
    axes = zip(tensor.stride(), tensor.shape, strict=True)
    return sorted((stride * tensor.itemsize, size) for stride, size in axes if size > 1)


def merged_rank(tensors: Sequence[Tensor | None]) -> int:
    """Counts the axes that tensors of one shape keep once `make_row_layout` has merged them."""
    given = [tensor for tensor in tensors if tensor is not None]
    strides = zip(*(tensor.stride() for tensor in given), strict=True)
    axes = sorted(axis for axis in zip(strides, given[0].shape, strict=True) if axis[1] > 1)
    return 1 + sum(
        outer != tuple(size * stride for stride in inner)
        for (inner, size), (outer, _) in pairwise(axes)
    )


def may_overlap_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    span = tensor.itemsize
    for stride, size in _steps(tensor):
        if stride < span:
            return True
        span += stride * (size - 1)
    return False


def is_same_view(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape and dtype have every element at the same address."""
    axes = zip(a.shape, a.stride(), b.stride(), strict=True)
    return a.data_ptr() == b.data_ptr() and all(size < 2 or x == y for size, x, y in axes)


def may_overlap(a: Tensor, b: Tensor) -> bool:
    if a.device != b.device or a.numel() == 0 or b.numel() == 0:
        return False
    a_steps, b_steps = _steps(a), _steps(b)

    def span(tensor: Tensor, steps: list[tuple[int, int]]) -> int:
        return tensor.itemsize + sum(stride * (size - 1) for stride, size in steps)

    gap = b.data_ptr() - a.data_ptr()
    if gap >= span(a, a_steps) or -gap >= span(b, b_steps):
        return False
    # Interleaved views, such as two column ranges of a matrix, overlap in their address ranges.
    # They are still disjoint if their offsets differ modulo a stride.
    for period in {stride for stride, _ in a_steps + b_steps if stride}:
        a_span = span(a, [step for step in a_steps if step[0] % period])
        b_span = span(b, [step for step in b_steps if step[0] % period])
        if a_span <= gap % period <= period - b_span:
            return False
    return True
