"""How the logits are cut into tiles. A pure function of sizes, with every tuning number.

The figures in the comments were measured on an H100.
"""

import bisect
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from softmax_xent import _C
from softmax_xent._linear import prescale
from softmax_xent._linear.sizes import ALIGNMENT, PITCH_MULTIPLE, WIDE, Sizes
from softmax_xent._linear.torch_gemm import safe_multiple, scratch_bytes
from softmax_xent._runtime.rows import accumulator

# With this many rows in a tile, adding to the float32 weight gradient hides behind its GEMM.
_GPU_TILE_ROWS = 4096
_CPU_TILE_ROWS = 1024
# A divergence holds a tile of each model, so it takes this many sixteenths of those rows. With 8,
# the same call is 3% slower.
_DIVERGENCE_SIXTEENTHS = 11
# With few classes a tile takes more rows, or launches would take longer than the GEMMs.
_SMALLEST_GPU_TILE_BYTES = 256 << 20
_SMALLEST_CPU_TILE_BYTES = 128 << 20

# A tile's side of this length makes the traffic of its float32 sums cost as much as one GEMM.
_BREAK_EVEN_SIDE = 512

# A side is a multiple of the first of these that fits, so that the GEMMs' own tiles are full.
_ROW_MULTIPLES = 256, 128, ALIGNMENT, 1
_CLASS_MULTIPLES = 768, 128, ALIGNMENT, 1

# The host's time for one tile, and the loss's for one logit, as multiply-adds of a GEMM.
_GPU_TILE_OVERHEAD = 1 << 37
_CPU_TILE_OVERHEAD = 1 << 26
_LOGIT_OVERHEAD = 64
# A memory_limit is worth using if a call's estimated time grows by no more than this factor.
_WORST_SLOWDOWN = 3


