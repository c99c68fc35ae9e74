"""The gradients of the input, the weight and the bias, summed over tiles in float32.

For a Gradient r·T, the input's is r·(T·weight) and the weight's is Tᵀ·(r·input). The bias is a
weight whose input is 1.
"""

import math

import torch
from torch import Tensor, float16, float32
from torch.nn import functional

from softmax_xent import _C
from softmax_xent._linear.cublas import multiply, safe_length
from softmax_xent._linear.layer import Layer
from softmax_xent._linear.protocols import Gradient, Tile
from softmax_xent._linear.tiling import OFFSET_ROWS, Tiling, column_runs
from softmax_xent._linear.tokens import Tokens
from softmax_xent._runtime.shard import Shard


class Sums:
    """The tiles must come in order. Each sum is allocated when it is first needed, so that it can
    reuse memory."""

    def __init__(self, tiling: Tiling) -> None:
        self._tiling, self._sizes = tiling, tiling.sizes
        self._input: Tensor | None = None
        self._scales: dict[int, Tensor] = {}  # by a range's first row
        self._weight = _SumOverTokens(tiling, False) if self._sizes.needs_weight else None
        self._bias = _SumOverTokens(tiling, True) if self._sizes.needs_bias else None

    @staticmethod
    def workspace(tiling: Tiling) -> int:
        sizes, width, rows = tiling.sizes, tiling.most_width, tiling.padded_rows
        hidden, wide = sizes.padded_hidden, tiling.wide.itemsize
        total = 16 * sizes.tokens + 64 * rows + 16 * width * tiling.has_offsets
        total += sizes.needs_bias * (width + sizes.classes * sizes.positions) * 48
        if sizes.needs_weight:
            is_scaled = sizes.gemm.is_fused or sizes.dtype == float16
            copies = 1 if is_scaled else sizes.pads + tiling.may_hold_nans
            total += rows * hidden * (copies * sizes.dtype.itemsize + 4 * tiling.has_offsets)
            total += width * hidden * tiling.weight_sums_dtype.itemsize * tiling.sums_weight_apart
        if sizes.needs_input:
            # `memory_limit` exempts a float32 copy, which is half of float64 sums.
            is_apart = sizes.may_skip or sizes.input_dtype != sizes.dtype
            per_token = (hidden - sizes.hidden) * wide + hidden * (wide - 4) * is_apart
            total += sizes.tokens * per_token + 32 * hidden * tiling.has_offsets
        total += (rows * width + (rows + width) * hidden) * wide * sizes.upcasts
        return total * tiling.needs_gradient

    def add(self, tile: Tile, gradient: Gradient) -> None:
        if self._weight is not None:
            self._weight.add(tile, gradient)
        if self._bias is not None:
            self._bias.add(tile, gradient)
        if not self._sizes.needs_input:
            return
        (matrix, scales, offsets), tiling, weight = gradient, self._tiling, tile.weight
        if self._input is None:
            self._input = weight.new_empty(tiling.kept, weight.shape[1], dtype=self._tiling.wide)
        if scales is not None:
            self._scales[tile.rows.start] = scales
        sums, runs = self._input[tile.rows], column_runs(tiling, tile.width, is_summed=True)
        for run in runs:
            multiply(sums, matrix[:, run], weight[run], tile.classes.start + run.start > 0)
        if offsets is not None and tile.rows.start == 0:
            self._weight_total = sums.new_empty(_C.SCALE_PARTS, weight.shape[1])
            ones = weight.new_ones(_C.SCALE_PARTS, matrix.shape[1])
            for run in runs:
                multiply(self._weight_total, ones[:, run], weight[run], run.start > 0)
        if offsets is not None:
            sums.addcmul_(offsets[:, None], self._weight_total[0])

    def finish(
        self, layer: Layer, tokens: Tokens, factor: Tensor | None, shard: Shard | None
    ) -> list[Tensor | None]:
        """Returns the layer's gradients, times `factor`."""
        grads: list[Tensor | None] = [None, None, None]
        if factor is not None:  # copied, since a kernel cannot read a negated view or a zero tensor
            factor = factor.to(layer.input.device, self._tiling.wide, copy=True)
        if self._weight is not None:
            grads[1] = self._weight.finish(factor)
        if self._bias is not None and layer.bias is not None:
            grads[2] = self._bias.finish(factor).sum(1).to(layer.bias.dtype)
        if self._input is not None:
            grads[0] = self._input_gradient(self._input, tokens, factor, shard)
        for place, (grad, like) in enumerate(zip(grads, layer, strict=True)):
            if grad is not None and like is not None and grad.shape != like.shape:
                grads[place] = grad.view(like.shape)
        return grads

    def _input_gradient(
        self, sums: Tensor, tokens: Tokens, scale: Tensor | None, shard: Shard | None
    ) -> Tensor:
        sizes, parts = self._sizes, [*self._scales.values()]
        if parts:
            of_rows = torch.cat(parts) if parts[1:] else parts[0]
            scale = of_rows if scale is None else of_rows * scale
        if shard:  # scaled before the sum over ranks, since each rank has its own scales
            sums, scale = shard.all_reduce(_round_into(sums, sums, scale)), None
        shape, dtype = (sizes.tokens, sizes.hidden), sizes.input_dtype
        if tokens.kept is None and (sums.shape, sums.dtype) == (shape, dtype):
            return _round_into(sums, sums, scale)
        result = (sums.new_empty if tokens.kept is None else sums.new_zeros)(shape, dtype=dtype)
        return _round_into(result, sums[:, : sizes.hidden], scale, tokens.kept, self._tiling.rows)


