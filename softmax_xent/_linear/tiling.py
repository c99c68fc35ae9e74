"""How the logits are cut into tiles. A pure function of sizes, with every tuning number.

The figures in the comments were measured on an H100.
"""

import bisect
import functools
import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

from softmax_xent import _C
from softmax_xent._linear import prescale
from softmax_xent._linear.options import Needs, Operands, Settings
from softmax_xent._runtime.rows import NONE, accumulator

# With this many rows in a tile, adding to the float32 weight gradient hides behind its GEMM.
_GPU_TILE_ROWS = 4096
_CPU_TILE_ROWS = 1024
# With few classes a tile takes more rows, or launches would take longer than the GEMMs.
_SMALLEST_TILE_BYTES = 128 << 20

# A tile's side of this length makes the traffic of its float32 sums cost as much as one GEMM.
_BREAK_EVEN_SIDE = 512

# cuBLAS takes 7 times as long on 50257 columns as on 50256, whatever their pitch. Narrow tiles are
# bound by their launches instead.
_WIDE = 1024
_COLUMN_MULTIPLE = 8
_PITCH_MULTIPLE = 64
_SIDE_MULTIPLES = 128, _COLUMN_MULTIPLE, 1

# Skipping ignored rows makes the host wait for the GPU. That cannot pay below this many
# multiply-adds, which take 30 µs over the three GEMMs.
_WORTH_A_WAIT = 1 << 32

# The host's time for one tile, and the loss's for one logit, as multiply-adds of a GEMM.
_GPU_TILE_OVERHEAD = 1 << 37
_CPU_TILE_OVERHEAD = 1 << 26
_LOGIT_OVERHEAD = 64
# A memory_limit is worth using if a call's estimated time grows by no more than this factor.
_WORST_SLOWDOWN = 3


class Sizes(NamedTuple):
    """All that the choice depends on."""

    tokens: int
    classes: int
    all_classes: int  # over all ranks
    ranks: int  # 0 if the classes are not sharded
    positions: int
    hidden: int
    dtype: torch.dtype
    input_dtype: torch.dtype
    weight_dtype: torch.dtype
    on_gpu: bool
    copies_weight: bool
    may_pad_weight: bool
    target_copy_bytes: int  # for each logit
    has_sample_weight: bool
    has_stats: bool
    weighs_probabilities: bool  # class weights beside probability targets
    is_reduced: bool
    may_skip: bool
    needs: Needs

    @classmethod
    def of(cls, operands: Operands, settings: Settings, needs: Needs) -> "Sizes":
        input, weight, target = operands.input, operands.linear_weight, operands.target
        tokens, soft = math.prod(input.shape[:-1]), target.is_floating_point()
        shard, positions = settings.shard, math.prod(weight.shape[1:-1])
        all_classes, ranks = (shard.all_classes, shard.ranks) if shard else (len(weight), 0)
        may_skip = settings.skip_ignored and not soft
        if may_skip and input.is_cuda:
            capturing = torch.cuda.is_current_stream_capturing()
            work = tokens * all_classes * positions * input.shape[-1]  # the same on every rank
            may_skip = work >= _WORTH_A_WAIT and not capturing
        is_dense = weight.is_contiguous() or (weight.dim() == 2 and weight.T.is_contiguous())
        has_odd_tiles = positions > 1 or _is_odd(len(weight))
        return cls(
            tokens,
            len(weight),
            all_classes,
            ranks,
            positions,
            input.shape[-1],
            settings.dtype,
            input.dtype,
            weight.dtype,
            input.is_cuda,
            weight.dtype != settings.dtype or not is_dense,
            has_odd_tiles and operands.linear_bias is not None,
            2 * target.itemsize if soft and not target.is_contiguous() else 0,
            operands.sample_weight is not None,
            settings.options.return_stats,
            soft and operands.weight is not None,
            settings.options.reduction != NONE,
            may_skip,
            needs,
        )