@dataclass(frozen=True)
class Tiling:
    """Tiles come one range of classes after another, and the first is the largest."""

    sizes: Sizes
    kept: int  # the tokens that are multiplied
    rows: int
    classes: int

    @cached_property
    def is_sliced(self) -> bool:
        return self.classes < self.sizes.classes

    @cached_property
    def is_one_tile(self) -> bool:
        return self.rows >= self.kept and not self.is_sliced

    @cached_property
    def has_whole_rows(self) -> bool:
        return not self.is_sliced and self.sizes.ranks == 0

    @cached_property
    def sums_in_forward(self) -> bool:
        """Whether forward sums the gradients, for backward to scale. That saves a GEMM."""
        sizes, needs = self.sizes, self.sizes.needs
        if not self.has_whole_rows or needs.target or needs.weight or sizes.ids is not None:
            return False
        # One tile is kept instead, unless a second walk over it would be a divergence's slow one.
        if self.is_one_tile and not (sizes.teacher and sizes.is_reduced):
            return False
        if not sizes.is_reduced:
            # Backward can scale each token's row of the input's gradient, but no sum over tokens.
            is_frozen = not (needs.linear_weight or needs.linear_bias)
            return needs.input and is_frozen and sizes.positions == 1
        if sizes.dtype == torch.float16 and (sizes.weighs_probabilities or sizes.teacher):
            return False  # the prescale needs the losses to bound these rows' gradients
        is_accurate = (
            sizes.own_gemm
            or sizes.dtype.itemsize > 2
            or sizes.classes >= prescale.fewest_classes(sizes.dtype)
        )
        return needs.through_logits and is_accurate

    @cached_property
    def keeps_first_tile(self) -> bool:
        """Whether forward ends on the first tile, and leaves it for backward to start with."""
        needs = self.sizes.needs
        return (needs.through_logits or needs.target or needs.weight) and not self.sums_in_forward

    @cached_property
    def pads_classes(self) -> bool:
        """Whether the gradients' GEMMs take a narrow tile with its padding."""
        width = self.sizes.classes * self.sizes.positions
        return self.sizes.pads and not self.is_sliced and width < WIDE and width % ALIGNMENT != 0

    @cached_property
    def weight_sums_dtype(self) -> torch.dtype:
        """The weight's gradient is not summed in float32 where one unscaled GEMM gives it."""
        sizes = self.sizes
        is_scaled = sizes.dtype == torch.float16 or self.sums_in_forward
        is_one_gemm = self.rows >= self.kept and not is_scaled
        rounded_once = is_one_gemm and sizes.weight_dtype == sizes.dtype
        return sizes.dtype if rounded_once else accumulator(sizes.dtype)

    @cached_property
    def sums_weight_apart(self) -> bool:
        sizes = self.sizes
        is_padded = self.pads_classes or sizes.padded_hidden > sizes.hidden
        return is_padded or sizes.weight_dtype != self.weight_sums_dtype

    @cached_property
    def reused_bytes(self) -> int:
        """The size of the weight's gradient, if that is allocated after the tile is freed."""
        sizes = self.sizes
        if not sizes.needs.linear_weight or self.is_sliced or not self.sums_weight_apart:
            return 0
        return sizes.classes * sizes.positions * sizes.hidden * sizes.weight_dtype.itemsize

    @cached_property
    def widest_pitch(self) -> int:
        """Only the last tile is narrower than the first, but it may be the one that is padded."""
        sizes = self.sizes
        widths = self.classes, sizes.classes % self.classes
        return max(sizes.pitch(classes * sizes.positions) for classes in widths)

    @cached_property
    def padded_rows(self) -> int:
        """The rows of a tile's memory. A sum over tokens may take some zeros after the last."""
        needs = self.sizes.needs
        sums_tokens = needs.linear_weight or needs.linear_bias
        return self.sizes.summed_length(self.rows) if sums_tokens else self.rows

    @cached_property
    def row_ranges(self) -> list[slice]:
        return _ranges(self.kept, self.rows)

    @cached_property
    def class_ranges(self) -> list[slice]:
        return _ranges(self.sizes.classes, self.classes)

    def column_runs(self, width: int, is_summed: bool = False) -> list[slice]:
        """Returns the columns that each GEMM takes of a tile, so that a large one is aligned.
        `is_summed` says that the GEMMs sum over the columns."""
        if self.pads_classes:
            return [slice(0, self.widest_pitch)]
        multiple = max(ALIGNMENT, safe_multiple(width) if is_summed and self.sizes.pads else 1)
        if width < WIDE or width % multiple == 0:
            return [slice(0, width)]
        even = width - width % multiple
        return [slice(0, even), slice(even, width)]

    def cost(self) -> float:
        """The GPU's time, in units of one GEMM of the whole problem."""
        gemms = 3.0
        if self.keeps_first_tile:  # backward makes all the others again
            gemms += 1 - self.rows * self.classes / max(self.kept * self.sizes.classes, 1)
        cut_sides = (self.rows < self.kept) / self.rows + self.is_sliced / self.classes
        return gemms + _BREAK_EVEN_SIDE * cut_sides

    def estimated_time(self) -> float:
        """In multiply-adds. A call's fixed cost is about that of two more tiles."""
        sizes = self.sizes
        tiles = math.ceil(self.kept / self.rows) * math.ceil(sizes.classes / self.classes)
        logits = self.kept * sizes.classes * sizes.positions
        overhead = _GPU_TILE_OVERHEAD if sizes.on_gpu else _CPU_TILE_OVERHEAD
        return max(self.cost() * logits * (sizes.hidden + _LOGIT_OVERHEAD), (tiles + 2) * overhead)

    def workspace(self) -> int:
        """A bound on the bytes that either pass allocates, beyond what `memory_limit` exempts."""
        sizes, needs = self.sizes, self.sizes.needs
        own, wide = sizes.dtype.itemsize, accumulator(sizes.dtype).itemsize
        hidden, all_columns = sizes.padded_hidden, sizes.classes * sizes.positions
        # At least the widest pitch, and unlike that it never falls as the classes grow.
        width = max(self.classes * sizes.positions, 2)
        width += PITCH_MULTIPLE * (sizes.pads or width >= WIDE)
        logits, inputs, weights = (
            self.padded_rows * width,
            self.padded_rows * hidden,
            width * hidden,
        )

        # Labels, their indices and the kernels' scratch; then losses, weights and upstream values.
        values = 5 + 8 * sizes.has_sample_weight + 14 * sizes.has_stats
        values += 16 * (own < wide and not sizes.own_gemm)  # the prescale's bounds, in float64
        values += 6 * sizes.gives_log_probs + 12 * (sizes.ids or 0)
        records = (
            sizes.own_gemm or sizes.gives_log_probs or not self.has_whole_rows
        ) + 2 * sizes.ranks
        per_row = 48 + wide * (values + _C.SLICE_RECORD_VALUES * records)
        total = sizes.tokens * sizes.positions * per_row + 2 * wide * _C.state_doubles(0) + 1024
        per_class = 2 + needs.linear_bias * (1 + ALIGNMENT * sizes.own_gemm) + 3 * needs.weight
        total += (width + sizes.all_classes * sizes.positions) * per_class * wide + self.rows * 64

        if sizes.own_gemm:
            total += max(logits * own * needs.through_logits - self.reused_bytes, 0)
            total += inputs * own * needs.linear_weight
            total += wide * _C.gemm_scratch_floats(self.rows, self.classes, sizes.partial_values)
        else:
            total += max(logits * own - self.reused_bytes, 0)
            total += logits * (sizes.target_copy_bytes + wide * needs.weight)
        if sizes.teacher is not None:
            total += replace(self, sizes=sizes.teacher).workspace()
        if sizes.copies_input or self.kept < sizes.tokens:
            total += 2 * inputs * max(own, sizes.input_dtype.itemsize)
        # See `Sums._add_transposed`. Unless all tiles are full, one of them may need its padding.
        may_be_ragged = sizes.may_skip or any(n % _ROW_MULTIPLES[0] for n in (self.rows, self.kept))
        if may_be_ragged and sizes.pads and safe_multiple(self.rows) > 1:
            total += inputs * own * needs.linear_weight
        # See `Tiles._layer`. Only a weight of an odd width is padded, and that may be the last.
        may_be_odd = sizes.positions > 1 or sizes.classes % ALIGNMENT != 0 or self.classes < WIDE
        pads_for_bias = sizes.has_bias and not sizes.own_gemm and may_be_odd
        total += weights * own * (sizes.copies_weight or self.pads_classes or pads_for_bias)
        if needs.linear_weight and self.sums_weight_apart:
            total += weights * self.weight_sums_dtype.itemsize
        if needs.input:
            # `memory_limit` exempts a float32 copy, which is half of float64 sums.
            is_apart = sizes.may_skip or sizes.input_dtype != sizes.dtype
            total += sizes.tokens * (
                (hidden - sizes.hidden) * wide + hidden * (wide - 4) * is_apart
            )
        total += (logits + inputs + weights) * wide * (sizes.upcasts and needs.through_logits)
        if not sizes.on_gpu:
            return total
        total += scratch_bytes(max(self.padded_rows, width, hidden)) * sizes.pads
        # The allocator rounds each tensor up to 512 bytes, and may add up to 1 MiB to a larger one.
        gradients = hidden * (2 * sizes.tokens + all_columns) * wide * needs.through_logits
        return total + (32 << 10) + min((total + gradients) >> 20, 8) * (1 << 20)