class _SumOverTokens:
    """The weight's gradient, or the parts of the bias's."""

    def __init__(self, tiling: Tiling, is_bias: bool) -> None:
        sizes = tiling.sizes
        self._tiling, self._is_bias = tiling, is_bias
        self._is_apart = is_bias or tiling.sums_weight_apart
        self._sums_dtype = tiling.wide if is_bias else tiling.weight_sums_dtype
        self._dtype = self._sums_dtype if is_bias else sizes.weight_dtype
        parts = _C.SCALE_PARTS if sizes.dtype.itemsize == 2 else 1
        self._shape = sizes.classes * sizes.positions, parts if is_bias else sizes.hidden
        self._result: Tensor | None = None
        self._sums: Tensor | None = None  # of one range of classes
        self._divisor: Tensor | None = None  # of the sums' terms, in float16

    def add(self, tile: Tile, gradient: Gradient) -> None:
        (matrix, scales, offsets), tiling, rows = gradient, self._tiling, tile.input.shape[0]
        # Zeros pad the tokens, since a GEMM for the last few would pass over all the sums again.
        length = rows if offsets is None else rows + OFFSET_ROWS
        length = safe_length(length) if tiling.sizes.pads else length
        right = self._scaled_input(tile, scales, length)
        if length > rows:
            matrix = matrix.as_strided((length, matrix.shape[1]), matrix.stride())
            matrix[rows:].zero_()
        if offsets is not None:  # every class gets their total, as the sum of two 16-bit floats
            total = offsets.new_zeros(right.shape[1]).addmv_(right[:rows].float().T, offsets)
            right[rows].copy_(total)
            right[rows + 1].copy_(total.sub_(right[rows]))
            matrix[rows : rows + OFFSET_ROWS].fill_(1)

        first = tile.classes.start * tiling.sizes.positions
        if self._result is None and (tiling.is_sliced or not self._is_apart):
            self._result = right.new_empty(self._shape, dtype=self._dtype)
        if self._result is not None and not self._is_apart:
            self._sums = self._result[first : first + tile.width]
        elif self._sums is None:
            shape = tiling.widest_pitch, right.shape[1]
            self._sums = right.new_empty(shape, dtype=self._sums_dtype)
        for run in column_runs(tiling, tile.width):
            multiply(self._sums[run], matrix[:, run].T, right, tile.rows.start > 0)
        if self._result is not None and tiling.is_sliced and tile.rows.stop == tiling.kept:
            self._round(self._result[first : first + tile.width], None)

    def finish(self, factor: Tensor | None) -> Tensor:
        assert self._sums is not None
        result = self._result
        result = self._sums.new_empty(self._shape, dtype=self._dtype) if result is None else result
        if not self._tiling.is_sliced:
            self._round(result, factor)
        self._result = self._sums = None
        return result

    def _round(self, result: Tensor, scale: Tensor | None) -> None:
        assert self._sums is not None
        sums = self._sums[: result.shape[0], : result.shape[1]] if self._is_apart else result
        if self._divisor is not None:
            scale = self._divisor if scale is None else self._divisor * scale
        if scale is not None or sums is not result:
            _round_into(result, sums, scale)
        self._divisor = None

    def _scaled_input(self, tile: Tile, scales: Tensor | None, length: int) -> Tensor:
        """Returns `length` rows. A NaN in an ignored row must not reach them. One in any other row
        still reaches the sums, through the logits' gradient."""
        sizes, input = self._tiling.sizes, tile.input
        columns = self._shape[1] if self._is_bias else input.shape[1]
        if scales is None and self._is_bias:
            return input.new_full((length, columns), 1 / columns)
        if scales is None:
            input = input.nan_to_num() if self._tiling.may_hold_nans else input
            padding = length - input.shape[0]
            return functional.pad(input, (0, 0, 0, padding)) if padding else input
        result, largest, divisors = input.new_empty(length, columns), None, None
        if sizes.dtype is float16:
            divisors = scales.new_empty(2)
            if not self._is_bias and columns:
                largest = torch.linalg.vector_norm(input, math.inf, 1, out=input.new_empty(0))
        _C.scale_input(
            input=None if self._is_bias else input, row_scales=scales, result=result,
            sizes=largest, last_divisor=self._divisor, divisors=divisors,
        )  # fmt: skip
        if divisors is not None and self._divisor is not None and self._sums is not None:
            _round_into(self._sums, self._sums, divisors[1])  # a GPU returns at once if that is 1
        self._divisor = None if divisors is None else divisors[0]
        return result


def _round_into(
    result: Tensor, sums: Tensor, scale: Tensor | None, places: Tensor | None = None, step: int = 0
) -> Tensor:
    """Writes sums·scale to `result`, which may be `sums`. It may overwrite `sums` in any case.

    `scale` is 0-d, or has a value for each row. With `places`, it writes those rows of the result,
    and holds no more than `step` of them at a time.
    """
    if sums.is_cuda and sums.dtype is float32 and (scale is not None or places is not None):
        scale = sums.new_ones(()) if scale is None else scale
        _C.round_sums(sums=sums, scales=scale, places=places, result=result)
        return result
    if scale is not None:
        sums.mul_(scale.view(-1, 1) if scale.dim() else scale)
    if places is None:
        return result if result is sums else result.copy_(sums)
    for own_places, rows in zip(places.split(step), sums.split(step), strict=True):
        result.index_copy_(0, own_places, rows.to(result.dtype))
    return result
