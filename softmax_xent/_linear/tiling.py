"""One way to cut the logits into tiles, and what follows from it."""

from functools import cached_property, lru_cache

import torch

from softmax_xent._linear.cublas import safe_length, safe_multiple
from softmax_xent._linear.sizes import ALIGNMENT, Sizes
from softmax_xent._runtime.rows import accumulator

# On an H100, cuBLAS takes 7 times as long on 50257 columns as on 50256, whatever their pitch. From
# this width on, the last few columns get a GEMM of their own. A narrower weight is padded.
WIDE = 1024
PITCH_MULTIPLE = 64

# The rows of a tile's memory that hold a DenseGradient's offsets, for the sum over tokens.
OFFSET_ROWS = 2


def fewest_classes(dtype: torch.dtype) -> float:
    """Returns the fewest classes with which forward may sum a 16-bit gradient on torch's GEMM.

    Forward does not know the upstream gradient, so it rounds the entries differently from torch.
    That is accurate only if the labels' entries, 1/C − 1 on flat rows, round to −1.
    """
    return 16 / torch.finfo(dtype).eps


class Tiling:
    """A choice of tile size. Tiles go by classes and then by rows, and the first is the largest."""

    def __init__(self, sizes: Sizes, kept: int, rows: int, classes: int) -> None:
        """`kept` counts the tokens that are not skipped. `rows` and `classes` are a tile's
        sides."""
        self.sizes, self.kept, self.rows, self.classes = sizes, kept, rows, classes
        demands, width = sizes.demands, sizes.classes * sizes.positions
        self.is_sliced = classes < sizes.classes
        self.is_one_tile = rows >= kept and not self.is_sliced
        self.has_whole_rows = not self.is_sliced and sizes.ranks == 0
        # Whether forward stores a record of each row, from which backward computes its gradient.
        self.has_records = sizes.gemm.is_fused or demands.is_exact or not self.has_whole_rows
        self.wide = accumulator(sizes.dtype)
        self.sums_tokens = sizes.needs_weight or sizes.needs_bias
        self.needs_gradient = sizes.needs_input or self.sums_tokens or demands.has_own_gradients
        self.sums_in_forward = self.needs_gradient and self._may_sum_in_forward()
        self.keeps_first_tile = self.needs_gradient and not self.sums_in_forward

        # Whether the gradients' GEMMs take a narrow tile with its padding.
        is_odd = width < WIDE and width % ALIGNMENT != 0
        self.pads_classes = sizes.pads and not self.is_sliced and is_odd
        # Only the last tile is narrower than the first, but it may be the one that is padded.
        widths = classes * sizes.positions, sizes.classes % classes * sizes.positions
        multiple = sizes.gemm.pitch_multiple
        self.widest_pitch = max(pitch_of(each, sizes.pads, multiple) for each in widths)
        # Whether a tile on torch's GEMM may have ignored rows, which may hold NaN.
        self.may_hold_nans = demands.ignores_rows and not sizes.may_skip
        # The weight's GEMM may need extra rows in the tile, for offsets and for padding.
        self.has_offsets = demands.has_offsets and sizes.gemm.is_fused
        length = rows + OFFSET_ROWS * self.has_offsets
        self.padded_rows = safe_length(length) if sizes.pads and self.sums_tokens else length

        # If one GEMM gives the weight's final gradient, it needs no float32 sums.
        is_one_gemm = rows >= kept and not self.sums_in_forward and sizes.dtype != torch.float16
        is_rounded_once = is_one_gemm and sizes.weight_dtype == sizes.dtype
        is_rounded_once &= not sizes.has_main_grad
        self.weight_sums_dtype = sizes.dtype if is_rounded_once else self.wide
        is_padded = self.pads_classes or sizes.padded_hidden > sizes.hidden
        self.sums_weight_apart = is_padded or sizes.weight_dtype != self.weight_sums_dtype
        # Sums that backward still has to scale cannot be added straight to `main_grad`.
        if sizes.has_main_grad:
            is_scaled = self.sums_in_forward or sizes.dtype == torch.float16
            self.sums_weight_apart |= is_scaled or not sizes.is_main_grad_usable
        # The size of the weight's gradient, if that is allocated after the tile is freed.
        is_late = sizes.needs_weight and self.sums_weight_apart and not self.is_sliced
        is_late &= not sizes.has_main_grad
        self.reused_bytes = is_late * width * sizes.hidden * sizes.weight_dtype.itemsize
        # An upper bound on the pitch that grows with the classes, as the search for a limit needs.
        padding = multiple or PITCH_MULTIPLE * (sizes.pads or widths[0] >= WIDE)
        self.most_width = max(widths[0], 2) + padding

    def _may_sum_in_forward(self) -> bool:
        """Whether forward may sum the gradients, for backward to scale. That saves a GEMM."""
        sizes, demands = self.sizes, self.sizes.demands
        if not self.has_whole_rows or demands.has_own_gradients or not demands.may_sum_in_forward:
            return False
        # A single tile can be kept for backward instead. That is not worth it for a reduced loss
        # that would have to read two tiles again.
        if self.is_one_tile and not (demands.has_second_tile and demands.is_reduced):
            return False
        if not demands.is_reduced:
            # Backward can scale each token's row of the input's gradient, but no sum over tokens.
            return not self.sums_tokens and sizes.positions == 1
        is_rounded = sizes.dtype.itemsize == 2 and not sizes.gemm.is_fused
        return not is_rounded or sizes.classes >= fewest_classes(sizes.dtype)

    @cached_property
    def row_ranges(self) -> list[slice]:
        return _ranges(self.kept, self.rows)

    @cached_property
    def class_ranges(self) -> list[slice]:
        return _ranges(self.sizes.classes, self.classes)


@lru_cache(maxsize=256)
def pitch_of(width: int, pads: bool, multiple: int) -> int:
    """Returns the row stride, in elements, of a tile with `width` columns."""
    if multiple or (width % ALIGNMENT and (pads or width >= WIDE)):
        return width + -width % (multiple or PITCH_MULTIPLE)
    return 2 if width == 1 else width  # torch would round a single column before it adds a bias


@lru_cache(maxsize=256)
def column_runs(tiling: Tiling, width: int, is_summed: bool = False) -> list[slice]:
    """Splits a tile's columns between GEMMs, so that the large one has an aligned size. `is_summed`
    says that the GEMMs sum over the columns."""
    if tiling.pads_classes:
        return [slice(0, tiling.widest_pitch)]
    multiple = max(ALIGNMENT, safe_multiple(width) if is_summed and tiling.sizes.pads else 1)
    even = width - width % multiple if width >= WIDE else width
    return [slice(0, even), slice(even, width)] if even < width else [slice(0, width)]


def _ranges(length: int, step: int) -> list[slice]:
    """Returns at least one range, so that an empty problem is walked like any other."""
    return [slice(start, min(start + step, length)) for start in range(0, max(length, 1), step)]