def check_limit(sizes: Sizes, limit: int) -> None:
    """Raises if no tile fits. It counts all tokens, so that the labels cannot change the result."""
    if limit < _least_limit(sizes):
        raise ValueError(
            f"memory_limit is {limit} bytes, which is too few for this call; give it at least "
            f"{_worthwhile_limit(sizes, _least_limit(sizes))}"
        )


def warn_if_slow(sizes: Sizes, limit: int) -> None:
    if not _is_worthwhile(sizes, limit):
        warnings.warn(
            f"memory_limit is {limit} bytes, which leaves tiles so small that this call will take "
            f"several times as long, or more; give it at least {_worthwhile_limit(sizes, limit)}",
            stacklevel=1,
        )


@functools.lru_cache(maxsize=256)
def _least_limit(sizes: Sizes) -> int:
    tokens, classes = max(sizes.tokens, 1), max(sizes.classes, 1)
    sizes = sizes._replace(copies_input=sizes.copies_input or sizes.may_skip)
    shapes = (1, min(sizes.class_multiple, classes)), (1, classes), (tokens, classes)
    return min(Tiling(sizes, tokens, *shape).workspace() for shape in shapes)


@functools.lru_cache(maxsize=256)
def _is_worthwhile(sizes: Sizes, limit: int) -> bool:
    limited, free = (choose(sizes, sizes.tokens, own) for own in (limit, None))
    return limited.estimated_time() <= _WORST_SLOWDOWN * free.estimated_time()


