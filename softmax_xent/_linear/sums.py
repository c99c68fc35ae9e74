"""The gradients of the input, the linear weight and the bias, summed over tiles in float32."""

import torch
from torch import Tensor

from softmax_xent._linear.prescale import FLOAT16_CEILING, Prescale, input_factor
from softmax_xent._linear.tiles import Tile
from softmax_xent._linear.tiling import Tiling, column_runs
from softmax_xent._parallel.shard import Shard
from softmax_xent._runtime.rows import accumulator


def _multiply(out: Tensor, left: Tensor, right: Tensor, adds: bool) -> None:
    if out.numel() == 0 or len(right) == 0:
        if not adds:
            out.zero_()
    elif out.dtype == left.dtype:
        torch.addmm(out, left, right, beta=int(adds), out=out)
    elif out.is_cuda:
        torch.addmm(out, left, right, out.dtype, beta=int(adds), out=out)
    else:  # the CPU has no 16-bit GEMM with a float32 result
        torch.addmm(out, left.to(out.dtype), right.to(out.dtype), beta=int(adds), out=out)


def add_column_sums(out: Tensor, matrix: Tensor, weights: Tensor | None = None) -> None:
    """Uses a GEMM, since `sum` allocates scratch memory that `memory_limit` could not count."""
    weights = matrix.new_ones(len(matrix)) if weights is None else weights
    if out.dtype == matrix.dtype:  # unlike a GEMM, this never uses TF32
        out.addmv_(matrix.T, weights)
    else:
        _multiply(out[None], weights[None], matrix, adds=True)


def _round_into(result: Tensor, sums: Tensor, scale: Tensor | None) -> Tensor:
    """Writes sums·scale to `result`, which may be `sums`. It may overwrite `sums` in any case."""
    if scale is None:
        return result.copy_(sums)
    if sums.is_cuda or result is sums:
        return torch.mul(sums, scale, out=result)
    return result.copy_(sums.mul_(scale))  # on the CPU, `mul` would allocate a temporary


class Sums:
    """Sums the gradients over tiles whose logits have been overwritten with their own gradient.

    The tiles must come one range of classes after another.
    """

    def __init__(self, tiling: Tiling, input: Tensor, prescale: Prescale | None) -> None:
        sizes, device = tiling.sizes, input.device
        self.prescale = prescale
        # The sums are multiplied by this before their one rounding.
        self.scale = None if prescale is None else 1 / prescale.shared
        # A sum over tokens needs one factor on all. So the tokens' own factors are divided out of
        # its other operand, which is first scaled up to make room for that.
        self._ratios = None if prescale is None else prescale.ratios
        self._input_factor: Tensor | None = None
        if self._ratios is not None and sizes.needs.linear_weight:
            self._input_factor = input_factor(input)
        self._tiling, self._device, self._wide = tiling, device, accumulator(sizes.dtype)
        self._all_columns = sizes.classes * sizes.positions
        self._input = self._weight_sums = self._bias = None
        self._weight: Tensor | None = None
        if sizes.needs.input:
            self._input = self._new(tiling.kept, self._wide)
        if sizes.needs.linear_weight and tiling.sums_weight_apart:
            self._weight_sums = self._new(tiling.classes * sizes.positions, self._wide)
        if sizes.needs.linear_bias:
            self._bias = torch.zeros(self._all_columns, dtype=self._wide, device=device)

    def add(self, tile: Tile) -> None:
        columns, input, bias_input = self._columns(tile.classes), tile.input, None
        if self._ratios is not None and self._input_factor is not None:
            factors = (self._ratios[tile.rows] * self._input_factor).to(self._wide)
            input = torch.mul(input, factors, out=torch.empty_like(input))
        if self._ratios is not None and self._bias is not None:
            bias_input = (self._ratios[tile.rows, 0] * FLOAT16_CEILING).to(input.dtype)
        for run in column_runs(tile.logits.shape[1]):
            grad = tile.logits[:, run]
            if self._input is not None:
                adds = columns.start + run.start > 0
                _multiply(self._input[tile.rows], grad, tile.linear_weight[run], adds)
            if self._tiling.sizes.needs.linear_weight:
                _multiply(self._weight_sums_of(columns)[run], grad.T, input, tile.rows.start > 0)
            if self._bias is not None:
                add_column_sums(self._bias[columns][run], grad, bias_input)
        if self._tiling.is_sliced and tile.rows.stop == self._tiling.kept:
            self._round_weight(columns)

    def input_gradient(
        self, input: Tensor, kept: Tensor | None, shard: Shard | None
    ) -> Tensor | None:
        sums, self._input, scale = self._input, None, self._wide_scale(self._ratios)
        if sums is None:
            return None
        if shard:  # scaled before the sum over ranks, since each rank has its own prescale
            sums, scale = shard.all_reduce(_round_into(sums, sums, scale)), None
        if kept is None:
            result = sums if sums.dtype == input.dtype else self._new(len(sums), input.dtype)
            return _round_into(result, sums, scale).view(input.shape)
        result = input.new_zeros(self._tiling.sizes.tokens, sums.shape[1])
        for rows in self._tiling.row_ranges():
            part = self._new(rows.stop - rows.start, input.dtype)
            own_scale = scale if scale is None or scale.dim() == 0 else scale[rows]
            result.index_copy_(0, kept[rows], _round_into(part, sums[rows], own_scale))
        return result.view(input.shape)

    def weight_gradient(self, linear_weight: Tensor) -> Tensor | None:
        if not self._tiling.is_sliced:
            self._round_weight(slice(0, self._all_columns))
        result, self._weight, self._weight_sums = self._weight, None, None
        return None if result is None else result.view(linear_weight.shape)

    def bias_gradient(self, bias: Tensor | None) -> Tensor | None:
        if self._bias is None or bias is None:
            return None
        result = bias.new_empty(self._all_columns)
        scale = self._wide_scale(None if self._ratios is None else 1 / FLOAT16_CEILING)
        return _round_into(result, self._bias, scale).view(bias.shape)

    def _wide_scale(self, factor: Tensor | float | None) -> Tensor | None:
        if self.scale is None:
            return None
        return (self.scale if factor is None else self.scale * factor).to(self._wide)

    def _new(self, rows: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(rows, self._tiling.sizes.hidden, dtype=dtype, device=self._device)

    def _columns(self, classes: slice) -> slice:
        positions = self._tiling.sizes.positions
        return slice(classes.start * positions, classes.stop * positions)

    def _weight_result(self) -> Tensor:
        # Allocated late, so that it can reuse the memory of the logits.
        if self._weight is None:
            self._weight = self._new(self._all_columns, self._tiling.sizes.weight_dtype)
        return self._weight

    def _weight_sums_of(self, columns: slice) -> Tensor:
        if self._weight_sums is None:
            return self._weight_result()[columns]
        return self._weight_sums[: columns.stop - columns.start]

    def _round_weight(self, columns: slice) -> None:
        if self._tiling.sizes.needs.linear_weight:
            sums = self._weight_sums_of(columns)
            result = sums if self._weight_sums is None else self._weight_result()[columns]
            factor = None if self._input_factor is None else 1 / self._input_factor
            _round_into(result, sums, self._wide_scale(factor))
