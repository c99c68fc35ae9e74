"""Chooses the tiles: a pure function of the sizes. Its figures were measured on an H100."""

import bisect
import functools
import math
import warnings
from collections.abc import Callable, Iterator

from softmax_xent import _C
from softmax_xent._linear.cublas import scratch_bytes
from softmax_xent._linear.sizes import ALIGNMENT, Sizes
from softmax_xent._linear.sums import Sums
from softmax_xent._linear.tiles import Tiles
from softmax_xent._linear.tiling import Tiling

# With this many rows in a tile, the GEMM hides the memory traffic of the float32 weight
# gradient.
_GPU_TILE_ROWS = 4096
_CPU_TILE_ROWS = 1024
# A loss that holds a second tile takes this many sixteenths of those rows. With 8, it is 3% slower.
_SIXTEENTHS_OF_TWO_TILES = 11
# With few classes a tile takes more rows, or launches would take longer than the GEMMs.
_SMALLEST_GPU_TILE_BYTES = 256 << 20
_SMALLEST_CPU_TILE_BYTES = 128 << 20
# With no memory_limit, the workspace is at most the GPU's memory divided by this.
_PARTS_OF_A_GPU = 16

# If a tile's side is this short, reading and writing the float32 sums takes as long as one GEMM.
_BREAK_EVEN_SIDE = 512

# A tile's side is a multiple of the first of these that fits, so that the GEMMs waste no work.
_ROW_MULTIPLES = 256, 128, ALIGNMENT, 1
_CLASS_MULTIPLES = 768, 128, ALIGNMENT, 1

# Fixed costs, in multiply-adds of a GEMM: the host's time for a tile, and the loss's for a logit.
_GPU_TILE_OVERHEAD = 1 << 37
_CPU_TILE_OVERHEAD = 1 << 26
_LOGIT_OVERHEAD = 64
# A memory_limit is worth using if a call's estimated time grows by no more than this factor.
_WORST_SLOWDOWN = 3


def cost(tiling: Tiling) -> float:
    """The GPU's time, in units of one GEMM of the whole problem."""
    gemms, rows, classes = 3.0, tiling.rows, tiling.classes
    if tiling.keeps_first_tile:  # backward makes all the others again
        gemms += 1 - rows * classes / max(tiling.kept * tiling.sizes.classes, 1)
    return gemms + _BREAK_EVEN_SIDE * ((rows < tiling.kept) / rows + tiling.is_sliced / classes)


def estimated_time(tiling: Tiling) -> float:
    """Returns the time in multiply-adds. A call's fixed cost is about that of two more tiles."""
    sizes = tiling.sizes
    tiles = math.ceil(tiling.kept / tiling.rows) * math.ceil(sizes.classes / tiling.classes)
    logits = tiling.kept * sizes.classes * sizes.positions
    overhead = _GPU_TILE_OVERHEAD if sizes.gpu_bytes else _CPU_TILE_OVERHEAD
    return max(cost(tiling) * logits * (sizes.hidden + _LOGIT_OVERHEAD), (tiles + 2) * overhead)


def workspace(tiling: Tiling) -> int:
    """Returns a bound on the bytes that either pass allocates, as `memory_limit` counts
    them."""
    sizes = tiling.sizes
    total = sum(part.workspace(tiling) for part in (Tiles, Sums, sizes.gemm, sizes.demands))
    if not sizes.gpu_bytes:
        return total
    longest = max(tiling.padded_rows, tiling.most_width, sizes.padded_hidden)
    total += scratch_bytes(longest) * sizes.pads
    rows = 2 * sizes.tokens + sizes.classes * sizes.positions
    gradients = rows * sizes.padded_hidden * max(sizes.dtype.itemsize, 4) * tiling.needs_gradient
    return with_allocator_rounding(total, gradients)


def with_allocator_rounding(total: int, gradients: int) -> int:
    """Adds the allocator's overhead. On a GPU it rounds each tensor up to 512 bytes, and may add up
    to 1 MiB to a large one."""
    return total + (32 << 10) + min((total + gradients) >> 20, 8) * (1 << 20)


def check_limit(sizes: Sizes, limit: int) -> None:
    """Raises if no tile fits. It counts all tokens, so that the labels cannot change the result."""
    if limit < _least_limit(sizes):
        refuse_limit(limit, _worthwhile_limit(sizes, _least_limit(sizes)))


def refuse_limit(limit: int, enough: int) -> None:
    raise ValueError(
        f"memory_limit is {limit} bytes, which is too few for this call; give it at least {enough}"
    )


def warn_if_slow(sizes: Sizes, limit: int) -> None:
    if not _is_worthwhile(sizes, limit):
        warnings.warn(
            f"memory_limit is {limit} bytes, which leaves tiles so small that this call will take "
            f"several times as long, or more; give it at least {_worthwhile_limit(sizes, limit)}",
            stacklevel=1,
        )


def _with_copies(sizes: Sizes) -> Sizes:
    """Counts the copy of the input that a call makes if it skips rows."""
    return sizes._replace(copies_input=sizes.copies_input or sizes.may_skip)