@functools.lru_cache(maxsize=256)
def _worthwhile_limit(sizes: Sizes, least: int) -> int:
    """Returns the first limit from `least` on that is worth using."""
    limits = range(least, max(least, choose(sizes, sizes.tokens, None).workspace()))
    return least + bisect.bisect_left(limits, True, key=functools.partial(_is_worthwhile, sizes))


@functools.lru_cache(maxsize=256)
def choose(sizes: Sizes, kept: int, limit: int | None) -> Tiling:
    tokens, classes = max(kept, 1), max(sizes.classes, 1)
    whole = Tiling(sizes, kept, tokens, classes)
    if limit is not None:
        if whole.workspace() <= limit:
            return whole
        return min(_largest_within(limit, whole), key=Tiling.estimated_time)

    row_bytes = max(classes * sizes.positions * sizes.dtype.itemsize, 1)
    rows = _GPU_TILE_ROWS if sizes.on_gpu else _CPU_TILE_ROWS
    rows = rows * _DIVERGENCE_SIXTEENTHS // 16 if sizes.teacher else rows
    least_bytes = _SMALLEST_GPU_TILE_BYTES if sizes.on_gpu else _SMALLEST_CPU_TILE_BYTES
    rows = max(rows, _round_down(least_bytes // row_bytes, _ROW_MULTIPLES))
    usual = Tiling(sizes, kept, min(rows, tokens), classes)
    # One tile needs no float32 weight gradient, so it can have more rows in the same memory.
    if whole.workspace() + whole.reused_bytes <= usual.workspace() + usual.reused_bytes:
        return whole
    if not usual.keeps_first_tile:
        return usual
    # Nor do slices with all the rows, so backward may find more of the logits kept.
    slices = _widest_within(usual.workspace(), whole, tokens)
    return min([usual, *slices], key=Tiling.cost)


def _largest_within(limit: int, whole: Tiling) -> Iterator[Tiling]:
    """Yields the largest tiling of whole rows, and the widest slices for some numbers of rows."""

    def with_rows(rows: int) -> Tiling:
        return Tiling(whole.sizes, whole.kept, rows, whole.classes)

    yield from _longest(whole.rows - 1, with_rows, limit, _ROW_MULTIPLES)
    for halvings in range(whole.rows.bit_length() + 1):
        yield from _widest_within(limit, whole, -(-whole.rows >> halvings))


def _widest_within(limit: int, whole: Tiling, rows: int) -> list[Tiling]:
    with_classes = functools.partial(Tiling, whole.sizes, whole.kept, rows)
    least = whole.sizes.class_multiple
    multiples = _CLASS_MULTIPLES if least == 1 else (least,)
    return _longest(whole.classes - 1, with_classes, limit, multiples)


def _longest(
    most: int, with_side: Callable[[int], Tiling], limit: int, multiples: tuple[int, ...]
) -> list[Tiling]:
    """Returns the tiling with the longest side that fits, if any does."""
    side = bisect.bisect(range(1, most + 1), limit, key=lambda n: with_side(n).workspace())
    side = _round_down(side, multiples)
    return [with_side(side)] if side else []


def _round_down(side: int, multiples: tuple[int, ...]) -> int:
    return next((side - side % step for step in multiples if side >= step), 0)


def _ranges(length: int, step: int) -> list[slice]:
    """Returns at least one range, so that an empty problem is walked like any other."""
    return [slice(start, min(start + step, length)) for start in range(0, max(length, 1), step)]
