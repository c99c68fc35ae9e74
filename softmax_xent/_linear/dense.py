"""A tile's gradient as a matrix that torch's GEMM multiplies."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, float16
from torch.nn import functional

from softmax_xent import _C
from softmax_xent._linear.cublas import multiply, safe_length
from softmax_xent._linear.protocols import Tile
from softmax_xent._linear.sums import SumOverTokens, Sums, round_into
from softmax_xent._linear.tiling import OFFSET_ROWS, Tiling, column_runs


class DenseGradient(NamedTuple):
    """A tile's gradient as scales·(matrix + offsets), with a scale and an offset for each row."""

    matrix: Tensor  # in the GEMMs' dtype, and 0 in ignored rows
    scales: Tensor | None = None
    offsets: Tensor | None = None

    @staticmethod
    def workspace(tiling: Tiling) -> int:
        sizes, width, rows = tiling.sizes, tiling.most_width, tiling.padded_rows
        hidden = sizes.padded_hidden
        total = (16 * width + 32 * hidden) * tiling.has_offsets
        if sizes.needs_weight:
            is_scaled = sizes.gemm.is_fused or sizes.dtype == float16
            copies = 1 if is_scaled else sizes.pads + tiling.may_hold_nans
            total += rows * hidden * (copies * sizes.dtype.itemsize + 4 * tiling.has_offsets)
        total += (rows * width + (rows + width) * hidden) * tiling.wide.itemsize * sizes.upcasts
        return total * tiling.needs_gradient

    def add_to(self, sums: Sums, tile: Tile) -> None:
        (matrix, scales, offsets), tiling, weight = self, sums.tiling, tile.weight
        for over_tokens in sums.weight, sums.bias:
            if over_tokens is not None:
                self._add_over_tokens(over_tokens, tiling, tile)
        if not tiling.sizes.needs_input:
            return
        out, runs = sums.of_input(tile, scales), column_runs(tiling, tile.width, is_summed=True)
        for run in runs:
            multiply(out, matrix[:, run], weight[run], tile.classes.start + run.start > 0)
        if offsets is not None and tile.rows.start == 0:
            sums.of_classes["total"] = weighted_total(weight[: tile.width], None)
        if offsets is not None:
            out.addcmul_(offsets[:, None], sums.of_classes["total"])

    def _add_over_tokens(self, sums: SumOverTokens, tiling: Tiling, tile: Tile) -> None:
        (matrix, scales, offsets), out, (rows, _) = self, sums.of(tile), tile.input.shape
        # The tokens are padded with zeros. A second GEMM for the last few would read and write all
        # the sums again.
        length = rows if offsets is None else rows + OFFSET_ROWS
        length = safe_length(length) if tiling.sizes.pads else length
        if scales is not None:
            right = _scaled_input(tile.input, scales, length, sums, out)
        elif sums.is_bias:
            right = tile.input.new_full((length, out.shape[1]), 1 / out.shape[1])
        else:
            # A NaN in an ignored row must not reach the sums. Any other NaN is in `matrix` too.
            right = tile.input.nan_to_num() if tiling.may_hold_nans else tile.input
            right = functional.pad(right, (0, 0, 0, length - rows)) if length > rows else right
        if length > rows:
            matrix = matrix.as_strided((length, matrix.shape[1]), matrix.stride())
            matrix[rows:].zero_()
        # Every class gets the sum of offsets·input. Two extra rows hold it, split into two 16-bit
        # floats for precision.
        if offsets is not None:
            total = offsets.new_zeros(right.shape[1]).addmv_(right[:rows].float().T, offsets)
            right[rows].copy_(total)
            right[rows + 1].copy_(total.sub_(right[rows]))
            matrix[rows : rows + OFFSET_ROWS].fill_(1)
        for run in column_runs(tiling, tile.width):
            multiply(out[run], matrix[:, run].T, right, sums.adds)


def weighted_total(matrix: Tensor, factors: Tensor | None) -> Tensor:
    """Returns the sum of a bfloat16 matrix's rows, each times its factor, in float32. It takes a
    GEMM, since `sum` allocates scratch memory that `memory_limit` could not count."""
    rows, parts = matrix.shape[0], _C.SCALE_PARTS
    left = matrix.new_full((rows, parts), 1 / parts)
    if factors is not None:
        _C.scale_input(input=None, row_scales=factors, result=left)
    totals = matrix.new_empty(parts, matrix.shape[1], dtype=torch.float32)
    multiply(totals, left.T, matrix)
    return totals.sum(0)


def _scaled_input(
    input: Tensor, scales: Tensor, length: int, sums: SumOverTokens, out: Tensor
) -> Tensor:
    """Returns scales·input, padded to `length` rows. In float16 it is also divided by a common
    divisor to stay in range, and the earlier sums in `out` are rescaled to match."""
    result, largest, divisors = input.new_empty(length, out.shape[1]), None, None
    if input.dtype is float16:
        divisors = scales.new_empty(2)
        if not sums.is_bias and out.shape[1]:
            largest = torch.linalg.vector_norm(input, math.inf, 1, out=input.new_empty(0))
    _C.scale_input(
        input=None if sums.is_bias else input, row_scales=scales, result=result, sizes=largest,
        last_divisor=sums.divisor, divisors=divisors,
    )  # fmt: skip
    if divisors is not None and sums.divisor is not None:
        round_into(out, out, divisors[1])  # the kernel returns at once if the factor is 1
    sums.divisor = None if divisors is None else divisors[0]
    return result