class Tiling(NamedTuple):
    sizes: Sizes
    kept: int  # the tokens that are multiplied
    rows: int
    classes: int

    @property
    def is_sliced(self) -> bool:
        return self.classes < self.sizes.classes

    @property
    def has_slice_records(self) -> bool:
        return self.is_sliced or self.sizes.ranks > 0

    @property
    def is_one_tile(self) -> bool:
        return self.rows >= self.kept and not self.is_sliced

    @property
    def is_direct(self) -> bool:
        """Whether the weight's gradient is one GEMM that needs no scaling afterwards."""
        return self.is_one_tile and self.sizes.dtype != torch.float16

    @property
    def sums_in_forward(self) -> bool:
        """Whether forward can sum the gradients, for backward to scale. That saves a GEMM."""
        sizes, needs = self.sizes, self.sizes.needs
        if self.is_one_tile or self.has_slice_records or needs.target or needs.weight:
            return False
        if sizes.dtype == torch.float16 and sizes.weighs_probabilities:
            return False  # the prescale needs the losses to bound these rows' gradients
        is_accurate = sizes.dtype.itemsize > 2 or sizes.classes >= prescale.fewest_classes(
            sizes.dtype
        )
        return sizes.is_reduced and needs.through_logits and is_accurate

    @property
    def widest_pitch(self) -> int:
        width = self.classes * self.sizes.positions
        return max(width, pitch(1)) + _PITCH_MULTIPLE * (width >= _WIDE)

    @property
    def sums_weight_apart(self) -> bool:
        sizes = self.sizes
        rounded_once = self.is_direct and sizes.weight_dtype == sizes.dtype
        return not rounded_once and sizes.weight_dtype != accumulator(sizes.dtype)

    def row_ranges(self) -> list[slice]:
        return _ranges(self.kept, self.rows)

    def class_ranges(self) -> list[slice]:
        return _ranges(self.sizes.classes, self.classes)

    def cost(self) -> float:
        """The GPU's time, in units of one GEMM of the whole problem."""
        gemms = 3 if self.is_one_tile or self.sums_in_forward else 4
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
        width, all_columns = self.widest_pitch, sizes.classes * sizes.positions
        logits, inputs, weights = self.rows * width, self.rows * sizes.hidden, width * sizes.hidden

        # Labels, their indices and the kernels' scratch; then losses, weights and upstream values.
        values = 5 + 8 * sizes.has_sample_weight + 14 * sizes.has_stats
        values += 16 * (own < wide)  # the prescale's bounds and factors, in float64
        per_row = 48 + wide * (
            values + _C.SLICE_RECORD_VALUES * (self.has_slice_records + 2 * sizes.ranks)
        )
        total = sizes.tokens * sizes.positions * per_row + 2 * wide * _C.state_doubles(0) + 1024
        total += (
            width + sizes.all_classes * sizes.positions * (2 + needs.linear_bias + 3 * needs.weight)
        ) * wide

        total += (
            pitch(1) * sizes.hidden * own
            + self.rows * 64
            + logits * (own + sizes.target_copy_bytes)
        )
        total += 2 * inputs * max(own, sizes.input_dtype.itemsize) + logits * wide * needs.weight
        total += weights * (
            own * (sizes.copies_weight or sizes.may_pad_weight)
            + wide * needs.linear_weight * self.sums_weight_apart
        )
        if needs.input and (sizes.may_skip or sizes.input_dtype != sizes.dtype):
            # `memory_limit` exempts a float32 copy, which is half of float64 sums.
            total += sizes.tokens * sizes.hidden * (wide - 4)
        if not sizes.on_gpu:
            return total + (logits + inputs + weights) * wide * (
                own < wide and needs.through_logits
            )
        # The allocator rounds each tensor up to 512 bytes, and may add up to 1 MiB to a larger one.
        gradients = sizes.hidden * (2 * sizes.tokens + all_columns) * wide * needs.through_logits
        return total + (32 << 10) + min((total + gradients) >> 20, 8) * (1 << 20)


def _is_odd(width: int) -> bool:
    return width >= _WIDE and width % _COLUMN_MULTIPLE != 0


def pitch(width: int) -> int:
    """Returns the row stride, in elements, of a tile with `width` columns."""
    if width == 1:  # torch would round a single column before it adds a bias
        return 2
    return -(-width // _PITCH_MULTIPLE) * _PITCH_MULTIPLE if _is_odd(width) else width


def column_runs(width: int) -> list[slice]:
    """Splits a tile of an odd width into two GEMMs, so that the large one has an even width."""
    even = width - width % _COLUMN_MULTIPLE
    return [slice(0, even), slice(even, width)] if _is_odd(width) else [slice(0, width)]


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


def _least_limit(sizes: Sizes) -> int:
    tokens, classes = max(sizes.tokens, 1), max(sizes.classes, 1)
    shapes = (1, 1), (1, classes), (tokens, classes)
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
    row_bytes = max(classes * sizes.positions * sizes.dtype.itemsize, 1)
    usual_rows = _GPU_TILE_ROWS if sizes.on_gpu else _CPU_TILE_ROWS
    usual_rows = min(tokens, max(usual_rows, _round_down(_SMALLEST_TILE_BYTES // row_bytes)))
    usual, whole = Tiling(sizes, kept, usual_rows, classes), Tiling(sizes, kept, tokens, classes)
    # One tile needs no float32 weight gradient, so it can have more rows in the same memory.
    if whole.workspace() <= (usual.workspace() if limit is None else limit):
        return whole
    if limit is None:
        return usual

    def longest(most: int, with_side: Callable[[int], Tiling]) -> list[Tiling]:
        side = bisect.bisect(range(1, most + 1), limit, key=lambda n: with_side(n).workspace())
        return [with_side(_round_down(side))] if side else []

    fitting = longest(min(usual_rows, tokens - 1), lambda rows: Tiling(sizes, kept, rows, classes))
    for halvings in range(tokens.bit_length() + 1):
        rows = -(-tokens >> halvings)
        fitting += longest(classes - 1, functools.partial(Tiling, sizes, kept, rows))
    return min(fitting, key=Tiling.cost)


def _round_down(side: int) -> int:
    return next((side - side % step for step in _SIDE_MULTIPLES if side >= step), 0)


def _ranges(length: int, step: int) -> list[slice]:
    """Returns at least one range, so that an empty problem is walked like any other."""
    return [slice(start, min(start + step, length)) for start in range(0, max(length, 1), step)]