@functools.lru_cache(maxsize=256)
def _least_limit(sizes: Sizes) -> int:
    tokens, classes = max(sizes.tokens, 1), max(sizes.classes, 1)
    sizes = _with_copies(sizes)
    shapes = (1, min(_class_multiples(sizes)[-1], classes)), (1, classes), (tokens, classes)
    least = min(workspace(Tiling(sizes, tokens, *shape)) for shape in shapes)
    # FP8's backward may fall back to the usual backend, so that must fit too.
    return least if sizes.gemm.replaces is None else max(least, _least_limit(_on_replaced(sizes)))


def _on_replaced(sizes: Sizes) -> Sizes:
    return sizes._replace(gemm=sizes.gemm.replaces, tile_dtype=sizes.dtype)


@functools.lru_cache(maxsize=256)
def _is_worthwhile(sizes: Sizes, limit: int) -> bool:
    limited, free = (choose(_with_copies(sizes), sizes.tokens, own) for own in (limit, None))
    return estimated_time(limited) <= _WORST_SLOWDOWN * estimated_time(free)


@functools.lru_cache(maxsize=256)
def _worthwhile_limit(sizes: Sizes, least: int) -> int:
    """Returns the first limit from `least` on that is worth using."""
    limits = range(least, max(least, workspace(choose(_with_copies(sizes), sizes.tokens, None))))
    return least + bisect.bisect_left(limits, True, key=functools.partial(_is_worthwhile, sizes))


@functools.lru_cache(maxsize=256)
def choose(sizes: Sizes, kept: int, limit: int | None) -> Tiling:
    whole = Tiling(sizes, kept, max(kept, 1), max(sizes.classes, 1))
    if limit is not None:
        return min(_largest_within(limit, whole), key=estimated_time)
    usual, limit = _usual(whole), sizes.gpu_bytes // _PARTS_OF_A_GPU
    if sizes.gemm.replaces is not None:
        limit = max(workspace(choose(_on_replaced(sizes), kept, None)), _SMALLEST_GPU_TILE_BYTES)
    if sizes.budget is not None:
        limit = min(limit or sizes.budget, sizes.budget)
    if sizes.gemm.replaces is None and (not limit or workspace(usual) <= limit):
        return usual
    fitting = min(_largest_within(limit, whole), key=estimated_time, default=usual)
    return fitting if estimated_time(fitting) <= _WORST_SLOWDOWN * estimated_time(usual) else usual


def _usual(whole: Tiling) -> Tiling:
    """Returns the cheapest tiling that fits in the memory of the usual number of whole rows."""
    sizes = whole.sizes
    row_bytes = max(whole.classes * sizes.positions * sizes.tile_dtype.itemsize, 1)
    rows = _GPU_TILE_ROWS if sizes.gpu_bytes else _CPU_TILE_ROWS
    rows = rows * _SIXTEENTHS_OF_TWO_TILES // 16 if sizes.demands.has_second_tile else rows
    least_bytes = _SMALLEST_GPU_TILE_BYTES if sizes.gpu_bytes else _SMALLEST_CPU_TILE_BYTES
    rows = max(rows, _round_down(least_bytes // row_bytes, _ROW_MULTIPLES))
    usual = Tiling(sizes, whole.kept, min(rows, whole.rows), whole.classes)
    # One tile needs no float32 weight gradient, so it can have more rows in the same memory.
    if workspace(whole) + whole.reused_bytes <= workspace(usual) + usual.reused_bytes:
        return whole
    if not usual.keeps_first_tile:
        return usual
    # Tiling by classes needs no float32 weight gradient either, so more logits fit, and backward
    # recomputes fewer.
    return min([usual, *_widest_within(workspace(usual), whole, whole.rows)], key=cost)


def _largest_within(limit: int, whole: Tiling) -> Iterator[Tiling]:
    """Yields the largest tiling of whole rows, and the widest slices for some numbers of rows."""

    def with_rows(rows: int) -> Tiling:
        return Tiling(whole.sizes, whole.kept, rows, whole.classes)

    if workspace(whole) <= limit:
        yield whole
        return
    yield from _longest(whole.rows - 1, with_rows, limit, _ROW_MULTIPLES)
    for halvings in range(whole.rows.bit_length() + 1):
        yield from _widest_within(limit, whole, -(-whole.rows >> halvings))


def _widest_within(limit: int, whole: Tiling, rows: int) -> list[Tiling]:
    with_classes = functools.partial(Tiling, whole.sizes, whole.kept, rows)
    return _longest(whole.classes - 1, with_classes, limit, _class_multiples(whole.sizes))


def _class_multiples(sizes: Sizes) -> tuple[int, ...]:
    if sizes.demands.needs_whole_rows:
        return (max(sizes.classes, 1),)
    is_in_groups = sizes.gemm.is_fused and sizes.demands.is_exact
    return (_C.GEMM_GROUP_CLASSES,) if is_in_groups else _CLASS_MULTIPLES


def _longest(
    most: int, with_side: Callable[[int], Tiling], limit: int, multiples: tuple[int, ...]
) -> list[Tiling]:
    """Returns the tiling with the longest side that fits, if any does."""
    side = bisect.bisect(range(1, most + 1), limit, key=lambda n: workspace(with_side(n)))
    side = _round_down(side, multiples)
    return [with_side(side)] if side else []


def _round_down(side: int, multiples: tuple[int, ...]) -> int:
    return next((side - side % step for step in multiples if side >= step), 0)
